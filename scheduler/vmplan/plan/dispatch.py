"""Chooses the READY actions to send: all that have slots, by priority, by cause and by age.

The cost of a pass depends on what it sends, not on how much waits. Actions that need the same slots
share a queue, a *lane*, and only a lane's first action is ever looked at. A lane that a full cap
blocks is *parked* on that cap, and is not seen again until the cap has room.

The invariant: if a cap has room for the best lane that a cluster has parked on it, then some lane
that needs that cap, and ranks no worse, is in `_runnable` or is parked on that cluster's own cap.
To keep this true, whenever a lane is dealt with, each of its caps wakes its next parked lane.
"""

import heapq
import itertools
import math
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator

import attrs

from vmplan.plan.action import Action
from vmplan.plan.slots import SHARED, Cap, Caps, Scope
from vmplan.plan.tiers import ALL_TIERS, LAST, OPTIONAL, TIERS, URGENT, Overtaking

_Rank = tuple[float, int, float, int]
"""Minus the priority, the cause's tier, the rank that shares slots among tenants, and the ID."""
_LaneKey = tuple[str, str, str | None, str]
_Migrations = OrderedDict[int, tuple[Action, float]]
"""READY migrations, oldest first, each with the time when it became READY."""


@attrs.define(eq=False)
class _Lane:
    caps: tuple[Cap, ...]
    ranks: list[_Rank] = attrs.Factory(list)
    actions: dict[int, Action] = attrs.Factory(dict)
    ticket: int = 0
    """Only the heap entry with this number is current; the lane's older entries are skipped."""


_Entry = tuple[_Rank, int, _Lane]
_Parked = dict[tuple[str, bool], list[_Entry]]
"""A cap's parked lanes, by cluster and by whether they are announced prefetches.

They are kept apart so that a lane which cannot be sent never hides one that can.
"""


_key: Callable[[Action], _LaneKey] = operator.attrgetter("cluster", "host", "source", "operation")


