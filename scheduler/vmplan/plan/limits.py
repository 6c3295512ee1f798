"""The executor's settings. A `Limits` that exists is valid."""

from collections.abc import Collection, Mapping

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import Operation


def _cap(value: object, what: str) -> int | None:
    return None if value is None else values.integer(value, what, least=1)


def _seconds(value: object, what: str) -> float:
    return values.number(value, what, positive=True)


@attrs.frozen(kw_only=True)
class Limits:
    """Caps on actions in flight, and the times that bound them. A cap of None is no cap."""

    per_host: int | None = 1
    per_cluster: int | None = 30
    hosts: Mapping[str, int | None] = attrs.field(factory=dict, hash=False)
    """Hosts with a cap of their own."""
    clusters: Mapping[str, int | None] = attrs.field(factory=dict, hash=False)
    """Clusters with a cap of their own."""
    migrations_in: int | None = None
    """A lower cap on the migrations into each host."""
    migrations_out: int | None = None
    timeout: float = 300
    timeouts: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    """Operations with a timeout of their own."""
    patience: float = 60
    """How long a migration waits before it keeps one host's slot while the other is busy."""
    manual: Collection[str] = ()
    """Clusters whose optimisation plans wait for approval."""
    approval_timeout: float = 3600
    probe_interval: float = 0
    """The least time between two probes of one action; zero is every tick."""
    probe_timeout: float = 30
    history: int = 100_000
    """How many finished actions the history keeps."""
    backlog: int = 500_000
    """How many open actions and waiting VMs there may be before more are refused."""

    def __attrs_post_init__(self) -> None:
        checked: dict[str, object] = {}
        for key in ("per_host", "per_cluster", "migrations_in", "migrations_out"):
            checked[key] = _cap(getattr(self, key), key)
        for key in ("hosts", "clusters"):
            checked[key] = values.mapping(getattr(self, key), key, _cap)
        for key in ("timeout", "approval_timeout", "probe_timeout"):
            checked[key] = _seconds(getattr(self, key), key)
        for key in ("patience", "probe_interval"):
            checked[key] = values.number(getattr(self, key), key)
        timeouts = values.mapping(self.timeouts, "timeouts", _seconds)
        by_operation = {
            values.member(Operation, key, "a key of timeouts"): seconds
            for key, seconds in timeouts.items()
        }
        if len(by_operation) < len(timeouts):
            raise InputError("timeouts names an operation twice")
        checked["timeouts"] = by_operation
        checked["manual"] = tuple(
            values.name(cluster, "an entry of manual")
            for cluster in values.listed(self.manual, "manual")
        )
        for key in ("history", "backlog"):
            checked[key] = values.integer(getattr(self, key), key, least=1)
        for key, value in checked.items():
            object.__setattr__(self, key, value)

    def timeout_of(self, operation: Operation) -> float:
        return self.timeouts.get(operation, self.timeout)
