"""Each host's VMs, sorted into kinds by what they would need if that host were lost.

A roster depends only on the VMs' records and the hosts' descriptions. So one can be kept from
snapshot to snapshot, and then costs little more than what has changed.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from vmplan.cluster.columns import Columns, Floats, Ints, Mask
from vmplan.cluster.record import HOSTLESS, OFF, RESIDENT, VMEvent, VMRecord, VMState
from vmplan.cluster.rules import affinity, anti_affinity
from vmplan.cluster.rules.rule import EasedBy, Moment, Rule
from vmplan.cluster.rules.ruleset import RULES
from vmplan.collector import untrack
from vmplan.planners.snapshot import Snapshot

_MAX_KINDS = 100_000
_BETWEEN_VMS = frozenset({affinity.__name__, anti_affinity.__name__})


def as_bits(mask: Mask) -> int:
    """A set of hosts as an integer with a bit for each row: small, and quick to intersect."""
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def is_between_vms(rule: Rule) -> bool:
    """Whether a rule reads only the affinity index."""
    return type(rule).__module__ in _BETWEEN_VMS


@attrs.frozen(eq=False)
class Kind:
    """VMs that could take each other's hosts, apart from the rules between VMs."""

    sample: VMRecord
    size: tuple[float, ...]
    """In the order of `Columns.resources`."""
    rows: Ints
    """The hosts that its description allows, schedulable or not."""
    row_bits: int
    """The same hosts, as `as_bits` gives them."""
    plain: bool
    """Whether those are all the hosts of its cluster, and only their sums of room matter."""
    confined: bool
    """Whether it has rules about hosts, other than its cluster."""
    bound: bool
    """Whether it needs cells or devices."""
    load_dependent: bool
    """Whether it has a rule that any arrival may break, such as one on `FREE_CPU`."""


class HostedVM(NamedTuple):
    """A VM that is on a host, or has a claim on it."""

    record: VMRecord
    kind: Kind | None
    """None if the host's loss would not restart it."""


def restarts(record: VMRecord, *, resuming: bool = False) -> bool:
    """Whether the loss of its host would start a VM anew, as `Lifecycle.host_lost` decides."""
    if record.released or record.evicting or record.vm.on_lost == "forget":
        return False
    return record.state is not VMState.OFF or record.restarting or resuming


def in_transit(snapshot: Snapshot) -> list[tuple[str, str]]:
    """The VMs that a host's loss restarts although their records do not say so, each with the host.

    They are migrating to it, or are off and have an action that may start them.
    """
    vms, busy = snapshot.vms, snapshot.busy
    resuming = sorted((vm, vms[vm].host or "") for vm in busy if vms[vm].state is OFF)
    return resuming + [(vm, host) for vm, host in snapshot.inbound if vm in busy]


def as_lost(record: VMRecord, cluster: str | None) -> VMRecord:
    """A VM's record once it has lost its host. One that is growing has its greater size."""
    lost = record._replace(host=None, last_cluster=cluster, parts=())
    if lost.state not in HOSTLESS:
        event = VMEvent.HOST_LOST if lost.state in RESIDENT else VMEvent.UNPLACED
        lost = lost.after(event, lost.changed_at, "lost")
    return lost._replace(shape=record.peak, resizing=None) if record.resizing else lost