class Dispatcher:
    def __init__(self, caps: Caps, patience: float, changed: Callable[[int], None]) -> None:
        """`changed` is called with the ID of each action that starts or stops keeping slots."""
        self._caps = caps
        self._patience = patience
        self._changed = changed
        self._lanes: dict[_LaneKey, _Lane] = {}
        self._runnable: list[_Entry] = []
        self._parked: dict[Cap, _Parked] = defaultdict(lambda: defaultdict(list))
        """The parked lanes, by the cap that blocks them."""
        self._tickets = itertools.count(1)
        self._migrations: dict[str, list[_Migrations]] = {}
        """The READY migrations, by host and then by tier."""
        self._first_tier: int | None = None
        self._overtaking: Overtaking | None = None
        """None while all actions have been of one tier, as an `Executor`'s always are."""
        self._hurried: set[int] = set()
        self._freed: dict[str, None] = {}
        self.keepers: dict[int, Action] = {}

    def add(self, action: Action, now: float, rank: float = 0) -> None:
        """Queue an action that has become READY."""
        tier = TIERS[action.cause]
        if tier != self._first_tier:
            self._note_tier(tier)
        lane = self._lanes.get(key := _key(action))
        if lane is None:
            lane = self._lanes[key] = _Lane(self._caps.of(action))
        lane.actions[action.id] = action
        for cap in lane.caps:
            cap.wanted += 1
        self._push(lane, (-action.priority, tier, rank, action.id))
        if self._overtaking:
            self._overtaking.add(action, lane.caps)
        if action.source is not None:
            self._add_migration(action, tier, now)

    def remove(self, action: Action) -> None:
        """Forget an action that is no longer READY."""
        lane = self._lanes[_key(action)]
        del lane.actions[action.id]
        for cap in lane.caps:
            cap.wanted -= 1
        if action.id in self._hurried:
            self._hurried.remove(action.id)
        elif self._overtaking:
            self._overtaking.remove(action, lane.caps)
        if action.source is not None:
            self._remove_migration(action)
        if lane.ranks[0][-1] == action.id:
            self._pop_head(action)
        if not lane.actions:
            self._drop_idle(lane.caps)

    def promote(self, action: Action, priority: int, tier: int, rank: float) -> None:
        """Move a queued action up to this priority, tier and rank, unless it is ahead."""
        if self.queued(action):
            self._push(self._lanes[_key(action)], (-priority, tier, rank, action.id))

    def _hurry(self, action: Action) -> None:
        """Put a queued action first within its priority, whatever its cause."""
        if action.id in self._hurried:
            return
        self._hurried.add(action.id)
        if self._overtaking:  # So that its tier's next promotion goes to another action.
            self._overtaking.remove(action, self._lanes[_key(action)].caps)
        self.promote(action, action.priority, URGENT, -math.inf)
        if action.source is not None:
            self._add_migration(action, URGENT, self._remove_migration(action))

    def queued(self, action: Action) -> bool:
        lane = self._lanes.get(_key(action))
        return lane is not None and action.id in lane.actions

    def hurry_overtaken(self, sent: Action, now: float) -> None:
        """After a send, hurry the actions that higher tiers have overtaken for too long."""
        if self._overtaking:
            for action in list(self._overtaking.sent(sent, self._caps.of(sent), now)):
                self._hurry(action)

    def migrations_at(self, host: str) -> int:
        """How many READY migrations go to or from a host."""
        return sum(map(len, self._migrations.get(host, ())))

    def occupy(self, action: Action) -> None:
        for cap in self._caps.of(action):
            cap.holders[action.id] = action

    def vacate(self, action: Action) -> None:
        caps = self._caps.of(action)
        # If the cluster has room already, its best parked lane has been woken.
        first = 0 if len(caps[0].holders) + caps[0].spare >= caps[0].limit else 1
        for cap in caps:
            cap.holders.pop(action.id, None)
            if cap.name in self._migrations and cap.scope is Scope.HOST:
                self._freed[cap.name] = None
        self._wake(caps[first:])
        self._drop_idle(caps)

    def vacate_cluster(self, action: Action) -> None:
        """Free the cluster slot of an action in flight, until `occupy` takes it again."""
        cluster = self._caps.of(action)[:1]
        cluster[0].holders.pop(action.id, None)
        self._wake(cluster)
        self._drop_idle(cluster)

    def pause(self, cluster: str, paused: bool) -> None:
        caps = tuple(self._caps.use(Scope.CLUSTER, cluster, pool) for pool in self._caps.pools)
        for cap in caps:
            cap.paused = paused
        # A paused migration must not keep slots that another cluster's actions could use.
        if paused:
            for action in [a for a in self.keepers.values() if a.cluster == cluster]:
                self._pop_head(action)
        self._wake(caps)
        self._drop_idle(caps)

    def replace_caps(self, caps: Caps, patience: float) -> None:
        """Switch to new caps. The actions in flight must `occupy` them before the next pass.

        Every action keeps its place in the queue, and pauses and kept slots stay.
        """
        paused = [cap.name for cap in self._caps.in_use(Scope.CLUSTER, SHARED) if cap.paused]
        self._caps, self._patience = caps, patience
        self._runnable.clear()
        self._parked.clear()
        for lane in self._lanes.values():
            lane.caps = caps.of(next(iter(lane.actions.values())))
            for cap in lane.caps:
                cap.wanted += len(lane.actions)
            heapq.heappush(self._runnable, (lane.ranks[0], lane.ticket, lane))
        for action in self.keepers.values():
            for cap in caps.of(action)[1:]:
                cap.keeper = action
        for cluster in paused:
            self.pause(cluster, True)
        if self._overtaking:
            self._count_overtakes()

    def sendable(self) -> Iterator[Action]:
        """Yield the actions that have slots, best first. Remove each before taking the next."""
        while self._runnable:
            entry = (_, _, _, action_id), ticket, lane = heapq.heappop(self._runnable)
            if ticket != lane.ticket:
                continue
            if (cap := self._park(entry)) is None:
                yield lane.actions[action_id]
            elif cap is not lane.caps[0]:
                self._wake(lane.caps)

    def starving(self, now: float) -> list[Action]:
        """The migrations that should `keep` a slot that has come free since the last pass.

        Only a migration that is the first on both its hosts may keep one. So keepers cannot
        deadlock, and a long queue out of one host cannot leave all its target hosts idle.
        """
        found: dict[int, Action] = {}
        for host in self._freed.keys() & self._migrations.keys():
            if (first := self._first_migration(host)) is None:
                continue
            action, since = first
            cluster, *caps = self._caps.of(action)
            if (
                now - since >= self._patience
                and not cluster.paused
                and all(self._first_migration(cap.name) == first for cap in caps)
                and all(cap.keeper is None for cap in caps)
                and not all(cap.admits(action.id) for cap in caps)
            ):
                found[action.id] = action
        self._freed.clear()
        return list(found.values())

    def keep(self, action: Action) -> None:
        """Keep a slot on both hosts for a READY migration, and put it first in its cluster."""
        lane = self._lanes[_key(action)]
        for cap in lane.caps[1:]:
            cap.keeper = action
        self.keepers[action.id] = action
        self._changed(action.id)
        self._push(lane, (-math.inf, URGENT, 0, action.id))

    def _note_tier(self, tier: int) -> None:
        if self._first_tier is None:
            self._first_tier = tier
        elif self._overtaking is None:
            self._count_overtakes()

    def _count_overtakes(self) -> None:
        self._overtaking = Overtaking(self._patience)
        for lane in self._lanes.values():
            for action in lane.actions.values():
                if action.id not in self._hurried:
                    self._overtaking.add(action, lane.caps)

    def _add_migration(self, action: Action, tier: int, since: float) -> None:
        for host in action.source or "", action.host:
            if host not in self._migrations:
                self._migrations[host] = [OrderedDict() for _ in ALL_TIERS]
            self._migrations[host][tier][action.id] = action, since

    def _remove_migration(self, action: Action) -> float:
        """Returns when the migration became READY."""
        for host in action.source or "", action.host:
            tiers = self._migrations[host]
            tier = URGENT if action.id in tiers[URGENT] else TIERS[action.cause]
            _, since = tiers[tier].pop(action.id)
            if not any(tiers):
                del self._migrations[host]
        return since

    def _first_migration(self, host: str) -> tuple[Action, float] | None:
        """A host's oldest READY migration of the highest tier, ignoring the optional tiers."""
        for migrations in self._migrations[host][:OPTIONAL]:
            if migrations:
                return next(iter(migrations.values()))
        return None

    def _pop_head(self, action: Action) -> None:
        """Take an action off the head of its lane, and release any slots that it kept."""
        lane = self._lanes[_key(action)]
        if self.keepers.pop(action.id, None):
            self._changed(action.id)
            for cap in lane.caps:
                cap.keeper = None
        heapq.heappop(lane.ranks)
        while lane.ranks and lane.ranks[0][-1] not in lane.actions:
            heapq.heappop(lane.ranks)
        if lane.ranks:
            # The action that has just left usually blocks the lane, so try parking it at once.
            lane.ticket = next(self._tickets)
            if not self._park(entry := (lane.ranks[0], lane.ticket, lane)):
                heapq.heappush(self._runnable, entry)
        else:
            lane.ticket = 0
            del self._lanes[_key(action)]
        self._wake(lane.caps)

    def _push(self, lane: _Lane, rank: _Rank) -> None:
        heapq.heappush(lane.ranks, rank)
        if lane.ranks[0] is rank:
            lane.ticket = next(self._tickets)
            heapq.heappush(self._runnable, (rank, lane.ticket, lane))

    def _park(self, entry: _Entry) -> Cap | None:
        """Park a lane on the first cap that blocks it, if any does."""
        (_, tier, _, action_id), _, lane = entry
        for cap in lane.caps:
            if not cap.admits(action_id, announced := tier == LAST):
                heapq.heappush(self._parked[cap][lane.caps[0].name, announced], entry)
                return cap
        return None

    def _wake(self, caps: tuple[Cap, ...]) -> None:
        """For each cap that has room, make the best parked lane of each cluster runnable."""
        for cap in caps:
            if len(cap.holders) >= cap.limit or (by_cluster := self._parked.get(cap)) is None:
                continue
            for (_, announced), parked in by_cluster.items():
                while parked and parked[0][1] != parked[0][2].ticket:
                    heapq.heappop(parked)
                if parked and cap.admits(parked[0][0][-1], announced):
                    heapq.heappush(self._runnable, heapq.heappop(parked))

    def _drop_idle(self, caps: tuple[Cap, ...]) -> None:
        for cap in caps:
            if not (cap.holders or cap.wanted or cap.paused):
                self._caps.drop(cap)
                self._parked.pop(cap, None)
