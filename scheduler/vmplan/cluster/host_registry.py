"""The known hosts: their descriptions, their status, and their columns.

Every change of a host goes through here, so that it is journaled as an event, wakes the scheduler
and reaches the columns.
"""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from vmplan.cluster.columns import Columns
from vmplan.cluster.host import Host, HostBook
from vmplan.cluster.host_status import Hold, HostChange, HostState, HostStatus, Stray
from vmplan.cluster.wakeups import Wake, Wakeups
from vmplan.errors import InputError, NotFound
from vmplan.values import distinct, some

MAX_RESOURCE_NAMES = 256
"""Each resource name takes a column over all hosts."""
MAX_RETIRED = 10_000
"""How many decommissioned hosts are remembered."""

_CHANGE_NAMES = {"max_images": "images"} | dict.fromkeys(
    ["resources", "overcommit", "cells", "devices"], "capacity"
)
"""What events call a change of these fields of `Host`. Any other goes by the field's name."""
_ROOM_ONLY = frozenset({"occupied", "images", "unreserved"})
"""The changes that no rule reads."""


class HostRegistry(abc.ABC):
    def __init__(self, wakeups: Wakeups) -> None:
        self.wakeups = wakeups
        self.hosts: dict[str, HostBook] = {}
        self.draining: set[str] = set()
        """The hosts whose VMs are to move away."""
        self.fenced: set[str] = set()
        self.failing: set[str] = set()
        """The hosts to which the last deploy or migration failed."""
        self.with_strays: set[str] = set()
        self.strays: dict[str, dict[str, Stray]] = {}
        """The strays of all hosts, by VM ID and then by host."""
        self.astray: Mapping[str, str] = {}
        """The VMs that the last inventory showed running on an unknown host, with that host."""
        self.decommissioned = 0
        self.retired: dict[str, float] = {}
        """When each recently decommissioned host was removed, oldest first."""
        self.changed_retired: set[str] = set()
        self.host_journal: list[HostChange] = []
        self.changed_hosts: set[str] = set()
        self._resources: set[str] = set()
        self._columns: Columns | None = None
        self._outdated: set[str] = set()

    def book(self, host: str) -> HostBook:
        if host not in self.hosts:
            raise NotFound(f"unknown host {host!r}")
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

    def cluster_count(self) -> int:
        """How many clusters the hosts are in. Unlike `columns`, it refreshes nothing."""
        return len((self._columns or self.columns()).clusters()[0])

    def add_hosts(self, hosts: Iterable[Host], as_of: float = math.inf) -> None:
        """Add hosts, or update the descriptions of known ones. Their VMs, claims and status stay.

        The amounts that `occupy` set stay too, unless a description from after that call has its
        own. So do the images, if the description is from before the host's last download.
        """
        hosts = distinct(hosts, "host")
        names = self._resources.union(*(host.resources for host in hosts))
        if len(names) > MAX_RESOURCE_NAMES:
            raise InputError(
                f"the hosts would have {len(names):,} different resources; "
                f"the limit is {MAX_RESOURCE_NAMES}"
            )
        self._resources = names
        for host in hosts:
            if (book := self.hosts.get(host.id)) is None:
                self.hosts[host.id] = HostBook(host)
                self._columns = None
                self._host_changed(host.id, "added")
                if (retired_at := self.retired.pop(host.id, None)) is not None:
                    self.changed_retired.add(host.id)
                    self.set_status(host.id, fenced_at=retired_at)
            elif book.host != host:
                if book.status.fetched_at is not None and as_of < book.status.fetched_at:
                    host = attrs.evolve(host, images=book.host.images)
                self._describe(book, self._keep_occupied(book, host, as_of))

    def assign_occupied_devices(self) -> None:
        """After loading the VMs, assign `occupied` load to the devices that they leave free."""
        for host, book in self.hosts.items():
            if book.occupied and book.layout.devices:
                book.describe(book.host)
                self._outdated.add(host)

    def readmit(self, host: str) -> None:
        """Let inventories add a decommissioned host again."""
        del self.retired[host]
        self.changed_retired.add(host)

    def occupy(self, host: str, resources: Mapping[str, float], now: float) -> None:
        book = self.book(host)
        self._describe(book, attrs.evolve(book.host, occupied=resources))
        self.set_status(host, occupied_at=now)

    def twin_of(self, vm: str, *, placed: bool) -> str:
        """Say where another VM with this ID may be running. Empty if nowhere.

        A stray that raises no alert, such as one that a migration has just left behind, counts only
        while the VM is not `placed`.
        """
        for host, stray in sorted(self.strays.get(vm, {}).items()):
            # An operator who fences a host overrules what an inventory has seen on it.
            if host in self.fenced or stray.listed == "off":
                continue
            if stray.alerts or stray.listed == "unmanaged" or not placed:
                return f"a VM of that name is on {host} ({stray.reason})"
        if vm in self.astray:
            return f"a VM of that name runs on {self.astray[vm]}, which is not a known host"
        return ""

    def set_astray(self, hosts: Mapping[str, str]) -> None:
        before, self.astray = self.astray, hosts
        for vm in {**before, **hosts}:
            self._strays_changed(vm)

    def unknown_vm(self, vm: str) -> str:
        """The error message for an ID that names no VM, or only a stray."""
        if vm in self.strays:
            host, stray = min(self.strays[vm].items())
            return f"VM {vm!r} is on {host}, but is not managed: {stray.reason}"
        return f"unknown VM {vm!r}"

    def set_status(self, host: str, **changes: Any) -> None:
        book = self.hosts[host]
        old, new = book.status, book.status._replace(**changes)
        if new == old:
            return
        book.status = new
        mark(self.draining, host, new.hold == Hold.DRAINED)
        mark(self.fenced, host, new.hold == Hold.FENCED)
        mark(self.failing, host, new.failures > 0)
        self.changed_hosts.add(host)
        self._outdated.add(host)
        if old.strays or new.strays:
            self._index_strays(host, old, new)
        if new.strays != old.strays:
            mark(self.with_strays, host, bool(new.strays))
            book.describe(book.host)
            self._host_changed(host, "occupied", some(stray.vm for stray in new.strays))
        if new.unschedulable != old.unschedulable:
            self._host_changed(
                host, "schedulability", new.unschedulable, reason=new.reason_since(old)
            )
        if new.unschedulable:
            self._release_holds(host)

    def remove_host(self, host: str, now: float) -> None:
        """Forget a host that holds nothing."""
        self._release_holds(host)
        self._index_strays(host, self.hosts[host].status, HostStatus())
        for members in self.draining, self.fenced, self.failing, self.with_strays, self._outdated:
            members.discard(host)
        del self.hosts[host]
        self._columns = None
        self.decommissioned += 1
        self.retired[host] = now
        self.changed_retired.add(host)
        if len(self.retired) > MAX_RETIRED:
            del self.retired[oldest := next(iter(self.retired))]
            self.changed_retired.add(oldest)
        self.changed_hosts.add(host)
        self.host_journal.append(
            HostChange(host, HostState.DECOMMISSIONED, "removed", "decommission")
        )
        self.wakeups.wake(Wake.HOSTS_OR_QUEUES)

    @abc.abstractmethod
    def _release_holds(self, host: str) -> None:
        """End the reservations and placeholders on a host that takes no more VMs."""

    @abc.abstractmethod
    def _host_redescribed(self, book: HostBook) -> None:
        """Called when a host's description has changed, so that its VMs may break a rule."""

    @abc.abstractmethod
    def _strays_changed(self, vm: str) -> None:
        """Called when the strays with a VM's ID have changed."""

    def _index_strays(self, host: str, old: HostStatus, new: HostStatus) -> None:
        if old.strays is new.strays and old.hold == new.hold:
            return
        for stray in old.strays:
            del self.strays[stray.vm][host]
            if not self.strays[stray.vm]:
                del self.strays[stray.vm]
        for stray in new.strays:
            self.strays.setdefault(stray.vm, {})[host] = stray
        for vm in dict.fromkeys(stray.vm for stray in (*old.strays, *new.strays)):
            self._strays_changed(vm)

    def _keep_occupied(self, book: HostBook, host: Host, as_of: float) -> Host:
        if (occupied_at := book.status.occupied_at) is None:
            return host
        if host.occupied and as_of > occupied_at:
            self.set_status(host.id, occupied_at=None)
            return host
        kept = {name: n for name, n in book.host.occupied.items() if name in host.resources}
        return attrs.evolve(host, occupied=kept)

    def _describe(self, book: HostBook, host: Host) -> None:
        changed = (n for n in attrs.fields_dict(Host) if getattr(book.host, n) != getattr(host, n))
        changes = dict.fromkeys(_CHANGE_NAMES.get(name, name) for name in changed)
        if book.host.images != host.images:
            self.set_status(host.id, fetched=(), evicted=())
        book.describe(host)
        self._outdated.add(host.id)
        for change in changes:
            self._host_changed(host.id, change)
        if not _ROOM_ONLY.issuperset(changes):
            self._columns = None
            self._host_redescribed(book)

    def _host_changed(
        self, host: str, change: str, detail: str = "", vm: str | None = None, reason: str = ""
    ) -> None:
        state = self.hosts[host].status.state
        self.host_journal.append(HostChange(host, state, change, reason or change, detail, vm))
        if vm is None:
            self.changed_hosts.add(host)
        if change in _ROOM_ONLY:
            self.wakeups.wake(Wake.ROOM, host)
        elif change != "reserved":
            self.wakeups.wake(Wake.HOSTS_OR_QUEUES)


def mark(members: set[str], name: str, member: bool) -> None:
    if member:
        members.add(name)
    else:
        members.discard(name)
