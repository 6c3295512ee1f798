"""The executor's settings."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any

import attrs

from vmplan import fields, values
from vmplan.errors import InputError
from vmplan.fields import PositiveFloat, PositiveInt
from vmplan.plan.action import HOST_OPERATIONS, Operation, operation_named

_OWN_SLOTS: dict[str, int] = dict.fromkeys(sorted(HOST_OPERATIONS), 1)


def _by_operation(value: object, what: str, check: fields.Check) -> dict[str, Any]:
    given = values.mapping(value, what, check)
    found: dict[str, Any] = {operation_named(key, f"a key of {what}"): given[key] for key in given}
    if len(found) < len(given):
        raise InputError(f"{what} names an operation twice")
    return found


def _timeouts(value: object, what: str) -> dict[str, float]:
    return _by_operation(value, what, partial(values.number, positive=True))


def _own_slots(value: object, what: str) -> dict[str, int]:
    return _OWN_SLOTS | _by_operation(value, what, partial(values.integer, least=1))


def _clusters(value: Any, what: str) -> tuple[str, ...]:
    return tuple(values.name(each, f"an entry of {what}") for each in values.listed(value, what))


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Limits:
    """The executor's settings: caps on actions in flight, timeouts, and how much is kept.

    A cap of None means no cap. All fields are keyword-only.
    """

    per_host: PositiveInt | None = 1
    """The most actions in flight on one host. A migration counts on both of its hosts."""
    per_cluster: PositiveInt | None = 30
    """The most actions in flight in one cluster."""
    hosts: Mapping[str, PositiveInt | None] = attrs.field(factory=dict, hash=False)
    """Caps that replace `per_host`, by host ID."""
    clusters: Mapping[str, PositiveInt | None] = attrs.field(factory=dict, hash=False)
    """Caps that replace `per_cluster`, by cluster."""
    migrations_in: PositiveInt | None = None
    """The most migrations in flight into one host, within that host's cap."""
    migrations_out: PositiveInt | None = None
    """The most migrations in flight out of one host, within that host's cap."""
    operations: Annotated[Mapping[str, int], _own_slots] = attrs.field(factory=dict, hash=False)
    """The operations that have separate slots, and how many of those each host has.

    An example is `{"terminate": 4}`. In a cluster, each such operation gets as many slots as the
    cluster's cap. `prefetch` and `fence` have 1 a host unless you name them.
    """
    timeout: PositiveFloat = 300
    """Seconds that an action may go without a result or a sign that it is running.

    Its state is then `TIMEOUT`, and its outcome is unknown.
    """
    timeouts: Annotated[Mapping[str, float], _timeouts] = attrs.field(factory=dict, hash=False)
    """Seconds that replace `timeout`, by operation."""
    max_duration: PositiveFloat = 3600
    """The most seconds for which probes that say `RUNNING` can keep an action from timing out."""
    patience: float = 60
    """Seconds that a migration waits before it keeps a slot on one host while the other is busy."""
    manual: Annotated[Collection[str], _clusters] = ()
    """The clusters whose optimisation plans wait for `approve`."""
    approval_timeout: PositiveFloat = 3600
    """Seconds after which a plan that awaits approval expires."""
    probe_interval: float = 0
    """The fewest seconds between two probes of one action. Zero probes at every tick."""
    probe_timeout: PositiveFloat = 30
    """Seconds that one call of the driver's `probe` or `abort` may take."""
    history: PositiveInt = 100_000
    """How many ended actions the history keeps."""
    events: PositiveInt = 300_000
    """How many of the latest events are kept, at least, for streams to resume from."""
    backlog: PositiveInt = 500_000
    """The most open actions and waiting VMs together. A call that would add more is refused."""

    def check_operations(self, declared: Collection[str]) -> None:
        """Refuse a setting for an operation that is neither built in nor the driver's."""
        known = {*Operation, *declared}
        for field, given in ("operations", self.operations), ("timeouts", self.timeouts):
            if unknown := given.keys() - known:
                raise InputError(
                    f"limits.{field}.{min(unknown)}: that operation is neither built in nor "
                    f"declared by the driver; there are {', '.join(sorted(known))}"
                )

    def timeout_of(self, operation: str) -> float:
        return self.timeouts.get(operation, self.timeout)

    def longest(self, operation: str, probes: bool) -> float:
        """How long an operation can run before it times out, with or without probes."""
        return max(self.timeout_of(operation), self.max_duration if probes else 0)
