"""The laws of preemption: which VMs a request may evict, and in which order they go.

A request's queue is short of its guarantee, and no victim takes its own below one. So no two queues
can preempt each other in turn. What is leaving already counts as gone on both sides.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Floats
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.terms import BESIDE
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.accounts import Key
from vmplan.tenants.queues import ROOT, ancestry, units
from vmplan.tenants.snapshot import TenantSnapshot

ORDINARY, LEADER, UNWILLING = GRADES = range(3)
"""A victim is taken only if those of a lower grade do not suffice."""


class Place(NamedTuple):
    """One resource of a host or of a queue."""

    resource: str
    host: str | None = None
    queue: str | None = None


class Need(NamedTuple):
    record: VMRecord
    path: tuple[str, ...]
    full: tuple[str, ...]
    """The queues on its path whose maximum it would exceed."""


class Pool:
    """The VMs that a request may evict, in their order, and what they would free on each host."""

    def __init__(self, hosts: Columns, graded: list[tuple[int, VMRecord]], shape: Shape) -> None:
        self.anywhere = [record for _, record in graded]
        self.local: dict[int, list[VMRecord]] = {}
        self.first = np.full(len(hosts.ids), len(graded))
        """The place in the order of each host's first victim."""
        rows = np.array([hosts.rows[record.host or ""] for record in self.anywhere], dtype=np.int64)
        for row, record in zip(rows.tolist(), self.anywhere, strict=True):
            self.local.setdefault(row, []).append(record)
        np.minimum.at(self.first, rows, np.arange(len(rows)))
        grades = np.array([grade for grade, _ in graded])
        self.frees: list[dict[str, Floats]] = [{} for _ in GRADES]
        """With the victims up to each grade."""
        self.largest: dict[str, Floats] = {}
        for name, _ in shape:
            sizes = np.array([dict(record.shape).get(name, 0.0) for record in self.anywhere])
            self.largest[name] = np.ones(len(hosts.ids))
            np.maximum.at(self.largest[name], rows, sizes)
            for grade in GRADES:
                sums = np.bincount(rows, sizes * (grades <= grade), len(hosts.ids))
                self.frees[grade][name] = sums.astype(np.float64)


