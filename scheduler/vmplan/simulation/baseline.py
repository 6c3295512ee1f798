"""A model of how OpenNebula 7 times its deploys, to compare ours with.

Three rules differ from ours. A placement plan that comes while one applies is dropped. A dispatch
pass stops at the first action that has no slot. A pass runs when a plan starts and on a timer, but
not when an action ends. The hosts are chosen by our planner, in no time, so that only the rules are
compared. Where the model is simpler than the original, it favours the original.
"""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Iterator

import anyio
import attrs
from anyio.abc import TaskGroup

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import VMState
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Wakeups
from vmplan.errors import ActionFailed, InputError
from vmplan.formats.scenario import Scenario, Verb
from vmplan.plan.action import Action
from vmplan.plan.slots import Caps
from vmplan.planners.diagnosis import WaitReason, no_host
from vmplan.planners.planner import Planner
from vmplan.planners.snapshot import Snapshot, Work
from vmplan.simulation.clock import next_tick, now
from vmplan.simulation.fleet import SimulatedFleet
from vmplan.state.queries.explain import Explanation

_WINDOW_TIMER = 5
"""The seconds between oned's checks of its window and retry time. It has no setting for this."""
_RETRY_DELAY = 1
"""oned leaves a failed VM to an operator. The model retries it after this many seconds."""


def check_modelled(scenario: Scenario) -> None:
    """Refuse a scenario that the model cannot play in full, since the workloads would differ."""
    unmodelled = {
        "events": any(event.do is not Verb.PREFETCH for event in scenario.events),
        "rebalancing": scenario.rebalancing.mode != "manual",
        "applications": scenario.applications,
        "replaces": any(guest.vm.replaces for guest in scenario.guests),
    }
    if keys := [key for key, used in unmodelled.items() if used]:
        raise InputError(
            f"the model of OpenNebula 7 only deploys and terminates, and has no {' or '.join(keys)}"
        )


@contextlib.asynccontextmanager
async def baseline(
    scenario: Scenario, fleet: SimulatedFleet, *, merges: bool = False
) -> AsyncIterator["OpenNebulaModel"]:
    """Open the model. With `merges`, no plan is dropped, to show what merging alone gains."""
    check_modelled(scenario)
    async with anyio.create_task_group() as tasks:
        yield OpenNebulaModel(scenario, fleet, tasks, merges)
        tasks.cancel_scope.cancel()


