"""Preview a drain by running it: the real controller, on a copy of the rows and a virtual clock.

Nothing here reaches a real driver or database. Every action succeeds, in the time that its
operation has lately taken, and no new request arrives.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import anyio
import attrs

from vmplan import values
from vmplan.cluster.wakeups import Timer
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.states import APPLYING
from vmplan.planners.planner import Planner
from vmplan.runtime.controller import Controller
from vmplan.runtime.engine import Engine, Setup, running
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.simulation import clock
from vmplan.state.commands.hosts import Drain
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import COMMANDS, HISTORY, LIVE_TABLES, VMS, Changes, Row, Rows
from vmplan.state.queries.drain import Blocker, DrainView, drain_verdict
from vmplan.state.state import Settings, State
from vmplan.stores.location import client_at, is_postgres
from vmplan.stores.memory import MemoryStore
from vmplan.stores.postgres_schema import DEFAULT_SHARD
from vmplan.stores.store import Store

_MAX_WAITING = 50
_TICK = 10.0
"""Results and cycles need no tick, and a slow tick saves work in a drain that lasts hours."""


@attrs.frozen(kw_only=True)
class PreviewedMove:
    """One migration in a `DrainPreview`."""

    vm: str
    """The VM's ID."""
    source: str
    """The host that the VM leaves."""
    host: str
    """The host that the VM moves to."""
    start: float
    """When the move starts, in seconds from now. It is negative if the move is under way."""
    end: float
    """When the move ends, in seconds from now."""


@attrs.frozen(kw_only=True)
class DrainPreview:
    """What a drain would do, as `preview_drain` simulated it."""

    host: str
    """The first of `hosts`."""
    hosts: list[str]
    """The hosts to drain."""
    ok: bool
    """Whether every host ends up empty."""
    blocked: list[str]
    """The hosts that would not end up empty."""
    seconds: float
    """The seconds from now until the hosts are empty, or else until the last move has ended."""
    moves: list[PreviewedMove]
    """The migrations in the order in which they start, including those that only make room."""
    ended: list[str]
    """The VMs that end on the hosts instead of moving, as when their `ttl` runs out first."""
    blockers: list[Blocker]
    """Every VM that would stay, with the reason."""
    notes: list[str]
    """The simulation's assumptions, and whatever it could not reproduce."""


async def preview_drain(
    controller: Controller, host: str | Iterable[str], *, migration_time: float | None = None
) -> DrainPreview:
    """Simulate a drain, and return its moves, its duration and the VMs that would stay.

    The simulation runs on a thread, on a copy of the controller's state and with the controller's
    own scorer and filters. It changes nothing, and assumes that every action succeeds.

    `host` is one host's ID or a list of them, as for `Controller.drain`. `migration_time` is the
    seconds that one migration takes: by default, the median of the recent ones.

    Raises `NotFound` for an unknown host.
    """
    engine = values.instance(controller, Controller, "controller")._engine
    setup, hosts = engine.setup, Drain.of(host).hosts
    if migration_time is not None:
        values.number(migration_time, "migration_time", positive=True)
    engine.writer.check_open()
    # Only the writer may use the controller's database connection, so open a second one.
    if isinstance(setup.database, Store) or isinstance(engine.store, MemoryStore):
        stored, queued = await engine.store.load(), await engine.store.commands()
    else:
        shard = setup.shard or (DEFAULT_SHARD if is_postgres(setup.database) else None)
        snapshot = await client_at(setup.database, shard).snapshot()
        stored, queued = snapshot.rows, snapshot.commands
    now = engine.writer.clock()
    return await asyncio.to_thread(
        forecast, stored, queued, hosts, now, migration_time, engine.writer.planner
    )


