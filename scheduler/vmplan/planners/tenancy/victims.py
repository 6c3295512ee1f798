"""Which VMs a request may preempt, and in which order.

Guarantees hold for each resource by itself. A request may take back a resource that it lacks, if
its queues are short of their guarantee of it and the victim's keep theirs, whatever either uses of
other resources. A request whose queues are short of every guarantee may also take any other room,
from queues that keep all theirs. A VM that was itself preempted takes no queue below any guarantee,
so evictions cannot go round in a circle. On both sides, VMs that are leaving count as gone.

A gang is one victim: any of its VMs stands for them all.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Floats
from vmplan.cluster.parts import resource_of
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.terms import BESIDE
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.queues import ROOT, ancestry
from vmplan.tenants.snapshot import TenantSnapshot

ORDINARY, LEADER, GANG, NOT_PREEMPTIBLE = TIERS = range(4)
"""A victim is taken only if those of the lower tiers do not free enough.

A VM that has been preempted before counts as a leader, so that others have their turn first.
"""


class Resource(NamedTuple):
    """One resource of a host or of a queue."""

    name: str
    host: str | None = None
    queue: str | None = None


class RoomNeed(NamedTuple):
    """What a preemptor needs. That is the waiting VM for which others are to be evicted."""

    record: VMRecord
    path: tuple[str, ...]
    """Its queue and that queue's ancestors, leaf first."""
    full: tuple[str, ...]
    """The queues of `path` whose maximum the VM would exceed."""
    names: tuple[str, ...]
    """The resources that it asks for, with their parts of the hosts' cells and devices."""


class _Owed(NamedTuple):
    """What a preemptor's queues are short of, below the queue that they share with a victim."""

    resources: frozenset[str]
    of_all: bool
    """Whether that is every guarantee that they have in a resource which the preemptor needs."""


class VictimPool:
    """The VMs that a preemptor may evict, best first, and what they would free on each host."""

    def __init__(
        self, hosts: Columns, tiered: list[tuple[int, VMRecord]], names: Iterable[str]
    ) -> None:
        self.ordered = [record for _, record in tiered]
        self.by_host: dict[int, list[VMRecord]] = {}
        self.first = np.full(len(hosts.ids), len(tiered))
        """The position in `ordered` of each host's first victim."""
        rows = np.array([hosts.rows[record.host or ""] for record in self.ordered], dtype=np.int64)
        for row, record in zip(rows.tolist(), self.ordered, strict=True):
            self.by_host.setdefault(row, []).append(record)
        np.minimum.at(self.first, rows, np.arange(len(rows)))
        tiers = np.array([tier for tier, _ in tiered])
        self.frees: list[dict[str, Floats]] = [{} for _ in TIERS]
        """For each tier, what the victims up to that tier would free."""
        self.largest: dict[str, Floats] = {}
        """The size of each host's largest victim."""
        footprints = [dict(record.footprint) for record in self.ordered]
        for name in names:
            sizes = np.array([footprint.get(name, 0.0) for footprint in footprints])
            self.largest[name] = np.ones(len(hosts.ids))
            np.maximum.at(self.largest[name], rows, sizes)
            for tier in TIERS:
                sums = np.bincount(rows, sizes * (tiers <= tier), len(hosts.ids))
                self.frees[tier][name] = sums.astype(np.float64)


