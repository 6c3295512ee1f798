"""The cheapest host that has room for a VM, without a pass over all hosts.

Under `spread` a host's cost does not depend on the VM, and a placement only raises the cost and
lowers the room of one host. So one pass can serve many VMs: it sorts the cheapest hosts into a
*shortlist*, and each VM takes the first of them that has room. An entry whose cost has risen is
moved back when a walk reaches it. Any host that is not listed costs more than all that are.

VMs that are allowed the same hosts share a shortlist. A size that many hosts at its front have no
room for gets its own. All shortlists are emptied when room or a slot is given back. One is filled
only after several VMs have asked for it, so a small cycle pays nothing, and it is refilled ever
less often while it serves too few.

An answer is always the row that a pass would find, ties included. None means "make the pass".
"""

import bisect
import math
from collections.abc import Hashable, Sequence

import numpy as np

from vmplan.cluster.columns import Floats, Mask, adds_load
from vmplan.cluster.resources import Shape
from vmplan.planners.scorer import HostScorer

_BREAK_EVEN = 32
"""Filling a shortlist and keeping it in order costs about as much as this many passes."""
_MIN_LENGTH, _MAX_LENGTH = 64, 2048
"""Between these bounds, a shortlist has an eighth of the hosts."""
_MIN_SKIPS = 16
"""How many hosts without room a walk may skip, plus one for every `_HOSTS_PER_SKIP` hosts."""
_HOSTS_PER_SKIP = 200
_MAX_SHORTLISTS = 256

_Entry = tuple[float, int]
"""A host's cost when it was last looked at, and its row."""


class _Shortlist:
    __slots__ = ("answers", "bound", "entries", "masks", "passes", "pause", "steps_left")

    def __init__(self, masks: Sequence[Mask]) -> None:
        self.masks = masks
        """Holding them keeps their `id`s, which are the shortlist's key, from being reused."""
        self.entries: list[_Entry] = []
        self.bound: _Entry = (math.inf, 0)
        """The cheapest host that was left off."""
        self.steps_left = 0
        """How many more entries may be skipped or moved back before it is discarded."""
        self.answers = 0
        """How many VMs it has served since it was filled."""
        self.pause = _BREAK_EVEN
        """How many passes to make before it is filled."""
        self.passes = 0

    def fill(self, costs: Floats, mask: Mask, length: int) -> None:
        rows = np.flatnonzero(mask)
        if len(rows) > length:
            # Of the hosts that tie with the last one, the lowest rows are kept.
            among = costs[rows]
            last = np.partition(among, length)[length]
            rows = np.concatenate((rows[among < last], rows[among == last]))[: length + 1]
        rows = rows[np.argsort(costs[rows], kind="stable")]
        self.entries = list(zip(costs[rows].tolist(), rows.tolist(), strict=True))
        self.bound = self.entries.pop() if len(rows) > length else (math.inf, 0)
        self.steps_left, self.answers, self.passes = 2 * length, 0, 0
        if not self.entries:
            self.discard()

    def discard(self) -> None:
        """Empty it. If it has not paid for itself, it waits longer each time to be refilled."""
        self.entries = []
        self.pause = 0 if self.answers >= _BREAK_EVEN else max(2 * self.pause, _BREAK_EVEN)


class Shortlists:
    def __init__(self, scorer: HostScorer) -> None:
        self._scorer = scorer
        self._hosts = hosts = scorer.snapshot.hosts
        self._slots = scorer.snapshot.starts.slots
        tolerance = scorer.tuning.tolerance
        self._cost_inputs = hosts.load_scalars, self._slots.crowding_scalars, tolerance
        self._length = min(max(len(hosts.ids) // 8, _MIN_LENGTH), _MAX_LENGTH)
        self._max_skips = _MIN_SKIPS + len(hosts.ids) // _HOSTS_PER_SKIP
        self._shared: dict[Hashable, _Shortlist] = {}
        self._by_size: dict[Hashable, _Shortlist] = {}
        self._releases = hosts.releases + self._slots.releases

    def cheapest(self, shape: Shape, masks: Sequence[Mask]) -> int | None:
        """Of the schedulable, healthy hosts that all `masks` allow, the cheapest with room.

        VMs share a shortlist if they give the very same mask objects, which must never change.
        """
        if not adds_load(shape):
            return None
        if self._hosts.releases + self._slots.releases != self._releases:
            self._discard_all()
        key = tuple(map(id, masks)) if masks else ()
        own = self._by_size.get((key, shape)) if self._by_size else None
        if own is not None and own.entries:
            return self._walk(own, shape, True)
        shared = self._shared.get(key) or _add(self._shared, key, masks)
        if shared.entries or self._refill(shared, ()):
            row = self._walk(shared, shape, False)
            if row is not None or not shared.entries:
                return row
        own = own or _add(self._by_size, (key, shape), masks)
        return self._walk(own, shape, True) if self._refill(own, shape) else None

    def _discard_all(self) -> None:
        self._releases = self._hosts.releases + self._slots.releases
        for each in *self._shared.values(), *self._by_size.values():
            if each.entries:
                each.discard()

    def _refill(self, shortlist: _Shortlist, shape: Shape) -> bool:
        """Fill an empty shortlist with hosts that have room for `shape`, once its pause is over."""
        if shortlist.passes < shortlist.pause:
            shortlist.passes += 1
            return False
        mask = self._hosts.fits(shape) & self._hosts.schedulable
        for allows in *shortlist.masks, self._scorer.healthy:
            if allows is not None:
                mask &= allows
        shortlist.fill(self._scorer.spread_costs(self._hosts.load), mask, self._length)
        return bool(shortlist.entries)

    def _walk(self, shortlist: _Shortlist, shape: Shape, one_size: bool) -> int | None:
        """The first host with room. A shortlist for `one_size` drops those without."""
        entries, position = shortlist.entries, 0
        free = self._hosts.free_scalars
        load, crowding, tolerance = self._cost_inputs
        while position < len(entries):
            listed_cost, row = entries[position]
            cost = crowding[row] * tolerance + load[row]  # `spread_costs` for one host.
            if cost != listed_cost:
                del entries[position]
                if (cost, row) > shortlist.bound:
                    continue
                bisect.insort(entries, (cost, row), position)
            else:
                for name, units in shape:
                    if name not in free or free[name][row] < units:
                        break
                else:
                    shortlist.answers += 1
                    return row
                if one_size:
                    del entries[position]
                elif (position := position + 1) > self._max_skips:
                    return None
            shortlist.steps_left -= 1
            if shortlist.steps_left < 0:
                break
        shortlist.discard()
        return None


def _add(table: dict[Hashable, _Shortlist], key: Hashable, masks: Sequence[Mask]) -> _Shortlist:
    if len(table) >= _MAX_SHORTLISTS:
        table.clear()
    table[key] = _Shortlist(masks)
    return table[key]
