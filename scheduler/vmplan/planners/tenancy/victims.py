"""Which VMs a request may preempt, and in which order.

The preemptor's queue must be short of its guarantee, and no eviction may take the victim's queue
below its own. So two queues can never preempt each other back and forth. On both sides, VMs that
are already leaving count as gone.
"""

import functools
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

ORDINARY, LEADER, NOT_PREEMPTIBLE = TIERS = range(3)
"""A victim is taken only if those of the lower tiers do not free enough."""


class Resource(NamedTuple):
    """One resource of a host or of a queue."""

    name: str
    host: str | None = None
    queue: str | None = None


class Need(NamedTuple):
    """A preemptor: the waiting VM that others are to be evicted for."""

    record: VMRecord
    path: tuple[str, ...]
    """Its queue and that queue's ancestors, leaf first."""
    full: tuple[str, ...]
    """The queues of `path` whose maximum the VM would exceed."""


class VictimPool:
    """The VMs that a preemptor may evict, best first, and what they would free on each host."""

    def __init__(self, hosts: Columns, tiered: list[tuple[int, VMRecord]], shape: Shape) -> None:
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
        for name, _ in shape:
            sizes = np.array([dict(record.shape).get(name, 0.0) for record in self.ordered])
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
        """The leaf queues that use resources and may be preempted."""
        self._leaders: set[str] = set()
        self._cache: dict[object, VictimPool] = {}
        self._expected: Counter[Resource] = Counter()

    def expect(self, need: Need) -> None:
        """Charge a VM that awaits room to its queues. Other preemptors cannot take that usage."""
        for queue in need.path:
            for name, amount in need.record.shape:
                self._tenants.accounts[Key("queue", queue)].leaving[name] -= amount
                self._expected[Resource(name, queue=queue)] += amount

    def below_guarantee(self, queues: Iterable[str], shape: Shape) -> bool:
        """Whether any of some queues is short of its guarantee, in a resource that a VM needs."""
        return any(self._surplus(queue, name) < 0 for queue in queues for name, _ in shape)

    def candidates(self, need: Need) -> VictimPool | None:
        """The possible victims. None if no queue may be preempted, which is cheap to find out."""
        if not (shared := dict(self._victim_queues(need))):
            return None
        vm, names = need.record.vm, tuple(name for name, _ in need.record.shape)
        key = need.path, tuple(shared), vm.priority, names, need.record.hard_pin
        if key not in self._cache:
            tiered = [(self.tier(victim), victim) for victim in self._eligible(need, shared)]
            self._cache[key] = VictimPool(self._snapshot.hosts, tiered, need.record.shape)
        return self._cache[key]

    def choose(
        self, need: Need, lack: Mapping[Resource, float], *offers: Iterable[VMRecord]
    ) -> list[VMRecord] | None:
        """The first victims on offer that make up for `lack`, less any that prove needless.

        The last offer must cover all that is still lacking. An earlier offer has to cover only what
        the host lacks. Returns None if the offers do not suffice.
        """
        chosen: dict[str, VMRecord] = {}
        freed: Counter[Resource] = Counter()
        on_host = [key for key in lack if key.host is not None]
        for offer in offers:
            wanted = list(lack) if offer is offers[-1] else on_host
            for victim in offer:
                if not (wanted := [key for key in wanted if freed[key] < lack[key]]):
                    break
                if victim.vm.id in self._snapshot.busy or victim.vm.id in chosen:
                    continue
                frees = self.frees(victim)
                helps = not frees.keys().isdisjoint(wanted)
                if helps and self._keeps_guarantees(need, frees, freed):
                    chosen[victim.vm.id] = victim
                    freed.update(frees)
            if any(freed[key] < lack[key] for key in wanted):
                return None
        for victim in reversed(list(chosen.values())):
            frees = self.frees(victim)
            if all(freed[key] - frees.get(key, 0) >= lack[key] for key in lack):
                del chosen[victim.vm.id]
                freed.subtract(frees)
        return list(chosen.values())

    def frees(self, victim: VMRecord) -> dict[Resource, int]:
        """What stopping a VM frees."""
        path = ancestry(self._tenants.queue_of[victim.vm.application or ""])
        frees = {Resource(name, queue=queue): n for queue in path for name, n in victim.shape}
        return frees | {Resource(name, host=victim.host): n for name, n in victim.shape}

    def tier(self, victim: VMRecord) -> int:
        if not victim.vm.preemptible:
            return NOT_PREEMPTIBLE
        return LEADER if victim.vm.id in self._leaders else ORDINARY

    def _victim_queues(self, need: Need) -> Iterator[tuple[str, str]]:
        """The leaves that may be preempted, each with the lowest ancestor shared with our queue."""
        queues, names = self._tenants.tree.queues, [name for name, _ in need.record.shape]
        fence = next((q for q in need.path if q in need.full or queues[q].preemption_fence), ROOT)
        for leaf in self._leaves:
            if leaf == need.path[0] or fence not in (theirs := ancestry(leaf)):
                continue
            ours = [queue for queue in need.path if queue not in theirs]
            # Our side must be short of every guarantee that it has, and theirs must have a surplus.
            short = [
                self._surplus(queue, name) < 0
                for queue in ours
                for name in names
                if name in self._guarantees[queue]
            ]
            least = ({Resource(name, queue=queue): 1 for queue in theirs} for name in names)
            above = any(self._keeps_guarantees(need, frees, {}) for frees in least)
            if need.record.hard_pin or (short and all(short) and above):
                yield leaf, need.path[len(ours)]

    def _eligible(self, need: Need, shared: Mapping[str, str]) -> Iterator[VMRecord]:
        snapshot, tree, asked = self._snapshot, self._tenants.tree, dict(need.record.shape)
        pin = need.record.hard_pin
        verdicts: dict[tuple[str, int, Shape], bool] = {}
        for victim in self._residents:
            leaf = self._tenants.queue_of[victim.vm.application or ""]
            elsewhere = pin is not None and victim.host != pin
            if leaf not in shared or victim.vm.id in snapshot.busy or elsewhere:
                continue
            if (kind := (leaf, victim.vm.priority, victim.shape)) not in verdicts:
                ours = tree.priority(need.path[0], need.record.vm.priority, shared[leaf])
                verdicts[kind] = (
                    tree.priority(leaf, victim.vm.priority, shared[leaf]) <= ours
                    and any(name in asked for name, _ in victim.shape)
                    and self._keeps_guarantees(need, self.frees(victim), {})
                )
            if verdicts[kind]:
                yield victim

    def _keeps_guarantees(
        self, need: Need, frees: Mapping[Resource, int], freed: Mapping[Resource, int]
    ) -> bool:
        """Whether a victim's queues keep their guarantees if it `frees` this on top of `freed`."""
        return need.record.hard_pin is not None or all(
            freed.get(key, 0) + amount + self._expected[key] <= self._surplus(key.queue, key.name)
            for key, amount in frees.items()
            if key.queue is not None and key.queue not in need.path
        )

    def _surplus(self, queue: str, resource: str) -> float:
        """How far a queue is above its guarantee. Infinite if it has none for the resource."""
        if (guarantee := self._guarantees[queue].get(resource)) is None:
            return math.inf
        account = self._tenants.accounts[Key("queue", queue)]
        return account.assumed[resource] - account.leaving[resource] - guarantee

    @functools.cached_property
    def _residents(self) -> list[VMRecord]:
        """The evictable VMs by tier, then newest first. An application's leader is its oldest."""
        owned = [r for r in self._snapshot.vms.values() if r.vm.application and r.host is not None]
        owned.sort(key=lambda record: -record.order)
        self._leaders = set({record.vm.application: record.vm.id for record in owned}.values())
        return sorted(filter(self._evictable, owned), key=self.tier)

    def _evictable(self, record: VMRecord) -> bool:
        """False if a VM is pinned, leaving, in backoff or unreachable, or others are beside it."""
        snapshot = self._snapshot
        return record.home is not None and not (
            record.hard_pin
            or record.released
            or record.evicting
            or record.retry_at > self._now
            or snapshot.hosts.statuses[snapshot.hosts.rows[record.home]].lost
            or snapshot.affinity.members((BESIDE[True], record.vm.id))
        )