class OpenNebulaModel:
    """oned's scheduling window and plan manager, with the calls that `SimulatedUsers` makes."""

    def __init__(
        self, scenario: Scenario, fleet: SimulatedFleet, tasks: TaskGroup, merges: bool
    ) -> None:
        self._merges = merges
        self._scenario = scenario
        self._fleet = fleet
        self._tasks = tasks
        self._inventory = Inventory()
        self._caps = Caps(scenario.limits)
        self._window = Wakeups(scenario.window)
        self._last_cycle = 0.0
        self._new_requests = 0
        self._last_id = 0
        self._ready: deque[Action] = deque()
        self._applying: dict[Action, float] = {}
        """The actions in flight, with their deadlines."""
        self._window_alarm = anyio.CancelScope()
        self._plan_started = asyncio.Event()
        self._inventory.add_hosts(scenario.hosts)
        self._rows = {host: row for row, host in enumerate(self._inventory.columns().ids)}
        for host, vms in scenario.residents().items():
            self._inventory.adopt(vms, host, now())
        tasks.start_soon(self._window_timer)
        tasks.start_soon(self._plan_timer)

    async def request(self, vms: Iterable[VM]) -> None:
        self._note_requests(self._inventory.request(vms, now()))

    async def release(self, vms: Iterable[str]) -> None:
        for vm in vms:
            if (host := self._inventory.vms[vm].host) is None:
                self._set_state(vm, VMState.GONE)
            else:
                self._tasks.start_soon(self._terminate, Action.terminate(vm, host=host))

    def explain(self, vm: str) -> Explanation:
        record = self._inventory.vms[vm]
        reasons = []
        if record.host is not None:
            summary = f"its deploy on {record.host} is under way"
            for check, blame in self._inventory.rules().broken(record, record.host, Moment.STAY):
                text = f"it breaks a {'hard' if check.hard else 'soft'} rule: {blame.text}"
                reasons.append(WaitReason("breach", text))
        elif record.state is VMState.PARKED:
            summary = f"parked after {self._fleet.attempts[vm]} failures"
        else:
            reasons = no_host(Snapshot(self._inventory), record, Tuning(), now())
            summary = reasons[0].message if reasons else "waits for a plan"
        return Explanation(
            vm=vm, state=record.state, host=record.host, summary=summary, reasons=reasons
        )

    @property
    def _plan_applies(self) -> bool:
        return bool(self._ready or self._applying)

    def _note_requests(self, count: int) -> None:
        if count:
            self._new_requests += count
            self._window.requested(self._new_requests, now())
        if self._window.urgent or self._window.due_at <= now():
            self._cycle()
        self._window_alarm.cancel()

    async def _window_timer(self) -> None:
        while True:
            due = self._window.due_at
            if self._inventory.waiting:
                due = min(due, self._last_cycle + self._scenario.window.retry)
            with anyio.CancelScope() as self._window_alarm:
                if not (self._inventory.waiting or self._new_requests):
                    await anyio.sleep_forever()
                await asyncio.sleep(next_tick(_WINDOW_TIMER, due) - now())
                self._cycle()

    def _cycle(self) -> None:
        self._window.begin_cycle(now())
        self._new_requests = 0
        self._last_cycle = now()
        # The plan would be dropped, so there is no need to make it.
        if self._merges or not self._plan_applies:
            self._ready.extend(self._plan())
            self._plan_started.set()
            self._dispatch()

    def _plan(self) -> Iterator[Action]:
        work = Work(list(self._inventory.waiting.values()))
        snapshot, given = Snapshot(self._inventory, work=work), Counter[int]()
        hosts = snapshot.hosts
        planner = Planner(self._scenario.policy.value, tuning=Tuning(reserve_for=0))
        for record, host in planner.placements(snapshot, now()):
            row = self._rows[host]
            given[row] += 1
            if given[row] == self._scenario.baseline.max_host:
                for column in hosts.free.values():
                    column[row] = 0
            # oned takes the room only when it sends the deploy, but plans nothing before then.
            self._set_state(record.vm.id, VMState.RUNNING, host)
            self._last_id += 1
            action = Action.deploy(record.vm.id, host=host, cluster=hosts.hosts[row].cluster)
            yield attrs.evolve(action, id=self._last_id)

    async def _plan_timer(self) -> None:
        while True:
            if not self._plan_applies:
                self._plan_started.clear()
                await self._plan_started.wait()
            await asyncio.sleep(next_tick(self._scenario.baseline.timer) - now())
            for action, deadline in list(self._applying.items()):
                if deadline < now():
                    self._free_slots(action)
            self._dispatch()

    def _dispatch(self) -> None:
        while self._ready:
            action = self._ready[0]
            if not all(cap.admits(action.id) for cap in self._caps.of(action)):
                return
            for cap in self._caps.of(self._ready.popleft()):
                cap.holders[action.id] = action
            self._applying[action] = now() + self._scenario.limits.timeout_of(action.operation)
            self._tasks.start_soon(self._deploy, action)

    async def _deploy(self, action: Action) -> None:
        try:
            await self._fleet.carry_out(action, self._scenario.limits.timeout_of(action.operation))
        except ActionFailed:
            parked = self._fleet.attempts[action.vm] >= self._scenario.tuning.attempts
            state = VMState.PARKED if parked else VMState.WAITING
            self._set_state(action.vm, state, retry_at=round(now() + _RETRY_DELAY, 6))
            self._finish(action)
            await asyncio.sleep(_RETRY_DELAY)
            self._note_requests(1 if action.vm in self._inventory.waiting else 0)
        else:
            self._finish(action)

    def _finish(self, action: Action) -> None:
        if action in self._applying:
            self._free_slots(action)
        # The end of a plan starts the next cycle, unless a window is open.
        if not self._plan_applies and self._inventory.waiting and not self._new_requests:
            self._cycle()
            self._window_alarm.cancel()

    def _free_slots(self, action: Action) -> None:
        del self._applying[action]
        for cap in self._caps.of(action):
            del cap.holders[action.id]

    async def _terminate(self, action: Action) -> None:
        """A user's terminate bypasses oned's plan manager, and so waits for no slot."""
        with contextlib.suppress(ActionFailed):  # A violation, which the fleet has recorded.
            await self._fleet.carry_out(action, None)
            self._set_state(action.vm, VMState.GONE)

    def _set_state(
        self, vm: str, state: VMState, host: str | None = None, retry_at: float = 0
    ) -> None:
        record = self._inventory.vms[vm]
        self._inventory.put(record._replace(state=state, host=host, retry_at=retry_at))
        self._inventory.journal.clear()  # The model stores nothing.
