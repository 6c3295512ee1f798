"""All that an executor or a controller knows: the ledger, the inventory and the tenants.

Commands change it, and `state/apply.py` adds its actions. A bare executor's inventory stays empty.
"""

from collections.abc import Collection, Mapping, Sequence

import attrs

from vmplan.cluster.admission import projected
from vmplan.cluster.claims import claim_for
from vmplan.cluster.facts import booked_size
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.parts import parts_of
from vmplan.cluster.record import FOUND, POWERED, VMRecord, VMState
from vmplan.cluster.tuning import Tuning, Window
from vmplan.errors import InputError
from vmplan.plan.action import BASIC_OPERATIONS, Operation, unsupported
from vmplan.plan.ledger import Ledger
from vmplan.plan.limits import Limits
from vmplan.plan.slots import Scope
from vmplan.plan.states import APPLYING, READY, ActionRecord
from vmplan.planners.losses.refusals import Refusals
from vmplan.planners.losses.roster import Roster
from vmplan.planners.losses.watch import Watch
from vmplan.planners.planner import Planner
from vmplan.planners.policy import built_in
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.planners.snapshot import Snapshot
from vmplan.state.persistence.tables import Row
from vmplan.state.spare_room import SpareRoom
from vmplan.state.sync.watermarks import Watermarks
from vmplan.tenants.progress import Progress
from vmplan.tenants.registry import Tenants
from vmplan.tenants.round_robin import RoundRobin


def _names(given: Collection[str] | None) -> Collection[str] | None:
    return None if given is None else tuple(given)


@attrs.frozen
class Abilities:
    """What the owner's driver can do. It is stored, so that a console can refuse the rest."""

    operations: Collection[str] = attrs.field(default=BASIC_OPERATIONS, converter=tuple[str, ...])
    probes: bool = False
    aborts: bool = False
    no_fence: str = ""
    """Why it cannot restart the VMs of a fenced host. Empty if it can."""
    no_early_resize: str = ""
    """Why its deploy would ignore a new size. Empty if it would not."""
    no_set: str = ""
    """Why its back end would overwrite a rule that an operator sets. Empty if it would not."""
    abortable: Collection[str] | None = attrs.field(default=None, converter=_names)
    """The operations that it can abort. None means all."""
    fenceable: Collection[str] | None = attrs.field(default=None, converter=_names)
    """The hosts that it can power off. None means all."""

    def can_abort(self, operation: str) -> bool:
        return self.aborts and (self.abortable is None or operation in self.abortable)

    def can_fence(self, host: str) -> bool:
        return self.fenceable is None or host in self.fenceable

    def require(self, operation: str, refused: str) -> None:
        if operation not in self.operations:
            raise InputError(f"{refused}: {unsupported(operation)}")

    def require_failover(self) -> None:
        self.require(Operation.FENCE, "fence_after cannot be used")
        if self.no_fence:
            raise InputError(f"fence_after cannot be used: {self.no_fence}")


@attrs.frozen
class Settings:
    limits: Limits = attrs.Factory(Limits)
    window: Window | None = None
    """None for an `Executor`, which has no scheduler."""
    tuning: Tuning = attrs.Factory(Tuning)
    policy: str = "spread"
    """"spread", "pack", or "custom" for a scorer."""
    filtered: bool = False
    """Whether the owner has filters, which no other process can run."""
    rebalancing: Rebalancing = attrs.Factory(Rebalancing)
    driver: Abilities = attrs.Factory(Abilities)
    headroom: int = 0
    """How many hosts each cluster must be able to lose."""
    fence_after: float | None = None
    """How long a host is unreachable before it is fenced through the driver. None is never."""

    def __attrs_post_init__(self) -> None:
        self.limits.check_operations(self.driver.operations)
        if self.fence_after is not None:
            self.driver.require_failover()


