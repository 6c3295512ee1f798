"""The executor's settings."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any

import attrs

from vmplan import fields, values
from vmplan.errors import InputError
from vmplan.fields import PositiveFloat, PositiveInt
from vmplan.plan.action import Operation


def _timeouts(value: object, what: str) -> dict[Operation, float]:
    given = values.mapping(value, what, partial(values.number, positive=True))
    timeouts = {values.member(Operation, key, f"a key of {what}"): given[key] for key in given}
    if len(timeouts) < len(given):
        raise InputError(f"{what} names an operation twice")
    return timeouts


def _clusters(value: Any, what: str) -> tuple[str, ...]:
    return tuple(values.name(each, f"an entry of {what}") for each in values.listed(value, what))


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Limits:
    """Caps on actions in flight, and the times that bound them. A cap of None is no cap."""

    per_host: PositiveInt | None = 1
    per_cluster: PositiveInt | None = 30
    hosts: Mapping[str, PositiveInt | None] = attrs.field(factory=dict, hash=False)
    """Hosts with a cap of their own."""
    clusters: Mapping[str, PositiveInt | None] = attrs.field(factory=dict, hash=False)
    """Clusters with a cap of their own."""
    migrations_in: PositiveInt | None = None
    """A lower cap on the migrations into each host."""
    migrations_out: PositiveInt | None = None
    timeout: PositiveFloat = 300
    timeouts: Annotated[Mapping[str, float], _timeouts] = attrs.field(factory=dict, hash=False)
    """Operations with a timeout of their own."""
    patience: float = 60
    """How long a migration waits before it keeps one host's slot while the other is busy."""
    manual: Annotated[Collection[str], _clusters] = ()
    """Clusters whose optimisation plans wait for approval."""
    approval_timeout: PositiveFloat = 3600
    probe_interval: float = 0
    """The least time between two probes of one action; zero is every tick."""
    probe_timeout: PositiveFloat = 30
    history: PositiveInt = 100_000
    """How many finished actions the history keeps."""
    backlog: PositiveInt = 500_000
    """How many open actions and waiting VMs there may be before more are refused."""

    def timeout_of(self, operation: Operation) -> float:
        return self.timeouts.get(operation, self.timeout)
