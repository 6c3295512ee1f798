"""The hosts that are not protected, kept from one question to the next.

The status is read on the embedder's event loop, so a host is searched again only if something that
its search looks at has changed. The answer is that of a fresh search, whatever was asked before.
"""

import copy
import functools
from collections.abc import Mapping

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.placed import PlacedVMs
from vmplan.planners.losses.rehoming import Fate
from vmplan.planners.losses.roster import Kind, Roster
from vmplan.planners.losses.screen import hosts_to_search
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import Seen, Survival


class Watch:
    """A cache of the N+1 check, for the status."""

    def __init__(self) -> None:
        self.roster = Roster()
        """Of all hosts, for the queries and commands that ask what `headroom` allows."""
        self._searched = Roster()
        """Of the hosts that have failed the quick test."""
        self._seen: Seen | None = None
        self._fates: dict[int, Fate] = {}

    def copy(self) -> "Watch":
        other = copy.copy(self)
        other.roster = self.roster.copy(updatable=True)
        other._searched = self._searched.copy(updatable=True)
        return other

    def unprotected(self, snapshot: Snapshot, placed: PlacedVMs) -> Mapping[int, Fate]:
        """By row, what the loss of each such host would do."""
        if not (doubtful := hosts_to_search(snapshot, placed)).any():
            return {}
        survival, hosts = Survival(snapshot, self._searched, doubtful), snapshot.hosts
        seen = survival.seen()
        changed, kept = ~hosts.only(()), {}
        if (last := self._seen) and last.rows is seen.rows and last.affinity == seen.affinity:
            changed = self._affected(survival, hosts, last, seen)
            kept = {row: fate for row, fate in self._fates.items() if not changed[row]}
        self._fates, self._seen = kept | dict(survival.unprotected(changed)), seen
        return self._fates

    def _affected(self, survival: Survival, hosts: Columns, last: Seen, seen: Seen) -> Mask:
        """The hosts whose search could come out otherwise than the last time."""
        clusters, refilled = hosts.clusters()[1], (last.room != seen.room).any(axis=0)
        affected = np.isin(clusters, clusters[last.schedulable != seen.schedulable])
        affected[[row for row, old in enumerate(last.guests) if old != seen.guests[row]]] = True
        if not (refilled.any() or affected.any()):
            return affected
        near = np.isin(clusters, clusters[refilled])
        affected |= survival.looks_abroad() | (near & ~survival.by_sums_alone())
        before = dict(zip(hosts.free, last.room, strict=True))
        ample = max(map(len, seen.guests))

        @functools.cache
        def matters(kind: Kind) -> bool:
            """False if the hosts that fit it are as they were, or have been and are plenty."""
            then = (hosts.takes(kind.sample, before) & hosts.schedulable)[kind.rows]
            now = survival.rehoming.roomy(kind)
            if min(int(np.count_nonzero(then)), len(now)) > ample:
                return False
            return bool(refilled[now].any() or refilled[kind.rows[then]].any())

        for row in np.flatnonzero(near & ~affected).tolist():
            affected[row] = any(map(matters, survival.kinds(row)))
        return affected
