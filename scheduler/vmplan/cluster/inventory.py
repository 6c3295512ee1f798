"""The known VMs, and the indexes over them.

Every VM changes through `put`, so the indexes and the hosts' accounts always agree with the
records. A call that raises has changed nothing.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Protocol

from vmplan.cluster.backlog import Backlog
from vmplan.cluster.claims import reassign_guessed, with_fitting_parts, with_observed_parts
from vmplan.cluster.facts import Facts, booked_size
from vmplan.cluster.host import HostBook
from vmplan.cluster.host_accounts import HostAccounts
from vmplan.cluster.host_registry import mark
from vmplan.cluster.parts import NO_LAYOUT, Need
from vmplan.cluster.placed import PlacedVMs
from vmplan.cluster.record import HOSTLESS, RUNNING, STARTING, VMEvent, VMRecord, VMState
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.ruleset import RuleSet
from vmplan.cluster.rules.terms import BESIDE, bound_to, declares_terms
from vmplan.cluster.snapshot_cache import SnapshotCache
from vmplan.cluster.tally import tally
from vmplan.cluster.tuning import Window
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Wake, Wakeups
from vmplan.collector import untrack, untrack_all
from vmplan.errors import Conflict, NotFound
from vmplan.values import distinct

_LOADED_IN_BULK = frozenset({RUNNING, STARTING})


class Watcher(Protocol):
    """Is told of changes that affect the tenants' accounts."""

    def check_vms(self, vms: Iterable[VM]) -> None: ...

    def vm_changed(self, old: VMRecord | None, new: VMRecord | None) -> None:
        """Called for each change to a VM that has an application."""

    def host_changed(self, host: str, *, unschedulable: bool) -> None:
        """Called when a host takes no more VMs, or has other labels or another cluster."""