class Victims:
    def __init__(self, snapshot: Snapshot, tenants: TenantSnapshot, now: float) -> None:
        self._tenants = tenants
        self._snapshot = snapshot
        self._now = now
        tree = self._tenants.tree
        self._guarantees = {
            name: {resource: n for resource, n in units(queue.guarantee).items() if n}
            for name, queue in tree.queues.items()
        }
        self._leaves = [
            leaf
            for leaf, below in tree.children.items()
            if not below and any(self._tenants.accounts[Key("queue", leaf)].assumed.values())
            if (setting := tree.preemption(leaf)) is None or setting.preempt
        ]
        self._ordered: list[VMRecord] | None = None
        self._leaders: set[str] = set()
        self._pools: dict[object, Pool] = {}
        self._expected: Counter[Place] = Counter()

    def expect(self, need: Need) -> None:
        """Count a request that awaits room against its queues, but not as theirs to spare."""
        for queue in need.path:
            for name, amount in need.record.shape:
                self._tenants.accounts[Key("queue", queue)].leaving[name] -= amount
                self._expected[Place(name, queue=queue)] += amount

    def below_guarantee(self, queues: Iterable[str], shape: Shape) -> bool:
        """Whether any of some queues is short of its guarantee, in a resource that a VM needs."""
        return any(self._surplus(queue, name) < 0 for queue in queues for name, _ in shape)

    def pool(self, need: Need) -> Pool | None:
        """None if no queue has anything to give, which is cheap to learn."""
        if not (shared := dict(self._lawful_queues(need))):
            return None
        vm, names = need.record.vm, tuple(name for name, _ in need.record.shape)
        key = need.path, tuple(shared), vm.priority, names, need.record.hard_pin
        if key not in self._pools:
            graded = [(self.grade(victim), victim) for victim in self._candidates(need, shared)]
            self._pools[key] = Pool(self._snapshot.hosts, graded, need.record.shape)
        return self._pools[key]

    def choose(
        self, need: Need, lack: Mapping[Place, float], *offers: Iterable[VMRecord]
    ) -> list[VMRecord] | None:
        """The first of the offered that make up for a lack, less those that prove needless.

        The last offer serves the queues; one before it serves a host.
        """
        chosen: dict[str, VMRecord] = {}
        freed: Counter[Place] = Counter()
        on_host = [place for place in lack if place.host is not None]
        for offer in offers:
            wanted = list(lack) if offer is offers[-1] else on_host
            for victim in offer:
                if not (wanted := [place for place in wanted if freed[place] < lack[place]]):
                    break
                if victim.vm.id in self._snapshot.busy or victim.vm.id in chosen:
                    continue
                gives = self.gives(victim)
                if not gives.keys().isdisjoint(wanted) and self._spares(need, gives, freed):
                    chosen[victim.vm.id] = victim
                    freed.update(gives)
            if any(freed[place] < lack[place] for place in wanted):
                return None
        for victim in reversed(list(chosen.values())):
            gives = self.gives(victim)
            if all(freed[place] - gives.get(place, 0) >= lack[place] for place in lack):
                del chosen[victim.vm.id]
                freed.subtract(gives)
        return list(chosen.values())

    def gives(self, victim: VMRecord) -> dict[Place, int]:
        """What stopping a VM frees."""
        path = ancestry(self._tenants.queue_of[victim.vm.application or ""])
        gives = {Place(name, queue=queue): n for queue in path for name, n in victim.shape}
        return gives | {Place(name, host=victim.host): n for name, n in victim.shape}

    def grade(self, victim: VMRecord) -> int:
        if not victim.vm.preemptible:
            return UNWILLING
        return LEADER if victim.vm.id in self._leaders else ORDINARY

    def _lawful_queues(self, need: Need) -> Iterator[tuple[str, str]]:
        """The leaves that a request may take from, each with the lowest queue that both share."""
        queues, names = self._tenants.tree.queues, [name for name, _ in need.record.shape]
        fence = next((q for q in need.path if q in need.full or queues[q].preemption_fence), ROOT)
        for leaf in self._leaves:
            if leaf == need.path[0] or fence not in (theirs := ancestry(leaf)):
                continue
            ours = [queue for queue in need.path if queue not in theirs]
            short = [
                self._surplus(queue, name) < 0
                for queue in ours
                for name in names
                if name in self._guarantees[queue]
            ]
            least = ({Place(name, queue=queue): 1 for queue in theirs} for name in names)
            above = any(self._spares(need, gives, {}) for gives in least)
            if need.record.hard_pin or (short and all(short) and above):
                yield leaf, need.path[len(ours)]

    def _candidates(self, need: Need, shared: Mapping[str, str]) -> Iterator[VMRecord]:
        snapshot, tree, asked = self._snapshot, self._tenants.tree, dict(need.record.shape)
        pin = need.record.hard_pin
        verdicts: dict[tuple[str, int, Shape], bool] = {}
        for victim in self._residents():
            leaf = self._tenants.queue_of[victim.vm.application or ""]
            if (
                leaf not in shared
                or victim.vm.id in snapshot.busy
                or pin not in (None, victim.host)
            ):
                continue
            if (kind := (leaf, victim.vm.priority, victim.shape)) not in verdicts:
                ours = tree.priority(need.path[0], need.record.vm.priority, shared[leaf])
                verdicts[kind] = (
                    tree.priority(leaf, victim.vm.priority, shared[leaf]) <= ours
                    and any(name in asked for name, _ in victim.shape)
                    and self._spares(need, self.gives(victim), {})
                )
            if verdicts[kind]:
                yield victim

    def _spares(self, need: Need, gives: Mapping[Place, int], freed: Mapping[Place, int]) -> bool:
        """Whether a victim's queues keep their guarantees once it is gone, after some others."""
        return need.record.hard_pin is not None or all(
            freed.get(place, 0) + amount + self._expected[place]
            <= self._surplus(place.queue, place.resource)
            for place, amount in gives.items()
            if place.queue is not None and place.queue not in need.path
        )

    def _surplus(self, queue: str, resource: str) -> float:
        if (guarantee := self._guarantees[queue].get(resource)) is None:
            return math.inf
        account = self._tenants.accounts[Key("queue", queue)]
        return account.assumed[resource] - account.leaving[resource] - guarantee

    def _residents(self) -> list[VMRecord]:
        """By grade, and then newest first. An application's leader is its oldest VM."""
        if self._ordered is None:
            owned = [
                r for r in self._snapshot.vms.values() if r.vm.application and r.host is not None
            ]
            owned.sort(key=lambda record: -record.order)
            self._leaders = set({record.vm.application: record.vm.id for record in owned}.values())
            self._ordered = sorted(filter(self._evictable, owned), key=self.grade)
        return self._ordered

    def _evictable(self, record: VMRecord) -> bool:
        """Not if it is pinned, leaving, failing its actions, out of reach, or has followers."""
        snapshot = self._snapshot
        return record.home is not None and not (
            record.hard_pin
            or record.released
            or record.evicting
            or record.retry_at > self._now
            or snapshot.hosts.statuses[snapshot.hosts.rows[record.home]].lost
            or snapshot.affinity.members((BESIDE[True], record.vm.id))
        )
