"""The known hosts and VMs, and the books between them.

Every VM changes through `put`, every claim through `claim` and every host's standing through
`restand`, so the books always equal the sum of the VMs and the actions. A call that raises has
changed nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from vmplan.cluster.census import Route
from vmplan.cluster.columns import Columns
from vmplan.cluster.host import Host, HostBook
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import Shape, shape_of
from vmplan.cluster.rules import Rules
from vmplan.cluster.spare import Spare
from vmplan.cluster.standing import Hold, HostChange, HostState
from vmplan.cluster.tagging import Tagging, bound_to
from vmplan.cluster.view import View
from vmplan.cluster.vm import VM, bound_to_hosts, unruled
from vmplan.errors import InputError
from vmplan.plan.action import Action

MAX_RESOURCE_NAMES = 256
"""Each is a column over all hosts."""


class _Named(Protocol):
    @property
    def id(self) -> str: ...


T = TypeVar("T", bound=_Named)

_ASPECTS: dict[str, Callable[[Host], object]] = {
    "capacity": lambda host: (host.resources, host.overcommit),
    "labels": lambda host: host.labels,
    "cluster": lambda host: host.cluster,
    "occupied": lambda host: host.occupied,
    "images": lambda host: host.images,
}


class Watcher(Protocol):
    """What keeps books of its own on VMs: the tenants."""

    def check_vms(self, vms: Iterable[VM]) -> None: ...

    def vm_changed(self, old: VMRecord | None, new: VMRecord | None) -> None:
        """Hear of a change to a VM that has an application."""

    def host_closed(self, host: str) -> None: ...


class Inventory:
    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.hosts: dict[str, HostBook] = {}
        self.vms: dict[str, VMRecord] = {}
        self.waiting: dict[str, VMRecord] = {}
        self.unseen: set[str] = set()
        """The waiting VMs that were requested since the last cycle began."""
        self.doubted: set[str] = set()
        """The VMs that may have come to break a rule since the last cycle began."""
        self.in_breach: set[str] = set()
        self.reserving: set[str] = set()
        self.draining: set[str] = set()
        """The hosts whose VMs are to move away."""
        self.fenced: set[str] = set()
        self.failing: set[str] = set()
        """The hosts on which the last arrival failed."""
        self.counts: Counter[VMState] = Counter()
        self.decommissioned = 0
        self.openings = 0
        """Grows whenever capacity comes free, or a rule may have eased."""
        self.journal: list[VMRecord] = []
        """Every change of a VM's state or host since the last commit."""
        self.host_journal: list[HostChange] = []
        self.changed_vms: set[str] = set()
        self.changed_hosts: set[str] = set()
        self.tagging = Tagging(self.vms.keys(), self._route)
        self.census = self.tagging.census
        self._arrivals: dict[str, dict[int, tuple[str, bool]]] = {}
        """Each VM's claims by action: the host, and whether the action was sent."""
        self._spare_vms = Spare(self.vms)
        self._last_order = 0
        self._resources: set[str] = set()
        self._columns: Columns | None = None
        self._outdated: set[str] = set()

    def book(self, host: str) -> HostBook:
        if host not in self.hosts:
            raise InputError(f"unknown host {host!r}")
        return self.hosts[host]

    def columns(self) -> Columns:
        """The hosts as they are now, for reading."""
        if self._columns is None:
            self._columns = Columns(self.hosts.values())
        else:
            for host in self._outdated:
                self._columns.refresh(self.hosts[host])
        self._outdated.clear()
        return self._columns

    def rules(self) -> Rules:
        return Rules(self.columns(), self.census, self.vms)

    def view(self, kind: type[View] = View, *, recycled: bool = False) -> View:
        """A copy that a planner may use up, on any thread.

        A `recycled` one is cheap, and is good only until the next such is made.
        """
        vms = self._spare_vms.lend() if recycled else self.vms.copy()
        view = kind(self.columns().copy(), self.census.copy(recycled=recycled), vms)
        view.waiting = list(self.waiting.values())
        view.reserving = [self.vms[vm] for vm in sorted(self.reserving)]
        view.draining, view.failing = sorted(self.draining), sorted(self.failing)
        return view

    def add_hosts(self, hosts: Iterable[Host]) -> None:
        """Add hosts, or describe known ones anew. Their VMs, claims and standing stay."""
        hosts = self.check_hosts(hosts)
        self._resources.update(*(host.resources for host in hosts))
        for host in hosts:
            if (book := self.hosts.get(host.id)) is None:
                self.hosts[host.id] = HostBook(host)
                self._columns = None
                self._host_changed(host.id, "added")
            elif book.host != host:
                self._describe(book, host)

    def check_hosts(self, hosts: Iterable[Host]) -> list[Host]:
        hosts = distinct(hosts, "host")
        names = self._resources.union(*(host.resources for host in hosts))
        if len(names) > MAX_RESOURCE_NAMES:
            raise InputError(
                f"the hosts would have {len(names):,} different resources; "
                f"the limit is {MAX_RESOURCE_NAMES}"
            )
        return hosts

    def restand(self, host: str, **changes: Any) -> None:
        """Change fields of a host's standing."""
        book = self.hosts[host]
        old, new = book.standing, book.standing._replace(**changes)
        if new == old:
            return
        book.standing = new
        _mark(self.draining, host, new.hold == Hold.DRAINED)
        _mark(self.fenced, host, new.hold == Hold.FENCED)
        _mark(self.failing, host, new.failures > 0)
        self.changed_hosts.add(host)
        self._outdated.add(host)
        if new.closed != old.closed:
            self._host_changed(host, "schedulability", new.closed)
        if new.closed:
            self._close(host)

    def remove_host(self, host: str) -> None:
        """Forget a host that holds nothing."""
        self._close(host)
        for members in self.draining, self.fenced, self.failing, self._outdated:
            members.discard(host)
        del self.hosts[host]
        self._columns = None
        self.decommissioned += 1
        self.changed_hosts.add(host)
        self.host_journal.append(HostChange(host, HostState.DECOMMISSIONED, "removed"))

    def match(self, vms: Iterable[VM]) -> list[tuple[VM, VMRecord | None]]:
        """Each VM once, with its record if it is known. It is an error to contradict a record."""
        return [(vm, self._known(vm)) for vm in distinct(vms, "VM")]

    def request(self, vms: Iterable[VM], now: float) -> int:
        """Queue VMs for placement. Returns how many are new."""
        new = [vm for vm, known in self.match(vms) if known is None]
        self.check_vms(new)
        for vm in new:
            self.enter(vm, VMState.WAITING, None, now)
            self.unseen.add(vm.id)
        return len(new)

    def check_vms(self, vms: Sequence[VM]) -> None:
        """Refuse VMs that contradict the known ones, or whose application does not take them."""
        self.tagging.check(vms)
        if self.watcher is not None:
            self.watcher.check_vms(vms)

    def adopt(self, vms: Iterable[VM], host: str, now: float) -> None:
        """Record VMs, each new or without a host, that run on a known host already."""
        for vm in vms:
            self.enter(vm, VMState.RUNNING, host, now)

    def load(self, records: Iterable[VMRecord]) -> list[VMRecord]:
        """Take in at once the stored VMs that merely run, before any other. Returns the rest."""
        rest, vms, hosts = [], self.vms, self.hosts
        for record in records:
            vm, host = record.vm, record.host
            eventful = record.released or record.detail or record.breach or record.errand
            if record.state is not VMState.RUNNING or host is None or eventful or not unruled(vm):
                rest.append(record)
                continue
            vms[vm.id], book = record, hosts[host]
            book.residents[vm.id] = None
            book.vms += 1
            allocated = book.allocated
            for name, units in record.shape:
                allocated[name] = allocated.get(name, 0) + units
        self.counts[VMState.RUNNING] = len(vms)
        self._last_order = max((record.order for record in vms.values()), default=0)
        return rest

    def enter(self, vm: VM, state: VMState, host: str | None, now: float) -> None:
        self.put(VMRecord(vm, shape_of(vm.resources), state, host, now, self._last_order + 1))
        if host is not None:
            self.doubt(vm.id)

    def put(self, record: VMRecord) -> None:
        """Store a VM's new record. A VM that is GONE is forgotten."""
        vm_id, state = record.vm.id, record.state
        old = self.vms.get(vm_id)
        if record.reserved is not None and state is not VMState.WAITING:
            record = record._replace(reserved=None, reserved_until=0)
        self.changed_vms.add(vm_id)
        self._last_order = max(self._last_order, record.order)
        if state is VMState.WAITING:
            self.waiting[vm_id] = record
        else:
            self.waiting.pop(vm_id, None)
            self.unseen.discard(vm_id)
        self._file(old, None if state is VMState.GONE else record)
        if old is None or old.state is not state or old.host != record.host:
            self.journal.append(record)

    def claim(self, action: Action, sent: bool | None) -> None:
        """Book an arrival's claim as unsent or sent, or with None end it."""
        claims = self._arrivals.setdefault(action.vm, {})
        shape, book = self.vms[action.vm].shape, self.hosts[action.host]
        before = claims.get(action.id)
        if sign := (sent is not None) - (before is not None):
            self._post(book, book.claimed, shape, sign)
        if sign := bool(sent) - bool(before and before[1]):
            for name, units in shape:
                book.arriving[name] += sign * units
        if sent is not None:
            claims[action.id] = action.host, sent
        elif claims.pop(action.id, None) and not claims:
            del self._arrivals[action.vm]
        self._reroute(action.vm)

    def hold(self, host: str, shape: Shape, sign: int) -> None:
        """Claim room for something that is not a VM, or with a sign of -1 give it back."""
        for name, units in shape:
            self.hosts[host].claimed[name] += sign * units
        self._outdated.add(host)

    def doubt(self, vm_id: str, *, company: bool = True) -> None:
        """Have the next cycle look whether a VM, and those tied to it, keep their rules."""
        vm = self.vms[vm_id].vm
        if vm_id in self.census.tags or vm.cluster or bound_to_hosts(vm):
            self.doubted.add(vm_id)
            if company:
                self.doubted.update(bound_to(vm, self.census))

    def _close(self, host: str) -> None:
        for vm in list(self.hosts[host].reservations):
            self.put(self.vms[vm]._replace(reserved=None, reserved_until=0))
        if self.watcher is not None:
            self.watcher.host_closed(host)

    def _describe(self, book: HostBook, host: Host) -> None:
        changes = [name for name, aspect in _ASPECTS.items() if aspect(book.host) != aspect(host)]
        book.describe(host)
        self._outdated.add(host.id)
        for change in changes:
            self._host_changed(host.id, change)
        if "images" in changes:
            self.restand(host.id, fetched=())
        if {"capacity", "labels", "cluster"}.intersection(changes):
            self._columns = None
            for vm in book.residents:
                self.doubt(vm, company=False)

    def _host_changed(
        self, host: str, change: str, detail: str = "", vm: str | None = None
    ) -> None:
        state = self.hosts[host].standing.state
        self.host_journal.append(HostChange(host, state, change, detail, vm))
        if vm is None:
            self.changed_hosts.add(host)
        self.openings += change != "reserved"

    def _file(self, old: VMRecord | None, new: VMRecord | None) -> None:
        """Bring every index from one record of a VM to the next."""
        vm = (new or old).vm  # type: ignore[union-attr]
        self._spare_vms.touch(vm.id)
        described = old is None or new is None or old.vm is not new.vm
        if old is not None:
            self.counts[old.state] -= 1
            if described:
                if vm.id in self.census.tags:
                    self.doubted.update(bound_to(old.vm, self.census))
                    self.openings += 1
                self.tagging.leave(old.vm)
        if new is None:
            del self.vms[vm.id]
            self.doubted.discard(vm.id)
        else:
            self.vms[vm.id] = new
            self.counts[new.state] += 1
            if described:
                self.tagging.enter(vm)
        was, now = old and old.home, new and new.home
        if was != now or described:
            self._house(old, -1)
            self._house(new, +1)
            self.openings += was is not None
            self._reroute(vm.id)
        if (old and old.reserved) != (new and new.reserved):
            self._reserve(old, new)
        if (old and old.breach) or (new and new.breach):
            _mark(self.in_breach, vm.id, bool(new and new.breach))
        if vm.application is not None and self.watcher is not None:
            self.watcher.vm_changed(old, new)

    def _house(self, record: VMRecord | None, sign: int) -> None:
        if record is not None and (home := record.home) is not None:
            book = self.hosts[home]
            self._post(book, book.allocated, record.shape, sign)
            if sign > 0:
                book.residents[record.vm.id] = None
            else:
                del book.residents[record.vm.id]

    def _reserve(self, old: VMRecord | None, new: VMRecord | None) -> None:
        if old is not None and old.reserved is not None:
            del self.hosts[old.reserved].reservations[old.vm.id]
            self.reserving.remove(old.vm.id)
            self._host_changed(old.reserved, "unreserved", vm=old.vm.id)
        if new is not None and new.reserved is not None:
            self.hosts[new.reserved].reservations[new.vm.id] = None
            self.reserving.add(new.vm.id)
            self._host_changed(new.reserved, "reserved", vm=new.vm.id)

    def _post(self, book: HostBook, account: Counter[str], shape: Shape, sign: int) -> None:
        for name, units in shape:
            account[name] += sign * units
        book.vms += sign
        self._outdated.add(book.host.id)

    def _route(self, vm_id: str) -> Route:
        home = self.vms[vm_id].home
        claims = self._arrivals.get(vm_id, {}).values()
        stops = [(home, True), *claims] if home else claims
        planned = tuple(host for host, _ in stops)
        return Route(planned, tuple(host for host, there in stops if there), planned[-1:])

    def _reroute(self, vm_id: str) -> None:
        if vm_id in self.census.tags:
            self.census.move(vm_id, self._route(vm_id))

    def _known(self, vm: VM) -> VMRecord | None:
        known = self.vms.get(vm.id)
        if known is not None and known.released:
            raise InputError(f"VM {vm.id} is being released; wait until it is gone")
        if known is not None and known.vm != vm:
            raise InputError(f"VM {vm.id} is known already, as {known.vm}; release it first")
        return known


def _mark(members: set[str], name: str, member: bool) -> None:
    (members.add if member else members.discard)(name)


def distinct(items: Iterable[T], what: str) -> list[T]:
    seen: dict[str, T] = {}
    for item in items:
        first = seen.setdefault(item.id, item)
        if first is not item and first != item:
            raise InputError(f"{what} {item.id} is given twice, in two different ways")
    return list(seen.values())