class State:
    def __init__(self, settings: Settings, planner: Planner | None = None) -> None:
        self.settings = settings
        policy = built_in(settings.policy)
        self.planner = planner or Planner(policy, (), settings.tuning, settings.headroom)
        """Only the owner's planner has the embedder's scorer and filters."""
        self.places = settings.window is not None
        """Whether this is a controller's state, and not a bare executor's."""
        self.inventory = Inventory(settings.window)
        self.wakeups = self.inventory.wakeups
        self.tenants = Tenants(self.inventory)
        self.progress = Progress(self.tenants, self.inventory)
        self.begin_ledger()
        self.paused_clusters: set[str] = set()
        self.why_paused = ""
        """Why all dispatch is paused, if no operator asked for it."""
        self.abandoned: set[int] = set()
        """The actions whose `apply` an owner left running. An ABSENT for them is not trusted."""
        self.restored_releases: set[str] = set()
        """While a restore is paused: the VMs that only the backup says are released."""
        self.restored_below = 0
        """Actions with lower IDs come from a backup, so each is probed before it is sent."""
        self.alerts: dict[str, str] = {}
        """The alerts for the operator, by their source."""
        self.drains: dict[str, str] = {}
        """The last verdict on each drain, by its host: "moving", "blocked" or "done"."""
        self.drains_to_recheck: dict[str, None] = {}
        """The blocked drains that were last checked before the latest change, oldest first."""
        self.watch = Watch()
        """The cached results of N+1 checks by queries and commands."""
        self.roster, self.refusals = Roster(), Refusals()
        """The cycles' own N+1 caches, which are separate because cycles run on another thread."""
        self.spare_room = SpareRoom()
        self.watermarks = Watermarks()
        self.elsewhere: Sequence[Row] = ()
        """The clusters that other shards own."""
        self.answered: list[Row] = []
        """The operators' commands that were run since the last commit."""
        self.to_rebalance: set[str] = set()
        """The clusters that a console has asked the owner to rebalance."""

    def begin_ledger(self) -> None:
        """Create an empty ledger, and the indexes over its actions."""
        settings, order = self.settings, RoundRobin(self.tenants, self.inventory)
        self.lifecycle = Lifecycle(self.inventory, order, settings.tuning)
        self.images, self.durations = self.lifecycle.images, self.lifecycle.durations
        self.unsent, self.fences = self.lifecycle.unsent, self.lifecycle.fences
        guard = self.lifecycle if self.places else None
        self.ledger = Ledger(settings.limits, guard, settings.driver.operations)

    def snapshot(self, without_plan: int | None = None) -> Snapshot:
        """A copy for a query or a rebalancing. A cycle gets its own from `begin_cycle`."""
        return Snapshot(self.inventory, self.ledger, self.tenants, without_plan=without_plan)

    def redescribe(self, record: VMRecord, reason: str) -> None:
        """Store a VM whose description or facts have changed, and resize its claims to match."""
        shape = booked_size(record.vm, record.facts)
        if shape != record.shape:
            record = record._replace(shape=shape, reason=reason)
        was = self.inventory.vms[record.vm.id].vm.on_lost
        if record.restarting and record.vm.on_lost not in (was, "restart"):
            record = record._replace(restarting=False)
        self.inventory.put_observed(record)
        self.refit_claims(record.vm.id)

    def refit_claims(self, vm_id: str) -> None:
        """Fit a VM's claims to its size. They keep the cells and devices that they have."""
        inventory = self.inventory
        for entry in self.chain(vm_id):
            action, record = entry.action, inventory.vms[vm_id]
            book, held = inventory.hosts[action.host], inventory.parts_before(vm_id, action.id)
            if entry.claim != (
                claim := claim_for(record, action.operation, book, held, entry.claim)
            ):
                self.ledger.resize_claim(action.id, claim)
            if action.operation is Operation.DEPLOY:
                if record.parts != (parts := parts_of(claim)):
                    inventory.put(record._replace(parts=parts))
                self.unsent.observe(entry, inventory.vms[vm_id])

    def rebook(
        self,
        vm_id: str,
        state: VMState,
        host: str,
        why: str,
        now: float,
        reason: str = "",
        detail: str = "",
        why_paused: str = "",
    ) -> None:
        """Record the state and host in which a VM was found, and cancel its unsent actions.

        The VM must have no action in flight.
        """
        record = self.inventory.vms[vm_id]
        parts = record.parts if record.host == host else ()
        self.cancel_chain(vm_id, now, why)
        # Any eviction is over, and earlier failures no longer count.
        record = self.inventory.vms.get(vm_id, record)
        record = record._replace(evicting=False, failures=0, detail=detail, last_cluster=None)
        if record.host != host:
            record = record._replace(parts=parts)
        found = record.after(FOUND[state], now, reason, host=host, why_paused=why_paused)
        self.inventory.put_observed(found._replace(seen_at=now))

    def rest_after(self, record: VMRecord, until: float) -> None:
        """After an unused reservation, pause trial reservations on its host or limit."""
        if record.reserved in self.inventory.hosts:
            self.inventory.set_status(record.reserved, unreserved_until=until)
        elif record.reserved_limit and (app := self.tenants.of(record.vm)):
            self.tenants.rest_limit(app, record.reserved_limit, until)

    def meant_to_run(self, vm_id: str) -> bool:
        """Whether a VM would run once its approved actions, and any restart, had succeeded."""
        record = self.inventory.vms[vm_id]
        if record.evicting:
            return record.state in POWERED
        chain = [r for r in self.chain(vm_id) if self.ledger.plans.records[r.plan].approved]
        return record.restarting or projected(record, chain)[0] is not VMState.OFF

    def fails_over(self, record: VMRecord, *, gone: bool = False) -> bool:
        """Whether a VM that is found not to run went down with its host, under `fence_after`.

        While its host is unreachable, that holds only for a VM that is known to be `gone`.
        """
        if self.settings.fence_after is None or record.vm.on_lost == "forget":
            return False
        if record.restarting or record.home is None:
            return record.restarting
        status = self.inventory.hosts[record.home].status
        unseen = record.vm.id in status.unseen or status.unreachable
        return record.state in POWERED and unseen and (gone or not status.lost)

    def restarts_if_lost(self, record: VMRecord) -> bool:
        """Whether a VM that has crashed or vanished is started again."""
        return record.vm.on_lost == "restart" or self.fails_over(record)

    def is_fenced(self, host: str) -> bool:
        """Whether a host is known to be powered off, or has been decommissioned."""
        return host in self.inventory.fenced or host in self.inventory.retired

    def clear_fenced(self, now: float, intents: Mapping[str, bool] = {}) -> None:
        """Remove the VMs from fenced hosts, each as soon as it has no action in flight.

        `intents` says which VMs were meant to run, before the fence ended their actions.
        """
        inventory = self.inventory
        for host in sorted(inventory.fenced):
            for vm_id in list(inventory.hosts[host].residents):
                to_run = intents[vm_id] if vm_id in intents else self.meant_to_run(vm_id)
                if chain := self.ledger.chains.get(vm_id):
                    self.ledger.cancel(chain[0], now, f"{host} was fenced")
                if vm_id not in self.ledger.chains:
                    record = inventory.vms[vm_id]
                    inventory.recheck(vm_id)
                    why = f"it was {record.state} on {host}, which was fenced"
                    self.lifecycle.host_lost(record, why, now, to_run=to_run)

    @property
    def evacuating(self) -> bool:
        """Whether a drained host still has VMs."""
        return any(self.inventory.hosts[host].residents for host in self.inventory.draining)

    @property
    def in_motion(self) -> bool:
        """Whether any action is APPLYING, or READY and not held for an unreachable host."""
        plans = self.ledger.plans.open.values()
        return sum(p.tally[READY] + p.tally[APPLYING] for p in plans) > len(self.ledger.held)

    def clusters(self) -> set[str]:
        """The clusters that any host, action or setting names."""
        limits = self.settings.limits
        return {
            *(cap.name for cap in self.ledger.caps.in_use(Scope.CLUSTER)),
            *(self.ledger.records[action_id].action.cluster for action_id in self.ledger.unmet),
            *(record.action.cluster for record in self.ledger.recent.records.values()),
            *(book.host.cluster for book in self.inventory.hosts.values()),
            *limits.clusters,
            *limits.manual,
        }

    def chain(self, vm_id: str) -> list[ActionRecord]:
        return [self.ledger.records[action_id] for action_id in self.ledger.chains.get(vm_id, ())]

    def cancel_chain(self, vm_id: str, now: float, why: str) -> None:
        """Cancel a VM's unsent actions."""
        self.ledger.cancel_all(self.ledger.chains.get(vm_id, ()), now, why, "host")

    def known_operations(self) -> set[str]:
        """The built-in and declared operations, and any that an earlier driver has left open."""
        left_open = (record.action.operation for record in self.ledger.records.values())
        return {*Operation, *self.ledger.operations, *left_open}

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
