"""The ledger and the inventory together, and the steps that change them.

A step that raises `InputError` has changed nothing. An executor alone leaves the inventory empty.
"""

from collections.abc import Sequence

import attrs

from vmplan.cluster.admission import Admission, locate
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.record import Errand, VMState
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.wakeups import Cadence
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.limits import Limits
from vmplan.plan.merge import merge
from vmplan.plan.states import APPLYING, READY, ActionRecord
from vmplan.plan.submission import Plan, Receipt, Refusal
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.state.persistence.shards import check_clusters
from vmplan.state.persistence.tables import Row
from vmplan.state.sync.watermarks import Watermarks
from vmplan.state.triggers import Triggers
from vmplan.tenants.admission import over_limit
from vmplan.tenants.books import Tenants
from vmplan.tenants.evictions import spare_victims
from vmplan.tenants.progress import Progress
from vmplan.tenants.round_robin import RoundRobin


@attrs.frozen
class Settings:
    limits: Limits = attrs.Factory(Limits)
    window: Window | None = None
    """A controller's; an executor alone has none."""
    tuning: Tuning = attrs.Factory(Tuning)
    policy: str = "spread"
    """"spread", "pack", or "custom" for a scorer."""
    filtered: bool = False
    """Whether the owner has filters, which no other process can run."""
    rebalancing: Rebalancing = attrs.Factory(Rebalancing)
    no_fence: str = ""
    """Why the driver cannot restart the VMs of a fenced host, if so."""


