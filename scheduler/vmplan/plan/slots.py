"""Which actions hold which slots. One set of caps counts the actions of all plans."""

import math
from enum import StrEnum

import attrs

from vmplan.plan.action import Action
from vmplan.plan.limits import Limits


class Scope(StrEnum):
    CLUSTER = "cluster"
    HOST = "host"
    MIGRATIONS_IN = "migrations_in"
    MIGRATIONS_OUT = "migrations_out"


@attrs.define(eq=False)
class Cap:
    """The slots of one cluster or host, or of one host's migrations in one direction."""

    scope: Scope
    name: str
    limit: float
    holders: dict[int, Action] = attrs.Factory(dict)
    keeper: Action | None = None
    """A migration for which one slot is kept while it waits for its other host."""
    paused: bool = False
    wanted: int = 0
    """How many READY actions need one of these slots."""

    def admits(self, action_id: int) -> bool:
        kept = 0 if self.keeper is None or self.keeper.id == action_id else 1
        return len(self.holders) + kept < self.limit and not self.paused


class Caps:
    """The caps that are in use. Idle caps are dropped, so a removed host leaves nothing behind."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._caps: dict[tuple[Scope, str], Cap] = {}
        self.clusters: dict[str, Cap] = {}

    def hosts(self) -> list[Cap]:
        return [cap for cap in self._caps.values() if cap.scope is Scope.HOST]

    def of(self, action: Action) -> tuple[Cap, ...]:
        """The caps that an action counts against, its cluster's first."""
        caps = self.use(Scope.CLUSTER, action.cluster), self.use(Scope.HOST, action.host)
        if action.source is None:
            return caps
        return (
            *caps,
            self.use(Scope.HOST, action.source),
            self.use(Scope.MIGRATIONS_IN, action.host),
            self.use(Scope.MIGRATIONS_OUT, action.source),
        )

    def use(self, scope: Scope, name: str) -> Cap:
        """Get a cap in order to change it. It is stored until `drop`."""
        cap = self._caps.get((scope, name))
        if cap is None:
            cap = self._caps[scope, name] = self.get(scope, name)
            if scope is Scope.CLUSTER:
                self.clusters[name] = cap
        return cap

    def get(self, scope: Scope, name: str) -> Cap:
        """Get a cap in order to read it. An idle one is made up, and not stored."""
        cap = self._caps.get((scope, name))
        return cap or Cap(scope, name, self._limit(scope, name) or math.inf)

    def drop(self, cap: Cap) -> None:
        del self._caps[cap.scope, cap.name]
        if cap.scope is Scope.CLUSTER:
            del self.clusters[cap.name]

    def _limit(self, scope: Scope, name: str) -> int | None:
        limits = self._limits
        match scope:
            case Scope.CLUSTER:
                return limits.clusters.get(name, limits.per_cluster)
            case Scope.HOST:
                return limits.hosts.get(name, limits.per_host)
            case Scope.MIGRATIONS_IN:
                return limits.migrations_in
            case Scope.MIGRATIONS_OUT:
                return limits.migrations_out
