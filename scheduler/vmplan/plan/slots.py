"""Which actions hold which slots. One set of caps counts the actions of all plans.

Each operation in `Limits.operations` has a *pool* of slots to itself. The others share one.
"""

import math
from enum import StrEnum

import attrs

from vmplan.plan.action import Action
from vmplan.plan.limits import Limits

SHARED = ""
"""The name of the shared pool. Any other is named after its operation."""


class Scope(StrEnum):
    CLUSTER = "cluster"
    HOST = "host"
    MIGRATIONS_IN = "migrations_in"
    MIGRATIONS_OUT = "migrations_out"


_CLUSTER, _HOST = Scope.CLUSTER, Scope.HOST  # Faster to read than an enum's members.


@attrs.define(eq=False)
class Cap:
    """The slots of one cluster or host, or of one host's migrations in one direction."""

    scope: Scope
    name: str
    pool: str
    limit: float
    spare: int = 0
    """How many of a cluster's prefetch slots are kept from announced prefetches, for VMs' needs."""
    holders: dict[int, Action] = attrs.Factory(dict)
    keeper: Action | None = None
    """A migration for which one slot is kept while it waits for its other host."""
    paused: bool = False
    wanted: int = 0
    """How many READY actions need one of these slots."""

    @property
    def full(self) -> bool:
        """Whether a new action would have to wait."""
        return not self.admits(0)

    def admits(self, action_id: int, announced: bool = False) -> bool:
        kept = 0 if self.keeper is None or self.keeper.id == action_id else 1
        if announced:
            kept += self.spare
        return len(self.holders) + kept < self.limit and not self.paused


class Caps:
    """The caps that are in use. Idle caps are dropped, so a removed host leaves nothing behind."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pools: dict[str, dict[Scope, dict[str, Cap]]] = {
            pool: {scope: {} for scope in Scope} for pool in (SHARED, *limits.operations)
        }

    def in_use(self, scope: Scope, pool: str | None = None) -> list[Cap]:
        """The caps of one pool, or of all pools, that are not idle."""
        pools = self.pools.values() if pool is None else [self.pools[pool]]
        return [cap for caps in pools for cap in caps[scope].values()]

    def pool_of(self, operation: str) -> str:
        return operation if operation in self.pools else SHARED

    def of(self, action: Action) -> tuple[Cap, ...]:
        """The caps that an action counts against, its cluster's first."""
        pool = action.operation if action.operation in self.pools else SHARED
        caps = self.use(_CLUSTER, action.cluster, pool), self.use(_HOST, action.host, pool)
        if action.source is None:
            return caps
        return (
            *caps,
            self.use(Scope.HOST, action.source, pool),
            self.use(Scope.MIGRATIONS_IN, action.host, pool),
            self.use(Scope.MIGRATIONS_OUT, action.source, pool),
        )

    def use(self, scope: Scope, name: str, pool: str) -> Cap:
        """Get a cap in order to change it. It is stored until `drop`."""
        caps = self.pools[pool][scope]
        cap = caps.get(name)
        if cap is None:
            cap = caps[name] = self.get(scope, name, pool)
        return cap

    def get(self, scope: Scope, name: str, pool: str = SHARED) -> Cap:
        """Get a cap in order to read it. An idle cap is made on the spot, and not stored."""
        cap = self.pools[pool][scope].get(name)
        if cap is not None:
            return cap
        limit = self._limit(scope, name, pool)
        spare = limit // 10 if limit and pool == "prefetch" and scope is _CLUSTER else 0
        return Cap(scope, name, pool, limit or math.inf, spare)

    def drop(self, cap: Cap) -> None:
        del self.pools[cap.pool][cap.scope][cap.name]

    def _limit(self, scope: Scope, name: str, pool: str) -> int | None:
        limits = self._limits
        match scope:
            case Scope.CLUSTER:
                return limits.clusters.get(name, limits.per_cluster)
            case Scope.HOST:
                return limits.operations.get(pool) or limits.hosts.get(name, limits.per_host)
            case Scope.MIGRATIONS_IN:
                return limits.migrations_in
            case Scope.MIGRATIONS_OUT:
                return limits.migrations_out
