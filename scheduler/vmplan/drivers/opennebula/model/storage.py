"""The book of datastores: which system datastore a VM gets on each host, and what that leaves.

A shared datastore has one set of figures. A local one has each host's own, for its room and for
its rank, so hosts may differ in which they prefer. As in rank, a disk must leave some space free.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vmplan import values
from vmplan.cluster.columns import Floats, Ints, Mask
from vmplan.drivers.opennebula.model.demand import Demand, Party
from vmplan.drivers.opennebula.model.figures import Figures, Ranking
from vmplan.drivers.opennebula.model.pools import Datastore
from vmplan.drivers.opennebula.model.records import OneHost

_NONE = -1


class Use(NamedTuple):
    """Space that a VM takes in one datastore."""

    datastore: int
    host: int | None
    """Whose space it is, if the datastore is a local system datastore."""
    size: float


class Storage:
    def __init__(self, datastores: Mapping[int, Datastore], hosts: Sequence[OneHost]) -> None:
        self._datastores, self._hosts = datastores, hosts
        self._rows = {host.id: row for row, host in enumerate(hosts)}
        self._ranking = Ranking({d.id: d.attributes for d in datastores.values() if d.runs_vms})
        self._free: dict[int, float] = {d.id: d.free for d in datastores.values()}
        self._clusters = np.array([host.cluster_id for host in hosts])
        self._reach: dict[int, Mask] = {}
        self._local: dict[int, Floats] = {}
        self._local_figures: dict[int, Figures] = {}
        ranked = sorted(self._ranking.rows)
        self._tie = {datastore: n / len(ranked) for n, datastore in enumerate(ranked)}
        self._asked: Party | None = None
        """The party of `_choices`, until something is taken."""
        self._choices: list[Ints] = []

    def allows(self, party: Party) -> Mask | bool:
        if self._full_images(party):
            return False
        allowed: Mask = np.logical_and.reduce([chosen != _NONE for chosen in self._choose(party)])
        return allowed

    def lack(self, party: Party) -> str:
        if full := self._full_images(party):
            image, size = next(iter(full.items()))
            return f"image datastore {image} has too little space{self._limit([image], size)}"
        size = sum(demand.system_disk for demand in party)
        ids = sorted({datastore for demand in party for datastore in demand.datastores})
        listed = values.some(map(str, ids))
        shared = [n for n in ids if n in self._ranking.rows and self._datastores[n].shared]
        return (
            f"no system datastore ({listed}) is in the cluster and has {size:,} MB to spare"
            + self._limit(shared, size)
        )

    def take(self, party: Party, row: int) -> list[int]:
        """Each VM's system datastore, on a host that is allowed."""
        datastores = [int(chosen[row]) for chosen in self._choose(party)]
        for demand, datastore in zip(party, datastores, strict=True):
            for use in self.uses(demand, datastore, self._hosts[row].id):
                self.spend(use)
        return datastores

    def uses(self, demand: Demand, datastore: int, host: int) -> list[Use]:
        """What a VM takes if it gets this system datastore and this host."""
        owner = None if self._datastores[datastore].shared else host
        uses = [Use(datastore, owner, self._size(demand, datastore))]
        uses += [Use(image, None, size) for image, size in demand.image_disks.items()]
        return [use for use in uses if use.size]

    def free(self, use: Use) -> float | None:
        """What is left where `use` is. None if that datastore or host is not in this book."""
        if use.datastore not in self._datastores:
            return None
        if use.host is None:
            return self._free[use.datastore]
        row = self._rows.get(use.host)
        return None if row is None else float(self._local_room(use.datastore)[row])

    def spend(self, use: Use) -> None:
        if self.free(use) is None:
            return
        datastore, host, size = use
        self._asked = None
        if host is not None:
            self._local_room(datastore)[self._rows[host]] -= size
            self._figures(datastore).change(self._rows[host], FREE_MB=-size, USED_MB=size)
            return
        self._free[datastore] -= size
        if datastore in self._ranking.rows:
            self._ranking.change(self._ranking.rows[datastore], FREE_MB=-size, USED_MB=size)

    def _limit(self, datastores: Sequence[int], size: float) -> str:
        """Names a datastore that would have the space but for its LIMIT_MB."""
        for datastore in filter(self._free.__contains__, datastores):
            free = self._free[datastore]
            if free <= size < free + self._datastores[datastore].withheld:
                return f": the LIMIT_MB of {datastore} leaves {max(0, int(free)):,} MB"
        return ""

    def _choose(self, party: Party) -> list[Ints]:
        """For each VM, the datastore that it would get on each host."""
        if party is self._asked:
            return self._choices
        spent: dict[int, Floats] = {}
        choices = []
        for demand in party:
            chosen = np.full(len(self._hosts), _NONE, dtype=np.int64)
            best = np.full(len(self._hosts), -np.inf)
            for highest, datastore, score in self._best_first(demand):
                if highest < best.min(initial=np.inf):
                    break
                size = self._size(demand, datastore)
                better = self._reached(datastore) & (score > best)
                if size or not self._datastores[datastore].shared:
                    better &= size < self._room(datastore) - spent.get(datastore, 0.0)
                chosen[better] = datastore
                np.copyto(best, score, where=better)
            if demand is not party[-1]:
                for datastore in set(chosen.tolist()) - {_NONE}:
                    size = float(self._size(demand, datastore))
                    spent[datastore] = spent.get(datastore, 0.0) + (chosen == datastore) * size
            choices.append(chosen)
        self._asked, self._choices = party, choices
        return choices

    def _best_first(self, demand: Demand) -> list[tuple[float, int, Floats | float]]:
        """For each of its datastores: the highest rank on any host, the ID, and each host's rank.

        A fraction gives a tie to the higher ID, as rank does.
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
                score = shared[rows[datastore]] + self._tie[datastore]
                found.append((score, datastore, score))
            else:
                scores = self._figures(datastore).scores(rank) + self._tie[datastore]
                found.append((scores.max(initial=-np.inf), datastore, scores))
        return sorted(found, key=lambda entry: entry[0], reverse=True)

    def _figures(self, datastore: int) -> Figures:
        """A local datastore as each host has it. Its own record gives no space at all."""
        if datastore not in self._local_figures:
            attributes = self._datastores[datastore].attributes
            self._local_figures[datastore] = Figures(
                {**attributes, "FREE_MB": str(free), "USED_MB": str(used), "TOTAL_MB": str(total)}
                for free, used, total in (host.space(datastore) for host in self._hosts)
            )
        return self._local_figures[datastore]

    def _size(self, demand: Demand, datastore: int) -> float:
        stays = (demand.migrates or demand.vm.resumes) and datastore == demand.vm.datastore
        return 0 if stays and self._datastores[datastore].shared else demand.system_disk

    def _room(self, datastore: int) -> Floats | float:
        if self._datastores[datastore].shared:
            return self._free[datastore]
        return self._local_room(datastore)

    def _local_room(self, datastore: int) -> Floats:
        if datastore not in self._local:
            free = [host.space(datastore).free for host in self._hosts]
            self._local[datastore] = np.array(free, dtype=np.float64)
        return self._local[datastore]

    def _reached(self, datastore: int) -> Mask:
        if datastore not in self._reach:
            clusters = list(self._datastores[datastore].clusters)
            self._reach[datastore] = np.isin(self._clusters, clusters)
        return self._reach[datastore]

    def _full_images(self, party: Party) -> dict[int, float]:
        sizes: dict[int, float] = defaultdict(int)
        for demand in party:
            for image, size in demand.image_disks.items():
                sizes[image] += size
        return {image: size for image, size in sizes.items() if size >= self._free.get(image, 0)}
