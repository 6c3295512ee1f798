"""The ledger and the inventory together, and the steps that change them.

A step that raises `InputError` has changed nothing. An executor alone leaves the inventory empty.
"""

from collections.abc import Iterable

import attrs

from vmplan.cluster.admission import Admission, locate
from vmplan.cluster.columns import Columns
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.vm import VM, VMRecord, VMState
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.limits import Limits
from vmplan.plan.merge import merge
from vmplan.plan.plans import PlanRecord, PlanState
from vmplan.plan.slots import Scope
from vmplan.plan.states import APPLYING, READY, UNSENT, UNSETTLED, ActionRecord
from vmplan.plan.submission import Plan, Receipt
from vmplan.planners.placement import Choice
from vmplan.planners.window import Cadence, Window
from vmplan.state.tables import Row


@attrs.frozen
class Settings:
    limits: Limits = attrs.Factory(Limits)
    window: Window | None = None
    """A controller's; an executor alone has none."""


class State:
    def __init__(self, settings: Settings) -> None:
        window = settings.window or Window()
        self.settings = settings
        self.places = settings.window is not None
        self.inventory = Inventory()
        self.lifecycle = Lifecycle(self.inventory, window.retry)
        self.cadence = Cadence(window)
        self.ledger = Ledger(settings.limits, self.lifecycle if self.places else None)
        self.paused_clusters: set[str] = set()
        self.answered: list[Row] = []
        """The operators' commands that were run since the last commit."""
        self._openings = 0

    def submit(self, plan: Plan, now: float) -> Receipt:
        if not self.places:
            return merge(self.ledger, plan, now)
        plan = locate(self.inventory, plan)
        return merge(self.ledger, plan, now, Admission(self.inventory, self.ledger))

    def approve(self, plan_id: int, now: float) -> bool:
        """Start a proposed plan. False if it has started or ended already."""
        plan = self._plan(plan_id)
        self.ledger.expire_plans(now)
        if plan is None or plan.state is not PlanState.PROPOSED:
            return False
        self.ledger.approve(plan, now)
        return True

    def check_action(self, action_id: int) -> None:
        if not 0 < action_id < self.ledger.next_id:
            raise InputError(f"there is no action #{action_id}")

    def cancel(self, action_id: int, now: float) -> list[int]:
        self.check_action(action_id)
        return self.ledger.cancel(action_id, now, "cancelled on request")

    def cancel_plan(self, plan_id: int, now: float) -> list[int]:
        plan = self._plan(plan_id)
        return self.ledger.cancel_plan(plan, now, "its plan was cancelled") if plan else []

    def pause(self, cluster: str | None) -> None:
        if cluster is None:
            self.ledger.paused = True
        else:
            self.paused_clusters.add(cluster)
            self.ledger.dispatcher.pause(cluster, True)

    def resume(self, cluster: str | None) -> None:
        """End one cluster's pause, or with None every pause."""
        if cluster is None:
            self.ledger.paused = False
        for name in sorted(self.paused_clusters) if cluster is None else [cluster]:
            self.paused_clusters.discard(name)
            self.ledger.dispatcher.pause(name, False)

    def request(self, vms: Iterable[VM], now: float) -> None:
        if self.inventory.request(vms, now):
            self.cadence.requested(len(self.inventory.unseen), now)

    def adopt(self, vms: Iterable[VM], host: str, now: float) -> None:
        """Record VMs that run on a host already, and call off their unsent deploys."""
        inventory = self.inventory
        inventory.book(host)
        new = [vm for vm, known in inventory.match(vms) if not known or self._adopts(known, host)]
        for vm in new:
            for other in self._chain(vm.id)[:1]:
                self.ledger.cancel(other.action.id, now, f"its VM was adopted on {host}")
        inventory.adopt(new, host, now)

    def release(self, vm_ids: Iterable[str], now: float) -> None:
        for vm_id in vm_ids:
            record = self.inventory.vms.get(vm_id)
            if record is None or record.released:
                continue
            self.lifecycle.follow(attrs.evolve(record, released=True, failures=0, retry_at=0))
            for other in reversed(self._chain(vm_id)):
                # An approved terminate keeps its place in its plan; a release awaits no approval.
                proposed = self.ledger.plans.records[other.plan].state is PlanState.PROPOSED
                if proposed or other.action.operation is not Operation.TERMINATE:
                    self.ledger.cancel(other.action.id, now, "its VM was released")
            # A terminate that fell with the rest of its chain is no reason to wait.
            if record := self.inventory.vms.get(vm_id):
                self.lifecycle.follow(attrs.evolve(record, retry_at=0))

    def begin_cycle(self) -> tuple[Columns, list[VMRecord]] | None:
        """The hosts and the waiting VMs, for a planner to use up on any thread. None if no VMs."""
        inventory = self.inventory
        self.cadence.begin()
        self._openings = inventory.openings
        inventory.unseen.clear()
        if not inventory.waiting:
            return None
        return inventory.columns().copy(), list(inventory.waiting.values())

    def end_cycle(self, now: float) -> None:
        if self.inventory.waiting:
            self.cadence.left_waiting(now)

    def place(self, choices: Iterable[Choice], now: float) -> None:
        """Admit a cycle's choices. The world has moved on since, so each is checked again."""
        actions = []
        for seen, host, veto in choices:
            vm = seen.vm
            record = self.inventory.waiting.get(vm.id)
            if record is None or record.vm != vm or record.retry_at > now:
                self.cadence.urgent |= host is not None
            elif host is not None:
                cluster = self.inventory.hosts[host].host.cluster
                actions.append(
                    Action.deploy(vm.id, host=host, cluster=cluster, priority=vm.priority)
                )
            elif veto != record.veto:
                self.inventory.put(attrs.evolve(record, veto=veto))
        self.cadence.urgent |= bool(self.submit(Plan(actions), now).refused)

    def tick(self, now: float) -> None:
        self.ledger.expire(now)
        self.cadence.urgent |= self.cadence.due_at <= now

    def advance(self, now: float) -> list[Action]:
        """End a batch of steps: start what they made possible. Returns the actions to send."""
        self._drop_resends(now)
        self._terminate(now)
        sent = self.ledger.dispatch(now)
        while self._terminate(now):
            sent += self.ledger.dispatch(now)
        inventory, cadence = self.inventory, self.cadence
        if inventory.openings != self._openings:
            self._openings = inventory.openings
            cadence.urgent |= len(inventory.waiting) > len(inventory.unseen)
        for _ in self.lifecycle.retries.due(now):
            cadence.urgent = True
        return sent

    @property
    def in_motion(self) -> bool:
        """Whether any action is READY or APPLYING."""
        return any(p.tally[READY] or p.tally[APPLYING] for p in self.ledger.plans.open.values())

    def clusters(self) -> set[str]:
        """The clusters that any host, action or setting names."""
        limits = self.settings.limits
        return {
            *(cap.name for cap in self.ledger.caps if cap.scope is Scope.CLUSTER),
            *(self.ledger.records[action_id].action.cluster for action_id in self.ledger.unmet),
            *(record.action.cluster for record in self.ledger.recent.values()),
            *(book.host.cluster for book in self.inventory.hosts.values()),
            *limits.clusters,
            *limits.manual,
        }

    def _chain(self, vm_id: str) -> list[ActionRecord]:
        return [self.ledger.records[action_id] for action_id in self.ledger.chains.get(vm_id, ())]

    def _adopts(self, record: VMRecord, host: str) -> bool:
        """Whether it is news that a known VM runs on a host. It is an error if it cannot."""
        first = next(iter(self._chain(record.vm.id)), None)
        unsent = first is not None and first.state in UNSENT
        if record.state is VMState.WAITING or (record.state is VMState.STARTING and unsent):
            return True
        # An inventory can show a VM on its target before its action's result comes in.
        arriving = first is not None and first.state in UNSETTLED and first.action.host == host
        if record.host != host and not arriving:
            raise InputError(f"VM {record.vm.id} is {record.state} on {record.host}, not on {host}")
        return False

    def _drop_resends(self, now: float) -> None:
        """Cancel what a release had to leave in flight, once a probe has found it absent."""
        for action in [r.action for r in self.ledger.journal if r.state is READY and r.sends]:
            record = self.inventory.vms.get(action.vm)
            if record and record.released and action.operation is not Operation.TERMINATE:
                self.ledger.cancel(action.id, now, "its VM was released")

    def _terminate(self, now: float) -> bool:
        # A VM that has an action comes due again when that action is settled.
        started = False
        for record in self.lifecycle.terminations(now):
            if record.host is not None and record.vm.id not in self.ledger.chains:
                action = Action.terminate(
                    record.vm.id, host=record.host, priority=record.vm.priority
                )
                started |= bool(self.submit(Plan([action]), now).accepted)
        return started

    def _plan(self, plan_id: int) -> PlanRecord | None:
        if not 0 < plan_id < self.ledger.plans.next_id:
            raise InputError(f"there is no plan {plan_id}")
        return self.ledger.plans.records.get(plan_id)