class State:
    def __init__(self, settings: Settings) -> None:
        window = settings.window or Window()
        self.settings = settings
        self.places = settings.window is not None
        self.inventory = Inventory()
        self.lifecycle = Lifecycle(self.inventory, window.retry, settings.tuning)
        self.tenants = Tenants(self.inventory)
        self.progress = Progress(self.tenants, self.inventory, self.lifecycle)
        self.lifecycle.round_robin = RoundRobin(self.tenants, self.inventory)
        self.cadence = Cadence(window)
        self.ledger = Ledger(settings.limits, self.lifecycle if self.places else None)
        self.triggers = Triggers(
            self.cadence,
            self.ledger,
            self.inventory,
            self.lifecycle,
            self.tenants,
            settings.tuning,
            settings.policy == "pack",
        )
        self.paused_clusters: set[str] = set()
        self.why_paused = ""
        """Why all dispatch is paused, if no operator asked for it."""
        self.abandoned: set[int] = set()
        """The actions whose `apply` an owner left running. ABSENT is not believed of them."""
        self.restored_below = 0
        """Actions with lower IDs come from a backup, so each is probed before it is sent."""
        self.alerts: dict[str, str] = {}
        """What back ends have to tell the operator, by their names."""
        self.watermarks = Watermarks()
        self.elsewhere: Sequence[Row] = ()
        """The clusters that other shards own."""
        self.answered: list[Row] = []
        """The operators' commands that were run since the last commit."""
        self.to_rebalance: set[str] = set()
        """The clusters that a console has asked the owner to rebalance."""

    def submit(self, plan: Plan, now: float, *, rebalancing: bool = False) -> Receipt:
        if not self.places:
            check_clusters(self.elsewhere, (action.cluster for action in plan.actions))
            return merge(self.ledger, plan, now)
        plan = locate(self.inventory, plan)
        admission = Admission(self.inventory, self.ledger, plan, rebalancing=rebalancing)

        def admit(action: Action, after: list[int]) -> Refusal | None:
            refusal = over_limit(self.tenants, self.inventory, self.ledger, action, after)
            return refusal or admission(action, after)

        manual = self.settings.rebalancing.mode == "recommend"
        judge = admit if self.tenants.applications else admission
        return merge(self.ledger, plan, now, judge, manual=manual)

    def hand_in(self, plan: Plan, now: float, *, rebalancing: bool = False) -> Receipt:
        """Submit a caller's plan. Our own planners' are not held to the backlog."""
        self.check_backlog(len(plan.actions), "actions")
        return self.submit(plan, now, rebalancing=rebalancing)

    def rebook(self, vm_id: str, state: VMState, host: str, why: str, now: float) -> None:
        """Book a known VM, with no action in flight, as it was found. Cancel its unsent actions."""
        record = self.inventory.vms[vm_id]
        for unsent in reversed(self.chain(vm_id)):
            self.ledger.cancel(unsent.action.id, now, why)
        # What was under way for it, or had failed, is over.
        record = self.inventory.vms.get(vm_id, record)
        record = record._replace(errand=Errand.NONE, failures=0, detail="", last_cluster=None)
        self.lifecycle.update(record._replace(state=state, host=host, seen_at=now))
        self.inventory.recheck(vm_id)

    def clear_fenced(self, now: float) -> None:
        """Queue again the VMs of fenced hosts. One that was off waits for an operator's word."""
        inventory = self.inventory
        for host in sorted(inventory.fenced):
            for vm_id in list(inventory.hosts[host].residents):
                for other in self.chain(vm_id)[:1]:
                    self.ledger.cancel(other.action.id, now, f"{host} was fenced")
                if vm_id not in self.ledger.chains:
                    record = inventory.vms[vm_id]
                    inventory.recheck(vm_id)
                    why = f"it was {record.state} on {host}, which was fenced"
                    self.lifecycle.requeue(record, why, now)

    def tick(self, now: float) -> None:
        self.ledger.expire(now)
        self.cadence.urgent |= self.cadence.due_at <= now

    def advance(self, now: float) -> list[Action]:
        """End a batch of steps: start what they made possible. Returns the actions to send."""
        if not self.places:
            return self.ledger.dispatch(now)
        self._drop_resends(now)
        self.lifecycle.health.wake(now)
        self.clear_fenced(now)
        if self.tenants.applications:
            spare_victims(self.inventory, self.ledger, now)
        self._terminate(now)
        sent = self.ledger.dispatch(now)
        while self._terminate(now):
            sent += self.ledger.dispatch(now)
        self.progress.settle(now)
        self.triggers.take_note(now)
        self.triggers.watch_slots(now)
        self.cadence.by(min(self.lifecycle.next_at(), self.progress.deadlines.first()))
        return sent

    @property
    def in_motion(self) -> bool:
        """Whether any action is READY or APPLYING."""
        return any(p.tally[READY] or p.tally[APPLYING] for p in self.ledger.plans.open.values())

    def clusters(self) -> set[str]:
        """The clusters that any host, action or setting names."""
        limits = self.settings.limits
        return {
            *(cap.name for cap in self.ledger.caps.clusters),
            *(self.ledger.records[action_id].action.cluster for action_id in self.ledger.unmet),
            *(record.action.cluster for record in self.ledger.recent.values()),
            *(book.host.cluster for book in self.inventory.hosts.values()),
            *limits.clusters,
            *limits.manual,
        }

    def chain(self, vm_id: str) -> list[ActionRecord]:
        return [self.ledger.records[action_id] for action_id in self.ledger.chains.get(vm_id, ())]

    def check_backlog(self, count: int, what: str) -> None:
        waiting, limit = (
            len(self.ledger.records) + len(self.inventory.waiting),
            self.ledger.limits.backlog,
        )
        if count and waiting + count > limit:
            raise InputError(
                f"the backlog has {waiting:,} open actions and waiting VMs, and {count:,} more "
                f"{what} would pass its limit of {limit:,}; try later, or raise Limits.backlog"
            )

    def _drop_resends(self, now: float) -> None:
        """Cancel what a release had to leave in flight, once a probe has found it absent."""
        for action in [r.action for r in self.ledger.journal if r.state is READY and r.sends]:
            record = self.inventory.vms.get(action.vm)
            if record and record.released and action.operation is not Operation.TERMINATE:
                self.ledger.cancel(action.id, now, "its VM was released")

    def _terminate(self, now: float) -> bool:
        # A VM that has an action comes due again when that action is settled.
        started = False
        for vm_id in self.lifecycle.terminations.due(now):
            record = self.inventory.vms[vm_id]
            if record.host is not None and record.vm.id not in self.ledger.chains:
                action = Action.terminate(
                    record.vm.id, host=record.host, priority=self.tenants.priority(record.vm)
                )
                started |= bool(self.submit(Plan([action]), now).accepted)
        return started
