"""The known hosts and VMs, and the books between them.

Every VM changes through `put`, and every claim through `claim`, so the books always equal the sum
of the VMs and the actions. A call that raises has changed nothing.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from vmplan.cluster.columns import Columns
from vmplan.cluster.host import Host, HostBook
from vmplan.cluster.resources import Shape
from vmplan.cluster.vm import RESIDENT, VM, VMRecord, VMState
from vmplan.errors import InputError

MAX_RESOURCE_NAMES = 256
"""Each is a column over all hosts."""

T = TypeVar("T", Host, VM)


class Inventory:
    def __init__(self) -> None:
        self.hosts: dict[str, HostBook] = {}
        self.vms: dict[str, VMRecord] = {}
        self.waiting: dict[str, VMRecord] = {}
        self.unseen: set[str] = set()
        """The waiting VMs that were requested since the last cycle began."""
        self.counts: Counter[VMState] = Counter()
        self.openings = 0
        """Grows whenever capacity comes free."""
        self.journal: list[VMRecord] = []
        """Every change of a VM's state or host since the last commit."""
        self.changed_vms: set[str] = set()
        self.changed_hosts: set[str] = set()
        self._last_order = 0
        self._resources: set[str] = set()
        self._columns: Columns | None = None
        self._outdated: set[str] = set()

    def book(self, host: str) -> HostBook:
        if host not in self.hosts:
            raise InputError(f"unknown host {host!r}")
        return self.hosts[host]

    def columns(self) -> Columns:
        """The hosts as they are now. Take a copy to plan on."""
        if self._columns is None:
            self._columns = Columns(self.hosts.values())
        else:
            for host in self._outdated:
                self._columns.refresh(self.hosts[host])
        self._outdated.clear()
        return self._columns

    def add_hosts(self, hosts: Iterable[Host]) -> None:
        """Add hosts, or describe known ones anew. Their VMs and claims stay."""
        hosts = _distinct(hosts, "host")
        names = self._resources.union(*(host.resources for host in hosts))
        if len(names) > MAX_RESOURCE_NAMES:
            raise InputError(
                f"the hosts would have {len(names):,} different resources; "
                f"the limit is {MAX_RESOURCE_NAMES}"
            )
        self._resources = names
        for host in hosts:
            if host.id not in self.hosts:
                self.hosts[host.id] = HostBook(host)
            elif self.hosts[host.id].host != host:
                self.hosts[host.id].describe(host)
            else:
                continue
            self.changed_hosts.add(host.id)
            self.openings += 1
            self._columns = None

    def match(self, vms: Iterable[VM]) -> list[tuple[VM, VMRecord | None]]:
        """Each VM once, with its record if it is known. It is an error to contradict a record."""
        return [(vm, self._known(vm)) for vm in _distinct(vms, "VM")]

    def request(self, vms: Iterable[VM], now: float) -> int:
        """Queue VMs for placement. Returns how many are new."""
        new = [vm for vm, known in self.match(vms) if known is None]
        for vm in new:
            self._enter(vm, VMState.WAITING, None, now)
            self.unseen.add(vm.id)
        return len(new)

    def adopt(self, vms: Iterable[VM], host: str, now: float) -> None:
        """Record VMs, each new or waiting, that run on a known host already."""
        for vm in vms:
            self._enter(vm, VMState.RUNNING, host, now)

    def put(self, record: VMRecord) -> None:
        """Store a VM's new record. A VM that is GONE is forgotten."""
        vm_id = record.vm.id
        old = self.vms.get(vm_id)
        self.changed_vms.add(vm_id)
        self._last_order = max(self._last_order, record.order)
        if record.state is VMState.GONE:
            del self.vms[vm_id]
        else:
            self.vms[vm_id] = record
        if record.state is VMState.WAITING:
            self.waiting[vm_id] = record
        else:
            self.waiting.pop(vm_id, None)
            self.unseen.discard(vm_id)
        if old is not None and (old.state, old.host) == (record.state, record.host):
            return
        self.journal.append(record)
        self.counts[record.state] += record.state is not VMState.GONE
        was, now = _residence(old), _residence(record)
        if old is not None:
            self.counts[old.state] -= 1
        if was != now and was is not None:
            self._post(was, self.hosts[was].allocated, record.shape, -1)
            self.openings += 1
        if was != now and now is not None:
            self._post(now, self.hosts[now].allocated, record.shape, +1)

    def claim(self, host: str, shape: Shape, sign: int) -> None:
        self._post(host, self.hosts[host].claimed, shape, sign)

    def _enter(self, vm: VM, state: VMState, host: str | None, now: float) -> None:
        order = self._last_order + 1
        self.put(VMRecord(vm=vm, state=state, host=host, requested_at=now, order=order))

    def _post(self, host: str, account: Counter[str], shape: Shape, sign: int) -> None:
        for name, units in shape:
            account[name] += sign * units
        self.hosts[host].vms += sign
        self._outdated.add(host)

    def _known(self, vm: VM) -> VMRecord | None:
        known = self.vms.get(vm.id)
        if known is not None and known.released:
            raise InputError(f"VM {vm.id} is being released; wait until it is gone")
        if known is not None and known.vm != vm:
            raise InputError(f"VM {vm.id} is known already, as {known.vm}; release it first")
        return known


def _residence(record: VMRecord | None) -> str | None:
    return record.host if record is not None and record.state in RESIDENT else None


def _distinct(items: Iterable[T], what: str) -> Iterable[T]:
    seen: dict[str, T] = {}
    for item in items:
        first = seen.setdefault(item.id, item)
        if first is not item and first != item:
            raise InputError(f"{what} {item.id} is given twice, in two different ways")
    return seen.values()
