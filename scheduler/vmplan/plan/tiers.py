"""Tiers order actions by cause within a priority. `Overtaking` keeps low tiers from starving."""

import itertools
import math
from collections.abc import Iterator

import attrs

from vmplan.plan.action import Action, Cause
from vmplan.plan.deadlines import Deadlines
from vmplan.plan.slots import Cap, Scope

URGENT, NORMAL, OPTIONAL, LAST = ALL_TIERS = range(4)

TIERS: dict[Cause | None, int] = {
    **dict.fromkeys([None, *Cause], NORMAL),
    **dict.fromkeys([Cause.FAILOVER, Cause.RESTART, Cause.RELEASE, Cause.DRAIN], URGENT),
    **dict.fromkeys([Cause.REBALANCE, Cause.DEMAND], OPTIONAL),
    Cause.ANNOUNCE: LAST,
}

MAX_OVERTAKES = 20
_PATIENCE_FACTOR = 10
_MOST_LOOKED_AT = 1000


@attrs.define
class _Line:
    """The READY actions of one tier that need one cap."""

    ids: Deadlines[int] = attrs.Factory(Deadlines[int])
    """Their IDs, ordered by negated priority."""
    overtakes: int = 0
    overtaken_at: float = math.inf
    """When the first of those overtakes happened."""


class Overtaking:
    """Counts how often a higher tier has taken the last slot of a cap from a lower one."""

    def __init__(self, patience: float) -> None:
        self._longest = patience * _PATIENCE_FACTOR
        self._lines: dict[tuple[Cap, int], _Line] = {}
        self._actions: dict[int, tuple[Action, tuple[Cap, ...]]] = {}

    def add(self, action: Action, caps: tuple[Cap, ...]) -> None:
        if (tier := TIERS[action.cause]) != URGENT:
            self._actions[action.id] = action, caps
            for cap in caps:
                line = self._lines.get((cap, tier))
                if line is None:
                    line = self._lines[cap, tier] = _Line()
                line.ids.set(action.id, -action.priority)

    def remove(self, action: Action, caps: tuple[Cap, ...]) -> None:
        if (tier := TIERS[action.cause]) != URGENT:
            del self._actions[action.id]
            for cap in caps:
                ids = self._lines[cap, tier].ids
                ids.clear(action.id)
                if not ids:
                    del self._lines[cap, tier]

    def sent(self, action: Action, caps: tuple[Cap, ...], now: float) -> Iterator[Action]:
        """Count a send.

        Yields one action from each line that has now been overtaken for too long.
        """
        for tier in ALL_TIERS[TIERS[action.cause] + 1 :]:
            for cap in caps:
                line = self._lines.get((cap, tier))
                if line is None or len(cap.holders) < cap.limit:
                    continue
                line.overtakes += 1
                line.overtaken_at = min(line.overtaken_at, now)
                if line.overtakes >= MAX_OVERTAKES or now - line.overtaken_at >= self._longest:
                    line.overtakes, line.overtaken_at = 0, math.inf
                    yield from itertools.islice(self._next(line, cap), 1)

    def _next(self, line: _Line, cap: Cap) -> Iterator[Action]:
        """Yield a line's candidates. For a cluster's cap, prefer actions whose hosts have slots.

        Otherwise a queue of slow moves off one host would all be hurried, and hold up its drain.
        """
        oldest = (action_id for action_id, _ in line.ids.items())
        for count, action_id in enumerate(itertools.chain([line.ids.first_key()], oldest)):
            action, (_, *others) = self._actions[action_id]
            free = all(other.admits(action_id) for other in others)
            if free or cap.scope is not Scope.CLUSTER or count == _MOST_LOOKED_AT:
                yield action