class Inventory(HostAccounts):
    def __init__(self, window: Window | None = None) -> None:
        super().__init__(Wakeups(window or Window()))
        self.watcher: Watcher | None = None
        self.waiting: dict[str, VMRecord] = {}
        self.backlog = Backlog()
        self.unseen: set[str] = untrack(set())
        """The waiting VMs that were requested since the last cycle began."""
        self.to_recheck: set[str] = set()
        """The VMs that may have come to break a rule since the last cycle began."""
        self.in_breach: set[str] = set()
        self.reserving: set[str] = set()
        """The VMs that have a reservation, on a host or under a tenant's limit."""
        self.counts: Counter[VMState] = Counter()
        self.allocated_needs: Counter[Need] = Counter()
        """How many VMs of each `Need` hold cells or devices, on a host or in a reservation."""
        self.placed = PlacedVMs()
        self.journal: list[VMRecord] = []
        """Every change of a VM's state, host or size since the last commit."""
        self.changed_vms: set[str] = untrack(set())
        self.changed_data: set[str] = set()
        """The VMs whose data or facts have changed. Those are large, so they have their own row."""
        self._to_settle: set[str] = set()
        self.vms_cache = SnapshotCache(self.vms)
        self._last_order = 0

    def rules(self) -> RuleSet:
        return RuleSet(self.columns, self.affinity, self.vms)

    def record(self, vm_id: str) -> VMRecord:
        if vm_id not in self.vms:
            raise NotFound(self.unknown_vm(vm_id))
        return self.vms[vm_id]

    def match(
        self, vms: Iterable[VM], kept: Container[str] = ()
    ) -> list[tuple[VM, VMRecord | None]]:
        """Pair each distinct VM with its record, if known.

        Raises `Conflict` if the two differ, or if the VM is released and not among `kept`.
        """
        return [(vm, self._known(vm, kept)) for vm in distinct(vms, "VM")]

    def request(self, vms: Iterable[VM], now: float) -> int:
        """Queue VMs for placement. Returns how many are new."""
        new = [vm for vm, known in self.match(vms) if known is None]
        self.check_vms(new)
        for vm in new:
            self.enter(vm, VMState.WAITING, None, now, "request")
            self.unseen.add(vm.id)
        if new:
            self.wakeups.requested(len(self.unseen), now)
        return len(new)

    def check_vms(self, vms: Sequence[VM]) -> None:
        """Refuse VMs that contradict the known ones, or whose application does not take them."""
        self.matcher.check(vms)
        if self.watcher is not None:
            self.watcher.check_vms(vms)

    def adopt(
        self, vms: Collection[VM], host: str, now: float, parts: Mapping[str, Shape] = {}
    ) -> None:
        """Record VMs that have no host yet as running on a known host, with any known `parts`."""
        for vm in vms:
            known = self.vms.get(vm.id)
            facts, facts_at = (known.facts, known.facts_at) if known else (None, 0)
            self.enter(vm, VMState.RUNNING, host, now, "adopt", facts=facts, facts_at=facts_at)
            if vm.id in parts:
                self.put_observed(self.vms[vm.id]._replace(parts=parts[vm.id], guessed=()))
        self.settle_guesses()

    def refit(self, book: HostBook) -> None:
        """Make the parts of a host's VMs suit its cells and devices."""
        for record in [self.vms[vm] for vm in book.residents]:
            if record.parts or book.layout.binds(record.need):
                found = with_observed_parts(record, book, book.room_with(record.parts))
                if found is not record:
                    self.put(found, allocate=False)
                self._to_settle.add(book.host.id)

    def settle_guesses(self) -> None:
        """Reassign the guessed parts on the hosts where a cell or a device is overfilled."""
        while self._to_settle:
            book = self.hosts.get(self._to_settle.pop())
            if book is not None and any(book.free(part) < 0 for part in book.layout.capacity):
                idle = (self.vms[vm] for vm in book.residents if vm not in self._claims)
                for record in reassign_guessed([record for record in idle if record.guessed], book):
                    if record != self.vms[record.vm.id]:
                        self.put(record, allocate=False)

    def load(self, records: Iterable[VMRecord]) -> list[VMRecord]:
        """Load the stored VMs that need no indexes or timers, without `put`. Returns the others.

        Call it before any VM is put.
        """
        rest, vms, hosts, plain = [], self.vms, self.hosts, self.rules().plain
        for record in records:
            vm, host = record.vm, record.host
            eventful = record.breach or record.timers()
            indexed = (
                declares_terms(vm) or vm.application or vm.id in self.strays or vm.id in self.astray
            )
            if record.state not in _LOADED_IN_BULK or host is None or eventful or indexed:
                rest.append(record)
                continue
            vms[vm.id] = record
            _hide_from_collector(record)
            self.placed.add(record, plain=plain(record))
            if record.parts:
                self.allocated_needs[record.need] += 1
            if record.state is RUNNING:
                book = hosts[host]
                book.residents[vm.id] = None
                book.vms += 1
                if vm.image is not None:
                    book.images_in_use[vm.image] += 1
                allocated = book.allocated
                for name, units in record.shape + record.parts:
                    allocated[name] = allocated.get(name, 0) + units
        self.counts.update(record.state for record in vms.values())
        self._last_order = max((record.order for record in vms.values()), default=0)
        return rest

    def enter(
        self,
        vm: VM,
        state: VMState,
        host: str | None,
        now: float,
        reason: str,
        *,
        facts: Facts | None = None,
        facts_at: float = 0,
        seen_at: float = 0,
        why_paused: str = "",
    ) -> None:
        size, order = booked_size(vm, facts), self._last_order + 1
        record = VMRecord(
            vm, size, state, host, now, order,
            seen_at=seen_at, facts=facts, facts_at=facts_at, changed_at=now, reason=reason,
            why_paused=why_paused,
        )  # fmt: skip
        if host is None:
            self.put(record)
        else:
            known = self.vms.get(vm.id)
            started_at = now if known is None or known.started_at is None else known.started_at
            self.put_observed(record._replace(started_at=started_at))

    def put_observed(self, record: VMRecord) -> None:
        """Store a change that no action made, and wake whatever it may affect."""
        self.put(record)
        if record.host is not None and self._has_layout(record.host):
            self._to_settle.add(record.host)
        self.recheck(record.vm.id)
        self.wakeups.wake(Wake.PROGRESS)

    def put(self, record: VMRecord, *, allocate: bool = True) -> None:
        """Store a VM's new record. A VM that is GONE, or released with no host, is forgotten.

        With `allocate`, its parts are made to suit its size, its facts and its host.
        """
        if record.released and record.state in HOSTLESS:
            record = record.after(VMEvent.FORGOTTEN, record.changed_at, record.release_reason)
        vm_id, state = record.vm.id, record.state
        old = self.vms.get(vm_id)
        if record.reserved_until and state is not VMState.WAITING:
            record = record.with_reservation()
        if record.missing_at is not None and state is not VMState.PARKED:
            record = record._replace(missing_at=None)
        if record.twin or record.copies or vm_id in self.strays or vm_id in self.astray:
            record = self._with_strays(record)
        if allocate and (record.parts or record.facts or self._has_layout(record.host)):
            record = with_fitting_parts(old, record, self.hosts)
        self.changed_vms.add(vm_id)
        self._last_order = max(self._last_order, record.order)
        if state is VMState.WAITING:
            self.waiting[vm_id] = record
            # A reservation that a cycle has just made must not undo that cycle's `Blocked` note.
            if old is None or record.reserved in (None, old.reserved):
                self.backlog.activate(vm_id)
            else:
                self.backlog.single_out(vm_id)
        elif self.waiting.pop(vm_id, None):
            self.backlog.remove(vm_id)
            self.unseen.discard(vm_id)
        self._index(old, None if state is VMState.GONE else record)
        moved = old is None or old.state is not state or old.host != record.host
        if moved or (old and old.shape != record.shape):
            self.journal.append(record)
        if vm_id in self.affinity.terms and record.host and not (old and old.host):
            for follower in self.waiting_followers(vm_id):
                self.backlog.activate(follower)
        if vm_id in self.strays and (home := record.home) in self.strays[vm_id]:
            # The stray is this VM, which is now recorded on that host. It must not count twice.
            strays = self.hosts[home].status.strays
            self.set_status(home, strays=tuple(stray for stray in strays if stray.vm != vm_id))

    def forget(self, vm_id: str) -> None:
        """Drop a VM in any state from a follower's copy, since the owner no longer has it."""
        record = self.vms[vm_id]
        if record.state is VMState.STARTING:
            record = record.after(VMEvent.UNPLACED, record.since, "lost", host=None)
        self.put(record.after(VMEvent.FORGOTTEN, record.since), allocate=False)

    def waiting_followers(self, leader: str) -> list[str]:
        return [vm for vm in self.affinity.members((BESIDE[True], leader)) if vm in self.waiting]

    def recheck(self, vm_id: str, *, with_tied: bool = True) -> None:
        """Have the next cycle check a VM's rules; by default also those of VMs tied to it."""
        record = self.vms[vm_id]
        if self.rules().may_breach(record):
            self.to_recheck.add(vm_id)
            if with_tied:
                self.to_recheck.update(bound_to(record.vm, self.affinity))

    def _release_holds(self, host: str) -> None:
        for vm in list(self.hosts[host].reservations):
            self.put(self.vms[vm].with_reservation())
        if self.watcher is not None:
            self.watcher.host_changed(host, unschedulable=True)

    def _strays_changed(self, vm: str) -> None:
        record = self.vms.get(vm)
        if record is not None and record != self._with_strays(record):
            self.put(record)
            self.wakeups.wake(Wake.PROGRESS)

    def _with_strays(self, record: VMRecord) -> VMRecord:
        vm, strays = record.vm.id, self.strays.get(record.vm.id, {})
        stopped = sorted(host for host, s in strays.items() if s.listed == "off" and s.alerts)
        twin = self.twin_of(vm, placed=bool(record.home))
        return record._replace(twin=twin, copies=tuple(stopped))

    def _has_layout(self, host: str | None) -> bool:
        return host is not None and self.hosts[host].layout is not NO_LAYOUT

    def _host_redescribed(self, book: HostBook) -> None:
        self.refit(book)
        for vm in book.residents:
            self.recheck(vm)
        if self.watcher is not None:
            self.watcher.host_changed(book.host.id, unschedulable=False)

    def _index(self, old: VMRecord | None, new: VMRecord | None) -> None:
        """Update every index and account from one record of a VM to the next."""
        record = new or old
        assert record is not None
        vm = record.vm
        self.vms_cache.touch(vm.id)
        described = old is None or new is None or old.vm is not new.vm
        resized = old is not None and new is not None and old.footprint != new.footprint
        old_home, new_home = old and old.home, new and new.home
        rehoused = described or resized or old_home != new_home
        old_timers, new_timers = old.timers() if old else {}, new.timers() if new else {}
        if old_timers != new_timers:
            self.wakeups.change_timers(vm.id, old_timers, new_timers)
        if old is not None:
            self.counts[old.state] -= 1
            if rehoused and (old_home or described):
                self._left(vm.id, old_home or None)
            if described:
                if vm.id in self.affinity.terms:
                    self.to_recheck.update(bound_to(old.vm, self.affinity))
                self.matcher.leave(old.vm)
        if new is None:
            del self.vms[vm.id]
            self.to_recheck.discard(vm.id)
        else:
            self.vms[vm.id] = new
            self.counts[new.state] += 1
            _hide_from_collector(new)
            if described:
                self.matcher.enter(vm)
        if old is None or new is None:
            if vm.data is not None or record.facts is not None:
                self.changed_data.add(vm.id)
        elif old.vm.data is not vm.data or old.facts is not new.facts:
            self.changed_data.add(vm.id)
        if rehoused:
            self._allocate(old, -1)
            self._allocate(new, +1)
            self._reroute(vm.id)
        if new is not None and new.parts:
            self.allocated_needs[new.need] += 1
        if old is not None and old.parts:
            tally(self.allocated_needs, old.need, -1)
        if old is not None and old.host is not None:
            self.placed.remove(old)
        if new is not None and new.host is not None:
            self.placed.add(new, plain=self.rules().plain(new))
        if (old and old.reserved_until) or (new and new.reserved_until):
            self._reserve(old, new)
        if (old and old.breach) or (new and new.breach):
            mark(self.in_breach, vm.id, bool(new and new.breach))
        if vm.application is not None and self.watcher is not None:
            self.watcher.vm_changed(old, new)

    def _reserve(self, old: VMRecord | None, new: VMRecord | None) -> None:
        if record := new or old:
            mark(self.reserving, record.vm.id, new is not None and new.reserves)
        if (old and old.reserved) == (new and new.reserved):
            return
        if old is not None and old.reserved is not None:
            del self.hosts[old.reserved].reservations[old.vm.id]
            self._host_changed(old.reserved, "unreserved", vm=old.vm.id)
        if new is not None and new.reserved is not None:
            self.hosts[new.reserved].reservations[new.vm.id] = None
            self._host_changed(new.reserved, "reserved", vm=new.vm.id)

    def _known(self, vm: VM, kept: Container[str]) -> VMRecord | None:
        known = self.vms.get(vm.id)
        if known is not None and known.released and vm.id not in kept:
            raise Conflict(f"VM {vm.id} is being released; wait until it is gone")
        if known is not None and known.vm != vm:
            raise Conflict(f"VM {vm.id} is known already, {_contradiction(known.vm, vm)}")
        return known


def _contradiction(known: VM, given: VM) -> str:
    """How a known VM differs from another description of it, and what can change that."""
    if known.application is None and given.application is not None:
        return (
            "without an application, and cannot join one; "
            "a VM gets its application when it is first requested or adopted"
        )
    if (known.application, known.task_group) != (given.application, given.task_group):
        group = f" and task group {known.task_group}" if known.task_group else ""
        return f"in application {known.application}{group}, which cannot change"
    other = "with other data for its driver" if repr(known) == repr(given) else f"as {known}"
    return f"{other}; `vmplan set`, `vmplan resize` and `Controller.update` change a known VM"


def _hide_from_collector(record: VMRecord) -> None:
    vm = untrack(untrack(record).vm)
    untrack(vm.resources)  # From Python 3.14 on, even a dictionary of numbers is tracked.
    if vm.groups or vm.requires or vm.data or record.facts:
        untrack_all(vm.groups, vm.requires, vm.data, record.facts)
