"""All that a planner may know: a private copy of the cluster, safe to use on any thread.

A planner books each choice in its snapshot, so that later choices see the earlier ones. Inside a
`trial` those changes can be undone. Nothing is ever read back from a snapshot: what a planner has
decided comes out as proposals and notes.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from vmplan.cluster.demand import Wanted
from vmplan.cluster.host import gang_name
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lines import Ages, LineCopy
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.rings import as_reserving
from vmplan.cluster.rules.ruleset import RuleSet
from vmplan.collector import untrack
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import ActionRecord
from vmplan.planners.departures import approved_actions, departures
from vmplan.planners.start_times import Outlook, StartTimes
from vmplan.tenants.record import ApplicationRecord, Placeholder
from vmplan.tenants.registry import Tenants
from vmplan.tenants.snapshot import TenantSnapshot

if TYPE_CHECKING:
    from vmplan.planners.losses.refusals import Refusals
    from vmplan.planners.losses.roster import Roster

_MAX_NEEDS = 512
_host_of = operator.attrgetter("host")


class UnsentDeploy(NamedTuple):
    action: Action
    awaits_download: bool
    stuck: bool
    """Whether it waits behind an action that has run for long."""
    new: bool
    """Whether its host was chosen only just now."""
    followed: bool
    """Whether other actions wait for it, which a move would cancel."""


class Work(NamedTuple):
    """What one cycle is to look at."""

    waiting: Sequence[VMRecord] = ()
    """The VMs to find hosts for, and all that have a reservation. Of a line, only the first."""
    lines: Mapping[str, LineCopy] = MappingProxyType({})
    """The lines of equivalent VMs, by their first members."""
    ages: Ages | None = None
    """What new lines are formed by. None if there are to be none."""
    blocked_reservers: Set[str] = frozenset()
    """The VMs with a reservation that nothing has helped since they were last tried."""
    to_recheck: Sequence[str] = ()
    """The VMs that may have come to break a rule."""
    stuck_hosts: Set[str] = frozenset()
    """The hosts whose slots are all held by slow actions."""
    overdue_hosts: Set[str] = frozenset()
    """The stuck hosts whose actions are past their timeouts."""
    unsent: Sequence[UnsentDeploy] = ()
    """The scheduler's deploys for which another host may have become better."""
    outlook: Outlook = Outlook()
    wanted: Sequence[Wanted] = ()
    """The images in demand, which are prefetched until enough hosts have them."""
    may_search: bool = True
    """Whether a long search for moves is allowed."""
    preempt_at: float = -math.inf
    """No victims are sought before this time."""
    survey_at: float = -math.inf
    """No room to reserve is sought before this time."""
    roster: "Roster | None" = None
    """With `headroom`, each host's VMs, cached from one cycle to the next."""
    refusals: "Refusals | None" = None
    """The requests that `headroom` has refused, cached from one cycle to the next."""


class ReservedRoom(NamedTuple):
    """Room that is held on a host for a waiting VM, or for a placeholder of a gang."""

    host: str
    shape: Shape
    priority: int
    holder: str
    until: float
    since: float = -math.inf
    """When its VM was requested. A gang counts as older than any VM."""


def _reserved_rooms(records: Iterable[VMRecord], tenants: Tenants | None) -> Iterator[ReservedRoom]:
    for record in records:
        if record.reserved is not None:
            vm, times = record.vm, (record.reserved_until, record.requested_at)
            yield ReservedRoom(record.reserved, record.footprint, vm.priority, vm.id, *times)
    if tenants is None:
        return
    for name in sorted(tenants.gangs):
        if (app := tenants.applications[name]).reserving:
            priority = tenants.gang_priority(app)
            for placeholder in app.placeholders.values():
                if (host := placeholder.reserved) is not None:
                    size = app.room_of(placeholder)
                    yield ReservedRoom(host, size, priority, gang_name(name), app.reserved_until)