class Kinds:
    """A cache of kinds. It is valid for as long as the hosts' descriptions stay the same."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, Kind] = {}
        self._rows: dict[Hashable, tuple[Ints, int]] = {}

    def __len__(self) -> int:
        return len(self._kinds)

    def on_host(
        self, snapshot: Snapshot, record: VMRecord, row: int, *, resuming: bool = False
    ) -> Kind | None:
        """The kind of a VM if the host of `row` were lost. None if it would stay down."""
        if not restarts(record, resuming=resuming):
            return None
        return self.of(snapshot, record, snapshot.hosts.hosts[row].cluster)

    def of(self, snapshot: Snapshot, record: VMRecord, cluster: str) -> Kind:
        """The kind of a VM that has lost a host of `cluster`."""
        vm, shape = record.vm, record.peak if record.resizing else record.shape
        home, allows, load_dependent = vm.cluster or cluster, None, False
        if not snapshot.plain(record):
            allows, load_dependent = _own_rules(snapshot, record, cluster)
        listed = None if allows is None else np.packbits(allows).tobytes()
        key = shape, vm.cells, cluster, home, listed, load_dependent
        if (kind := self._kinds.get(key)) is None:
            hosts, where = snapshot.hosts, (home, listed)
            if where not in self._rows:
                mask = hosts.in_cluster(home)
                mask = mask if allows is None else mask & allows
                self._rows[where] = np.flatnonzero(mask), as_bits(mask)
            sample = as_lost(record, cluster)
            size = tuple(hosts.tabulate([dict(sample.shape)])[:, 0].tolist())
            known = all(name in hosts.capacity for name, _ in sample.shape)
            bound = hosts.binds(sample)
            plain = allows is None and home == cluster and known and not (load_dependent or bound)
            kind = self._kinds[key] = Kind(
                sample, size, *self._rows[where], plain, allows is not None, bound, load_dependent
            )
        return kind


def _own_rules(snapshot: Snapshot, record: VMRecord, cluster: str) -> tuple[Mask | None, bool]:
    """The hosts that a VM's description allows, or None for all; and `Kind.load_dependent`."""
    allows, load_dependent, lost = None, False, None
    for rule in RULES.beyond_basic:
        if not is_between_vms(rule) and rule.applies(snapshot, record):
            lost = lost or as_lost(record, cluster)
            for check in rule.checks(snapshot, lost, Moment.PLAN):
                if check.hard and check.eased_by is EasedBy.DESCRIPTION:
                    allows = check.allows if allows is None else allows & check.allows
                elif check.hard:
                    load_dependent = True
    return allows, load_dependent


class Roster:
    """The VMs of each host. Lists are indexed by row, and tables by `[resource, row]`."""

    def __init__(self) -> None:
        self._clear(Columns(()))

    def update(self, snapshot: Snapshot) -> None:
        """Catch up with a snapshot."""
        hosts, vms = snapshot.hosts, snapshot.vms
        described_anew = hosts.rows is not self._rows or hosts.resources != self._resources
        if described_anew or len(self.kinds) > _MAX_KINDS:
            self._clear(hosts)
        seen, changed = self._seen, dict[str, dict[str, HostedVM]]()

        def edited(host: str) -> dict[str, HostedVM]:
            changed[host] = guests = dict(self.guests[hosts.rows[host]])
            return guests

        fresh = {vm: record for vm, record in vms.items() if seen.get(vm) is not record}
        gone = [vm for vm in fresh if vm in seen] if seen else []
        if len(seen) + len(fresh) - len(gone) > len(vms):
            gone += seen.keys() - vms.keys()
        for vm in gone:
            if (host := seen.pop(vm).host) is not None:
                del (changed[host] if host in changed else edited(host))[vm]
        seen.update(fresh)
        for vm, record in fresh.items():
            if (host := record.host) is not None:
                guests = changed[host] if host in changed else edited(host)
                kind = self.kinds.on_host(snapshot, record, hosts.rows[host])
                guests[vm] = untrack(HostedVM(record, kind))
        for host, guests in changed.items():
            self.put(hosts.rows[host], guests)

    def copy(self, *, updatable: bool = False) -> "Roster":
        """A copy that `put` may change. To support `update` too, it must copy the VMs' records."""
        other = object.__new__(Roster)
        if updatable:
            other._rows, other._resources = self._rows, self._resources
            other._seen = self._seen.copy()
        other.kinds, other.guests = self.kinds, self.guests.copy()
        other.counts, other.largest = self.counts.copy(), self.largest.copy()
        other.plain = self.plain.copy()
        return other

    def put(self, row: int, guests: Mapping[str, HostedVM]) -> None:
        """Give a host other guests. The mapping must not be changed afterwards."""
        self.guests[row] = guests
        kinds = [guest.kind for guest in guests.values() if guest.kind is not None]
        self.counts[row] = len(kinds)
        distinct = frozenset(kinds)
        sizes = zip(*(kind.size for kind in distinct), strict=True)
        self.largest[:, row] = list(map(max, sizes)) or 0
        self.plain[row] = all(kind.plain for kind in distinct)

    def _clear(self, hosts: Columns) -> None:
        self.kinds = Kinds()
        self.guests: list[Mapping[str, HostedVM]] = [{}] * len(hosts.ids)
        self.counts: Ints = np.zeros(len(hosts.ids), dtype=np.int64)
        """How many VMs each host's loss would restart."""
        self.largest: Floats = np.zeros((len(hosts.resources), len(hosts.ids)))
        """The most that any one of them needs."""
        self.plain: Mask = ~hosts.only(())
        """Whether all their kinds are plain."""
        self._rows, self._resources = hosts.rows, hosts.resources
        self._seen: dict[str, VMRecord] = {}