def forecast(
    stored: Rows,
    queued: Sequence[Row],
    host: str | Iterable[str],
    now: float,
    migration_time: float | None = None,
    planner: Planner | None = None,
) -> DrainPreview:
    """Drain hosts in a copy of the rows, after the queued commands, on an event loop of its own.

    `planner` is the running controller's. Without one, the stored policy is used.
    """
    hosts, state = Drain.of(host).hosts, Mirror(stored, now).state
    # Timed rebalancing depends on usage reports, which are not stored.
    rebalancing = attrs.evolve(state.settings.rebalancing, mode="manual")
    abilities = attrs.evolve(state.settings.driver, aborts=False)
    settings = attrs.evolve(state.settings, rebalancing=rebalancing, driver=abilities)
    if not state.places:
        raise InputError("drain needs a Controller; an Executor knows no hosts or VMs")
    driver = _PreviewDriver(state, now, migration_time)
    notes = [driver.assumption]
    if left_out := _left_out_of_preview(state):
        notes.append(f"{len(left_out):,} VMs that wait are left out, and may take some of the room")
    if planner is None:
        notes += _caveats(settings)
        planner = state.planner

    async def run() -> DrainPreview:
        store, loop = MemoryStore(), asyncio.get_running_loop()
        await store.acquire(now)
        copied = {table: list(stored[table]) for table in (*LIVE_TABLES, HISTORY)}
        copied[VMS] = [row for row in copied[VMS] if row[0] not in left_out]
        await store.commit(Changes(put={**copied, COMMANDS: list(queued)}), now)
        await store.release()
        setup = Setup(
            database=store,
            driver=driver,
            settings=settings,
            planner=planner,
            tick=_TICK,
            standby=False,
            # Not `clock.now`: rounding could hold the time just short of a timer for ever.
            clock=lambda: now + loop.time(),
        )
        async with running(setup) as engine:
            controller, state = Controller(engine), engine.writer.state
            driver.tick = engine.writer.tick
            await controller.drain(hosts)
            if any(is_paused(state, host) for host in hosts):
                await controller.resume()
                notes.append("dispatch is paused, so the times count from `vmplan resume`")
            await _run_drain(engine, driver, hosts)
            view, end = DrainView(state), engine.writer.clock()
            verdicts = {host: drain_verdict(state, host, end, view) for host in hosts}
            blocked = [host for host in hosts if verdicts[host].progress != "done"]
            moves, ended = driver.moves_for(verdicts), driver.terminated_on(verdicts)
            if ended and moves:
                notes.insert(1, "with quicker migrations, VMs that end here may move instead")
            return DrainPreview(
                host=hosts[0],
                hosts=hosts,
                ok=not blocked,
                blocked=blocked,
                seconds=max((move.end for move in moves), default=0) if blocked else clock.now(),
                moves=moves,
                ended=ended,
                blockers=[blocker for each in verdicts.values() for blocker in each.blockers],
                notes=notes,
            )

    return clock.run_virtual(run())


def _left_out_of_preview(state: State) -> set[str]:
    """The waiting VMs behind the first `_MAX_WAITING`, which would slow every cycle down."""
    waiting = sorted(state.inventory.waiting.values(), key=lambda r: (-r.vm.priority, r.order))
    return {record.vm.id for record in waiting[_MAX_WAITING:]}


def is_paused(state: State, host: str) -> bool:
    """Whether dispatch is paused for a host, everywhere or in its cluster."""
    return state.ledger.paused or state.inventory.book(host).host.cluster in state.paused_clusters


class _TimedAction(NamedTuple):
    action: Action
    start: float
    end: float