class Snapshot(RuleSet):
    def __init__(
        self,
        inventory: Inventory,
        ledger: Ledger | None = None,
        tenants: Tenants | None = None,
        work: Work | None = None,
        *,
        without_plan: int | None = None,
    ) -> None:
        """Copy the state. `without_plan` leaves out the claims of a plan that is to be replaced.

        Only a cycle has `work`. Cycles never overlap, so its snapshot reuses the last one's copy
        of the VMs, and is valid only until the next cycle's is taken.
        """
        hosts = inventory.columns().copy()
        vms = inventory.vms.copy() if work is None else inventory.vms_cache.lend()
        super().__init__(lambda: hosts, inventory.affinity.copy(recycled=work is not None), vms)
        self._vms = vms
        self._overwritten = set() if work is None else inventory.vms_cache.overwritten
        self.work = work or Work()
        self.reserving = [as_reserving(self, vms[vm]) for vm in sorted(inventory.reserving)]
        """The VMs that room is held for, on a host or under a limit."""
        self.reserved = list(_reserved_rooms(self.reserving, tenants))
        self.allocated_needs = dict(itertools.islice(inventory.allocated_needs.items(), _MAX_NEEDS))
        """By need, how many VMs hold cells or devices. Only the oldest needs are copied."""
        self.draining = sorted(inventory.draining)
        self.failing = sorted(inventory.failing)
        self.busy: set[str] = untrack(set())
        """The VMs that have an action, or have been given one in this snapshot."""
        self.leaving: set[tuple[str, str]] = set()
        """Each VM with a host that it is to leave. The ledger's are read only for preemption."""
        self.allocations: dict[tuple[str, str], Shape] = {}
        """By VM and host, the cells and devices that `arrive` and `transfer` have booked."""
        self.intended: dict[tuple[str, int], Shape] = {}
        """By VM and row, the parts that a search chose. `arrive` uses them if they still fit."""
        self.starts = StartTimes(hosts, ledger, self.work.outlook)
        self.operations = BASIC_OPERATIONS if ledger is None else ledger.operations
        """The operations that the driver can do."""
        self.tenants: TenantSnapshot | None = None
        """None if no application has anything to place."""
        self.restarting_gangs: set[str] = set()
        """The applications whose lost VMs have been left room, but are not placed yet."""
        self.inbound: list[tuple[str, str]] = []
        """Each VM that is to migrate, with its target. A cycle has it only with `headroom`."""
        self.placeholders: list[tuple[ApplicationRecord, int, Placeholder]] = []
        """With `headroom`, the placeholders that no VM has taken, each with its gang and index."""
        if work is None or work.roster is not None:
            self._list_claims(ledger, tenants)
        self._undo: list[Callable[[], object]] = []
        self._trials = 0
        self._residents: dict[str, list[VMRecord]] | None = None
        if tenants is not None and work is not None and tenants.applications:
            waiting = {record.vm.application for record in work.waiting}
            if names := {*filter(None, waiting), *tenants.unplaced_gangs}:
                self.tenants = TenantSnapshot(tenants, names)
        if ledger is not None:
            self.busy.update(ledger.chains)
            if self.tenants is not None and self.tenants.tree.preempts:
                self.leaving.update(departures(inventory, ledger))
                self._count_terminates(ledger, self.tenants)
            if without_plan is not None:
                self.leave_out(r for r in ledger.records.values() if r.plan == without_plan)

    def residents(self, host: str) -> list[VMRecord]:
        """The VMs that were confirmed on a host when the snapshot was taken, in `vms`' order.

        The first call indexes all hosts. Where the order does not matter, `on_host` is cheaper.
        """
        if self._residents is None:
            self._residents = {}
            for record in self.placed():
                if (home := record.home) is not None:
                    self._residents.setdefault(home, []).append(record)
        return self._residents.get(host, [])

    def on_host(self, row: int) -> list[VMRecord]:
        """The VMs that are confirmed on a host, in no particular order."""
        return [self._vms[vm] for vm in self.hosts.residents[row]]

    def placed(self) -> Iterator[VMRecord]:
        """The VMs that have a host, roughly from the earliest request to the latest."""
        return filter(_host_of, self._vms.values())

    def newest_placed(self) -> Iterator[VMRecord]:
        """`placed`, in reverse."""
        return filter(_host_of, reversed(self._vms.values()))

    def set_free(self, record: VMRecord) -> None:
        """Put another record in a VM's place, and let it move once its open actions are done."""
        self._overwrite(record)
        self.busy.discard(record.vm.id)

    def leave_out(self, entries: Iterable[ActionRecord]) -> None:
        """Plan as if some VMs' whole chains were cancelled."""
        for entry in entries:
            vm = entry.action.vm
            self.busy.discard(vm)
            if entry.claim:
                self.hosts.take(self.hosts.rows[entry.action.host], entry.claim, -1)
            if vm in self.affinity.terms:
                home = self.vms[vm].home
                hosts = () if home is None else (home,)
                self.reroute(vm, Route(hosts, hosts, hosts))

    def arrive(self, record: VMRecord, row: int, parts: Shape | None = None) -> Shape:
        """Claim a host for a VM, and return its parts there. It still counts on its present host.

        By default the parts are those `intended`, or else the best that the host has.
        """
        hosts, vm = self.hosts, record.vm
        parts = self._allocate(record, row, parts) if hosts.parts.names else ()
        if self._trials or (record.host is not None and record.home is not None):
            # A trial may be undone, so it leaves downloads and the clusters' queues out.
            self._book(row, record.shape + parts, +1)
            self._set_busy(vm.id, record.home)
        else:
            hosts.take(row, record.shape + parts)
            self.starts.deploy(vm.image, row)
            self.busy.add(vm.id)
        if vm.id in self.affinity.terms:
            self.reroute(vm.id, self.affinity.routes[vm.id].to(hosts.ids[row]))
        return parts

    def depart(self, record: VMRecord) -> None:
        """Take a VM off its host. Only an action that follows the VM's departure may assume so."""
        assert record.host is not None
        self._book(self.hosts.rows[record.host], record.footprint, -1)
        if (vm := record.vm.id) in self.affinity.terms:
            self.reroute(vm, self.affinity.routes[vm].past(record.host))

    def transfer(self, record: VMRecord, row: int, parts: Shape | None = None) -> None:
        """Put a VM on another host at once, as if its migration had ended."""
        vm, host = record.vm.id, self.hosts.ids[row]
        moved = record._replace(host=host, parts=self._allocate(record, row, parts))
        self._swap_record(record, moved)
        self.on_undo(self._swap_record, moved, record)
        if vm in self.affinity.terms:
            self.reroute(vm, Route((host,), (host,), (host,)))

    def lift(self, records: Iterable[VMRecord]) -> None:
        """Clear the final hosts of VMs that move together, so that none holds the others back."""
        for record in records:
            if (vm := record.vm.id) in self.affinity.terms:
                self.reroute(vm, self.affinity.routes[vm]._replace(final=()))

    def reroute(self, vm: str, route: Route) -> None:
        self.on_undo(self.affinity.move, vm, self.affinity.move(vm, route))

    @contextlib.contextmanager
    def reservations_held(
        self, priority: float = -math.inf, but: str = ""
    ) -> Iterator[list[tuple[int, Shape]]]:
        """Count as used the room that is reserved for VMs of at least a priority, and yield it."""
        held = [
            (self.hosts.rows[room.host], room.shape)
            for room in self.reserved
            if room.priority >= priority and room.holder != but
        ]
        for row, shape in held:
            self.hosts.hold(row, shape)
        try:
            yield held
        finally:
            for row, shape in held:
                self.hosts.hold(row, shape, -1)

    @contextlib.contextmanager
    def trial(self) -> Iterator[Callable[[], None]]:
        """Every change inside the block is undone, unless the function that it yields is called."""
        mark, kept = self.mark(), []
        self._trials += 1
        try:
            yield lambda: kept.append(True)
        finally:
            self._trials -= 1
            if not kept:
                self.rewind(mark)
            elif not self._trials:
                self._undo.clear()

    def on_undo(self, undo: Callable[..., object], *arguments: object) -> None:
        """Inside a trial, log how to take back a change that was just made."""
        if self._trials:
            self._undo.append(functools.partial(undo, *arguments))

    def mark(self) -> int:
        """A point within a trial to `rewind` to."""
        return len(self._undo)

    def rewind(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def _swap_record(self, old: VMRecord, new: VMRecord) -> None:
        self.hosts.take(self.hosts.rows[old.host or ""], old.footprint, -1)
        self.hosts.take(self.hosts.rows[new.host or ""], new.footprint)
        self._overwrite(new)

    def _overwrite(self, record: VMRecord) -> None:
        vm, rows, residents = record.vm.id, self.hosts.rows, self.hosts.residents
        if (left := self._vms[vm].home) is not None:
            residents[rows[left]] = tuple(each for each in residents[rows[left]] if each != vm)
        if record.home is not None:
            residents[rows[record.home]] += (vm,)
        self._vms[vm] = record
        self._overwritten.add(vm)

    def _allocate(self, record: VMRecord, row: int, parts: Shape | None) -> Shape:
        if not self.hosts.binds(record):
            return ()
        if parts is None:
            parts = self.hosts.choose(row, record, like=self.intended.get((record.vm.id, row), ()))
        key = record.vm.id, self.hosts.ids[row]
        if key in self.allocations:
            self.on_undo(self.allocations.__setitem__, key, self.allocations[key])
        else:
            self.on_undo(self.allocations.pop, key)
        self.allocations[key] = parts
        return parts

    def _set_busy(self, vm: str, home: str | None) -> None:
        if vm not in self.busy:
            self.busy.add(vm)
            self.on_undo(self.busy.discard, vm)
            if home is not None:
                self.leaving.add((vm, home))
                self.on_undo(self.leaving.discard, (vm, home))

    def _book(self, row: int, footprint: Shape, sign: int) -> None:
        self._take(row, footprint, sign, +1)
        self.on_undo(self._take, row, footprint, -sign, -1)

    def _take(self, row: int, footprint: Shape, sign: int, actions: int) -> None:
        self.hosts.take(row, footprint, sign)
        self.starts.slots.add(row, actions)

    def _list_claims(self, ledger: Ledger | None, tenants: Tenants | None) -> None:
        if ledger is not None:
            actions = (entry.action for entry in ledger.records.values() if entry.action.source)
            self.inbound = [(a.vm, a.host) for a in actions if a.host in self.hosts.rows]
        if tenants is not None:
            for app in (tenants.applications[name] for name in sorted(tenants.gangs)):
                self.placeholders += [(app, i, p) for i, p in app.placeholders.items() if p.idle]

    def _count_terminates(self, ledger: Ledger, tenants: TenantSnapshot) -> None:
        for vm in ledger.chains:
            record = self.vms[vm]
            if record.released or record.evicting:  # Their accounts have them as leaving already.
                continue
            if any(a.operation is Operation.TERMINATE for a in approved_actions(ledger, vm)):
                tenants.count_as_leaving(record)
