"""Tracks free disk space, and chooses the system datastore that a VM would get on each host.

A shared datastore has one amount of free space. A local datastore has a separate amount on each
host, so its rank can differ between hosts too. As in OpenNebula's rank scheduler, a disk fits only
if it is strictly smaller than the free space.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vmplan import values
from vmplan.cluster.columns import Floats, Ints, Mask
from vmplan.drivers.opennebula.model.attribute_table import AttributeTable, Ranking
from vmplan.drivers.opennebula.model.demand import AffinityGroup, OneDemand
from vmplan.drivers.opennebula.model.records import Datastore, OneHost

_NONE = -1


class DiskUse(NamedTuple):
    """Space that a VM takes in one datastore."""

    datastore: int
    host: int | None
    """The host that has the space, for a local system datastore. Otherwise None."""
    size: float


class StorageTracker:
    def __init__(self, datastores: Mapping[int, Datastore], hosts: Sequence[OneHost]) -> None:
        self._datastores, self._hosts = datastores, hosts
        self._rows = {host.id: row for row, host in enumerate(hosts)}
        self._ranking = Ranking({d.id: d.attributes for d in datastores.values() if d.runs_vms})
        self._free: dict[int, float] = {d.id: d.free for d in datastores.values()}
        self._clusters = np.array([host.cluster_id for host in hosts])
        self._reachable_from = functools.cache(self._find_reachable)
        self._local_room = functools.cache(self._new_local_room)
        self._local_table = functools.cache(self._new_local_table)
        ranked = sorted(self._ranking.rows)
        self._tie_break = {datastore: n / len(ranked) for n, datastore in enumerate(ranked)}
        self._cached_group: AffinityGroup | None = None
        """The group for which `_choices` is cached. Spending any space resets it."""
        self._choices: list[Ints] = []

    def allows(self, group: AffinityGroup) -> Mask | bool:
        if self._full_images(group):
            return False
        allowed: Mask = np.logical_and.reduce([chosen != _NONE for chosen in self._choose(group)])
        return allowed

    def shortage(self, group: AffinityGroup) -> str:
        if full := self._full_images(group):
            image, size = next(iter(full.items()))
            return f"image datastore {image} has too little space{self._limit_note([image], size)}"
        size = sum(demand.system_disk for demand in group)
        ids = sorted({datastore for demand in group for datastore in demand.datastores})
        listed = values.some(map(str, ids))
        shared = [n for n in ids if n in self._ranking.rows and self._datastores[n].shared]
        return (
            f"no system datastore ({listed}) is in the cluster and has {size:,} MB to spare"
            + self._limit_note(shared, size)
        )

    def claim(self, group: AffinityGroup, row: int) -> list[int]:
        """Claim space on a host that `allows` has accepted. Returns each VM's system datastore."""
        datastores = [int(chosen[row]) for chosen in self._choose(group)]
        for demand, datastore in zip(group, datastores, strict=True):
            for use in self.uses(demand, datastore, self._hosts[row].id):
                self.spend(use)
        return datastores

    def uses(self, demand: OneDemand, datastore: int, host: int) -> list[DiskUse]:
        """The space that a VM takes with this system datastore on this host."""
        owner = None if self._datastores[datastore].shared else host
        uses = [DiskUse(datastore, owner, self._size(demand, datastore))]
        uses += [DiskUse(image, None, size) for image, size in demand.image_disks.items()]
        return [use for use in uses if use.size]

    def free(self, use: DiskUse) -> float | None:
        """The free space in the datastore of `use`. None if its datastore or host is unknown."""
        if use.datastore not in self._datastores:
            return None
        if use.host is None:
            return self._free[use.datastore]
        row = self._rows.get(use.host)
        return None if row is None else float(self._local_room(use.datastore)[row])

    def spend(self, use: DiskUse) -> None:
        if self.free(use) is None:
            return
        datastore, host, size = use
        self._cached_group = None
        if host is not None:
            self._local_room(datastore)[self._rows[host]] -= size
            self._local_table(datastore).change(self._rows[host], FREE_MB=-size, USED_MB=size)
            return
        self._free[datastore] -= size
        if datastore in self._ranking.rows:
            self._ranking.change(self._ranking.rows[datastore], FREE_MB=-size, USED_MB=size)

    def _limit_note(self, datastores: Sequence[int], size: float) -> str:
        """A message suffix that names a datastore where only LIMIT_MB is in the way, if any."""
        for datastore in datastores:
            free = self._free.get(datastore)
            if free is not None and free <= size < free + self._datastores[datastore].withheld:
                return f": the LIMIT_MB of {datastore} leaves {max(0, int(free)):,} MB"
        return ""

    def _choose(self, group: AffinityGroup) -> list[Ints]:
        """For each VM, the datastore that it would get on each host."""
        if group is self._cached_group:
            return self._choices
        spent: dict[int, Floats] = {}
        choices = []
        for demand in group:
            chosen = np.full(len(self._hosts), _NONE, dtype=np.int64)
            best = np.full(len(self._hosts), -np.inf)
            for highest, datastore, score in self._best_first(demand):
                if highest < best.min(initial=np.inf):
                    break
                size = self._size(demand, datastore)
                better = self._reachable_from(datastore) & (score > best)
                if size or not self._datastores[datastore].shared:
                    better &= size < self._room(datastore) - spent.get(datastore, 0.0)
                chosen[better] = datastore
                np.copyto(best, score, where=better)
            if demand is not group[-1]:
                for datastore in set(chosen.tolist()) - {_NONE}:
                    size = float(self._size(demand, datastore))
                    taken = np.where(chosen == datastore, size, 0.0)
                    spent[datastore] = spent.get(datastore, 0.0) + taken
            choices.append(chosen)
        self._cached_group, self._choices = group, choices
        return choices

    def _best_first(self, demand: OneDemand) -> list[tuple[float, int, Floats | float]]:
        """The VM's datastores, as (highest rank on any host, ID, rank on each host).

        Ties go to the higher ID, as in the rank scheduler.
        """
        rank, rows = demand.datastore_rank, self._ranking.rows
        known = [datastore for datastore in demand.datastores if datastore in rows]
        if len(known) == 1:
            return [(0.0, known[0], 0.0)]
        shared = self._ranking.scores(rank).tolist()
        found: list[tuple[float, int, Floats | float]] = []
        for datastore in known:
            if demand.vm.resumes and datastore == demand.vm.datastore:  # Its disks are there.
                found.append((np.inf, datastore, np.inf))
            elif self._datastores[datastore].shared:
                score = shared[rows[datastore]] + self._tie_break[datastore]
                found.append((score, datastore, score))
            else:
                scores = self._local_table(datastore).scores(rank) + self._tie_break[datastore]
                found.append((scores.max(initial=-np.inf), datastore, scores))
        return sorted(found, key=lambda entry: entry[0], reverse=True)

    def _new_local_table(self, datastore: int) -> AttributeTable:
        """A local datastore's attributes on each host. Its own record reports no space."""
        attributes = self._datastores[datastore].attributes
        return AttributeTable(
            {**attributes, "FREE_MB": str(free), "USED_MB": str(used), "TOTAL_MB": str(total)}
            for free, used, total in (host.space(datastore) for host in self._hosts)
        )

    def _size(self, demand: OneDemand, datastore: int) -> float:
        stays = (demand.migrates or demand.vm.resumes) and datastore == demand.vm.datastore
        return 0 if stays and self._datastores[datastore].shared else demand.system_disk

    def _room(self, datastore: int) -> Floats | float:
        if self._datastores[datastore].shared:
            return self._free[datastore]
        return self._local_room(datastore)

    def _new_local_room(self, datastore: int) -> Floats:
        return np.array([host.space(datastore).free for host in self._hosts], dtype=np.float64)

    def _find_reachable(self, datastore: int) -> Mask:
        return np.isin(self._clusters, list(self._datastores[datastore].clusters))

    def _full_images(self, group: AffinityGroup) -> dict[int, float]:
        """The image datastores that cannot hold the group's clones, with the space needed."""
        sizes: dict[int, float] = defaultdict(int)
        for demand in group:
            for image, size in demand.image_disks.items():
                sizes[image] += size
        return {image: size for image, size in sizes.items() if size >= self._free.get(image, 0)}