class _PreviewDriver:
    """Lets each action succeed after its estimated time, and records its start and end."""

    def __init__(self, state: State, now: float, migration_time: float | None) -> None:
        self.tick: Callable[[], None] = lambda: None
        """Makes the controller check its deadlines."""
        self._limits = state.settings.limits
        self._probes = state.settings.driver.probes
        estimates = {name: state.durations.estimate(name) for name in state.known_operations()}
        self._seconds = {operation: each.seconds for operation, each in estimates.items()}
        if migration_time is not None:
            self._seconds[Operation.MIGRATE], source = migration_time, "as given"
        elif samples := estimates[Operation.MIGRATE].samples:
            source = f"the median of the last {samples}"
        else:
            source = "a guess, since the history has none"
        self.assumption = (
            f"a migration takes {values.span(self._seconds[Operation.MIGRATE])}: {source}"
        )
        self._log: dict[int, _TimedAction] = {}
        for record in state.ledger.records.values():
            if record.state is APPLYING:
                start = min(0, record.changed_at - now)
                seconds = self._seconds[record.action.operation]
                # Nothing tells when an overdue action will end, so it gets its whole time again.
                end = start + seconds if start + seconds > 0 else seconds
                self._log[record.action.id] = _TimedAction(record.action, start, end)
        self.inherited = list(self._log)
        """The IDs of the actions that were in flight when the rows were copied."""

    async def apply(self, action: Action) -> Outcome:
        seconds = self._seconds[action.operation]
        self._log[action.id] = _TimedAction(action, clock.now(), clock.now() + seconds)
        if (timeout := self._limits.longest(action.operation, self._probes)) < seconds:
            asyncio.get_running_loop().call_later(timeout + clock.RESOLUTION, self.tick)
        await asyncio.sleep(seconds)
        return Outcome.DONE

    async def probe(self, action: Action) -> Outcome:
        return Outcome.RUNNING if self._probes and action.id in self._log else Outcome.UNKNOWN

    async def finish_inherited(self, action_id: int, controller: Controller) -> None:
        await asyncio.sleep(self._log[action_id].end)
        await controller.report(action_id, Outcome.DONE)

    def until_next_result(self) -> float:
        waits = (entry.end - clock.now() for entry in self._log.values())
        return min((wait for wait in waits if wait > clock.RESOLUTION), default=math.inf)

    def moves_for(self, hosts: Collection[str]) -> list[PreviewedMove]:
        """The migrations off some hosts, and the migrations that those depend on."""
        wanted = {action.id for action, _, _ in self._log.values() if action.source in hosts}
        for action_id in sorted(self._log, reverse=True):
            if action_id in wanted:
                wanted.update(map(int, self._log[action_id].action.after))
        moves = [
            PreviewedMove(vm=action.vm, source=action.source, host=action.host, start=a, end=b)
            for action, a, b in self._log.values()
            if action.id in wanted and action.source
        ]
        return sorted(moves, key=lambda move: move.start)

    def terminated_on(self, hosts: Collection[str]) -> list[str]:
        return sorted(
            action.vm
            for action, _, _ in self._log.values()
            if action.operation is Operation.TERMINATE and action.host in hosts
        )


def _caveats(settings: Settings) -> Iterator[str]:
    if settings.policy == "custom":
        yield "the controller's own scorer cannot run here, so the targets are those of `spread`"
    if settings.filtered:
        yield "the controller's own filters cannot run here, and may forbid some of these moves"


async def _run_drain(engine: Engine, driver: _PreviewDriver, hosts: Sequence[str]) -> None:
    """Run until the hosts are empty, or nothing more will happen by itself."""
    writer, controller = engine.writer, Controller(engine)

    async def until_quiet() -> None:
        while True:
            await controller.idle()
            wait = min(_until_next_retry(writer.state, writer.clock()), driver.until_next_result())
            if wait == math.inf:
                break
            await asyncio.sleep(max(wait, 1))
        race.cancel_scope.cancel()

    async with anyio.create_task_group() as race:
        for action_id in driver.inherited:
            race.start_soon(driver.finish_inherited, action_id, controller)
        race.start_soon(until_quiet)
        await engine.subscribers.until(
            EVERY_COMMIT, lambda state: not any(state.inventory.hosts[h].vms for h in hosts) or None
        )
        race.cancel_scope.cancel()


def _until_next_retry(state: State, now: float) -> float:
    """The seconds until a placed VM's backoff ends, or a host that is set aside is tried again.

    Reservations are left out, since they may lapse and renew for ever.
    """
    times = [record.retry_at for record in state.inventory.vms.values() if record.home]
    times.append(state.wakeups.next_timer(Timer.TERMINATE, Timer.HOST_REST))
    return min((time - now for time in times if time > now), default=math.inf)