class VictimSelector:
    def __init__(self, snapshot: Snapshot, tenants: TenantSnapshot, now: float) -> None:
        self._tenants = tenants
        self._snapshot = snapshot
        self._now = now
        self._guarantees = tenants.tree.guarantees
        self._leaders: set[str] = set()
        self._gangs: dict[str | None, list[VMRecord]] = {}
        self._owed: dict[str, _Owed] = {}
        """By the victims' leaf, for the preemptor that `candidates` was last asked about."""
        self._frees: dict[str, Counter[Resource]] = {}
        self._cache: dict[object, VictimPool] = {}
        self._expected: Counter[Resource] = Counter()

    def expect(self, need: RoomNeed) -> None:
        """Charge a VM that awaits room to its queues. Other preemptors cannot take that usage."""
        for queue in need.path:
            for name, amount in need.record.shape:
                self._tenants.queue_account(queue).leaving[name] -= amount
                self._expected[Resource(name, queue=queue)] += amount

    def below_guarantee(self, queues: Iterable[str], shape: Shape) -> bool:
        """Whether any of some queues is short of its guarantee, in a resource that a VM needs."""
        return any(self._surplus(queue, name) < 0 for queue in queues for name, _ in shape)

    def has_victim_queues(self, need: RoomNeed) -> bool:
        """Whether `candidates` would return a pool. This stops at the first queue that has any."""
        return any(self._victim_queues(need))

    def candidates(self, need: RoomNeed) -> VictimPool | None:
        """The possible victims. None if no queue may be preempted, which is cheap to find out."""
        if not (shared := dict(self._victim_queues(need))):
            return None
        vm, names = need.record.vm, need.names
        claims = tuple((leaf, self._owed[leaf]) for leaf in shared)
        key = need.path, claims, vm.priority, names, need.record.hard_pin, need.record.was_preempted
        if key not in self._cache:
            tiered = [(self.tier(victim), victim) for victim in self._eligible(need, shared)]
            self._cache[key] = VictimPool(self._snapshot.hosts, tiered, names)
        return self._cache[key]

    def choose(
        self, need: RoomNeed, lack: Mapping[Resource, float], *offers: Iterable[VMRecord]
    ) -> list[VMRecord] | None:
        """The first victims on offer that make up for `lack`, less any that prove needless.

        The last offer must cover all that is still lacking. An earlier offer has to cover only what
        the host lacks. Returns None if the offers do not suffice.
        """
        chosen: dict[str, VMRecord] = {}
        freed: Counter[Resource] = Counter()
        lacking = {resource_of(key.name) for key, units in lack.items() if units > 0}
        on_host = [key for key in lack if key.host is not None]
        for offer in offers:
            wanted = list(lack) if offer is offers[-1] else on_host
            for victim in offer:
                if not (wanted := [key for key in wanted if freed[key] < lack[key]]):
                    break
                if (name := self.unit(victim)[0].vm.id) in chosen or self._is_busy(victim):
                    continue
                frees = self.frees(victim)
                helps = {resource_of(key.name) for key in wanted if key in frees}
                if helps and self._may_take(need, victim, helps, lacking, freed):
                    chosen[name] = victim
                    freed.update(frees)
            if any(freed[key] < lack[key] for key in wanted):
                return None
        for name, victim in reversed(list(chosen.items())):
            frees = self.frees(victim)
            if all(freed[key] - frees.get(key, 0) >= lack[key] for key in lack):
                del chosen[name]
                freed.subtract(frees)
        return list(chosen.values())

    def unit(self, victim: VMRecord) -> list[VMRecord]:
        """The VMs that are stopped if this one is."""
        return self._gangs.get(victim.vm.application) or [victim]

    def frees(self, victim: VMRecord) -> Mapping[Resource, int]:
        """What stopping a VM, or its gang, frees."""
        unit = self.unit(victim)
        if (frees := self._frees.get(unit[0].vm.id)) is None:
            frees = self._frees[unit[0].vm.id] = Counter()
            for record in unit:
                frees.update({Resource(name, host=record.host): n for name, n in record.footprint})
            size = total(record.shape for record in unit)
            for queue in ancestry(self._tenants.queue_of(victim)):
                frees.update({Resource(name, queue=queue): n for name, n in size})
        return frees

    def tier(self, victim: VMRecord) -> int:
        if not all(record.vm.preemptible for record in self.unit(victim)):
            return NOT_PREEMPTIBLE
        if victim.vm.application in self._gangs:
            return GANG
        return LEADER if victim.was_preempted or victim.vm.id in self._leaders else ORDINARY

    def _is_busy(self, victim: VMRecord) -> bool:
        """Whether a victim has an action. A gang also has if this cycle has started a member."""
        records = *self.unit(victim), *self._waiting_members.get(victim.vm.application, ())
        return any(record.vm.id in self._snapshot.busy for record in records)

    @functools.cached_property
    def _waiting_members(self) -> dict[str | None, list[VMRecord]]:
        found: dict[str | None, list[VMRecord]] = {}
        for record in self._snapshot.work.waiting:
            if (app := self._tenants.of(record)) and app.application.gang:
                found.setdefault(record.vm.application, []).append(record)
        return found

    @functools.cached_property
    def _leaves(self) -> list[str]:
        """The leaf queues that use resources and may be preempted."""
        tree = self._tenants.tree
        return [
            leaf
            for leaf, below in tree.children.items()
            if not below and self._tenants.had_usage(leaf)
            if (setting := tree.preemption(leaf)) is None or setting.preempt
        ]

    def _victim_queues(self, need: RoomNeed) -> Iterator[tuple[str, str]]:
        """The leaves that may be preempted, each with the lowest ancestor shared with our queue."""
        queues, names = self._tenants.tree.queues, [name for name, _ in need.record.shape]
        fence = next((q for q in need.path if q in need.full or queues[q].preemption_fence), ROOT)
        claims = [self._owed_to(need.path[:depth], names) for depth in range(len(need.path))]
        for leaf in self._leaves:
            if leaf == need.path[0] or fence not in (theirs := ancestry(leaf)):
                continue
            depth = sum(queue not in theirs for queue in need.path)
            claim = self._owed[leaf] = claims[depth]
            wanted = names if claim.of_all else claim.resources
            least = {Resource(name, queue=queue): 1 for queue in theirs for name in wanted}
            if need.record.hard_pin or set(wanted) - self._broken(need, least, {}):
                yield leaf, need.path[depth]

    def _owed_to(self, queues: tuple[str, ...], names: list[str]) -> _Owed:
        """A resource counts only if each of the queues that guarantees it is short of it."""
        levels = {name: [q for q in queues if name in self._guarantees[q]] for name in names}
        guaranteed = {name for name in names if levels[name]}
        short = {r for r in guaranteed if all(self._surplus(q, r) < 0 for q in levels[r])}
        return _Owed(frozenset(short), bool(short) and short == guaranteed)

    def _eligible(self, need: RoomNeed, shared: Mapping[str, str]) -> Iterator[VMRecord]:
        tree, asked, pin = self._tenants.tree, dict(need.record.shape), need.record.hard_pin
        verdicts: dict[object, bool] = {}
        for victim in self._residents:
            leaf, unit = self._tenants.queue_of(victim), self.unit(victim)
            elsewhere = pin is not None and victim.host != pin
            if leaf not in shared or elsewhere or victim.vm.id in self._snapshot.busy:
                continue
            kind = leaf, victim.vm.priority, victim.shape, len(unit) > 1 and victim.vm.application
            if kind not in verdicts:
                ours = tree.priority(need.path[0], need.record.vm.priority, shared[leaf])
                theirs = tree.priority(leaf, max(r.vm.priority for r in unit), shared[leaf])
                used = {name for name, _ in victim.shape if name in asked}
                verdicts[kind] = (
                    theirs <= ours and bool(used) and self._may_take(need, victim, used, set(), {})
                )
            if verdicts[kind]:
                yield victim

    def _may_take(
        self,
        need: RoomNeed,
        victim: VMRecord,
        helps: Set[str],
        lacking: Set[str],
        freed: Mapping[Resource, int],
    ) -> bool:
        """Whether the guarantees let a victim go for the resources that it `helps` with."""
        if need.record.hard_pin is not None:
            return True
        claim = self._owed[self._tenants.queue_of(victim)]
        if not (broken := self._broken(need, self.frees(victim), freed)) and claim.of_all:
            return True
        # A queue's guaranteed room is never taken for another to borrow: it would take that back.
        borrows = lacking - claim.resources
        if (broken & borrows) or (broken and need.record.was_preempted):
            return False
        if borrows and victim.was_preempted:
            return False
        return bool((claim.resources & helps) - broken)

    def _broken(
        self, need: RoomNeed, frees: Mapping[Resource, int], freed: Mapping[Resource, int]
    ) -> set[str]:
        """The guarantees that a victim's queues fall below if it `frees` this on top of `freed`."""
        return {
            key.name
            for key, amount in frees.items()
            if key.queue is not None and key.queue not in need.path
            if freed.get(key, 0) + amount + self._expected[key] > self._surplus(key.queue, key.name)
        }

    def _surplus(self, queue: str, resource: str) -> float:
        """How far a queue is above its guarantee. Infinite if it has none for the resource."""
        if (guarantee := self._guarantees[queue].get(resource)) is None:
            return math.inf
        account = self._tenants.queue_account(queue)
        return account.assumed[resource] - account.leaving[resource] - guarantee

    @functools.cached_property
    def _residents(self) -> list[VMRecord]:
        """The evictable VMs by tier, then newest first. An application's leader is its oldest."""
        owned = [record for record in self._snapshot.placed() if record.vm.application]
        owned.sort(key=lambda record: -record.order)
        self._leaders = set({record.vm.application: record.vm.id for record in owned}.values())
        for record in owned:
            app = self._tenants.known[record.vm.application or ""]
            if app.application.gang is not None and not record.released:
                self._gangs.setdefault(record.vm.application, []).append(record)
        spared = {name for name, vms in self._gangs.items() if not all(map(self._evictable, vms))}
        tiers = {name: self.tier(vms[0]) for name, vms in self._gangs.items()}
        found = (r for r in owned if r.vm.application not in spared and self._evictable(r))
        return sorted(found, key=lambda r: tiers.get(r.vm.application) or self.tier(r))

    def _evictable(self, record: VMRecord) -> bool:
        """False if a VM is pinned, leaving, in backoff or unreachable, or others are beside it."""
        snapshot, application = self._snapshot, record.vm.application
        followers = snapshot.affinity.members((BESIDE[True], record.vm.id))
        goes_along = application in self._gangs and all(
            snapshot.vms[vm].vm.application == application for vm in followers
        )
        return record.home is not None and not (
            record.hard_pin
            or record.released
            or record.evicting
            or record.retry_at > self._now
            or snapshot.hosts.statuses[snapshot.hosts.rows[record.home]].lost
            or (followers and not goes_along)
        )
