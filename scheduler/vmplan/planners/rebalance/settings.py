"""When and how clusters are rebalanced."""

from collections.abc import Mapping
from typing import Annotated

import attrs

from vmplan import fields, values
from vmplan.errors import InputError
from vmplan.fields import NonNegativeInt, PositiveFloat, one_of


def _tolerance(value: object, what: str) -> float:
    tolerance = values.number(value, what)
    if tolerance >= 1:
        raise InputError(f"{what} must be below 1 (0.1 is ten points), not {tolerance:g}")
    return tolerance


def _weights(value: object, what: str) -> dict[str, float]:
    weights = values.mapping(value, what, values.number)
    if not any(weights.values()):
        raise InputError(f"{what} must give some resource a weight above zero")
    return weights


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Rebalancing:
    """When clusters are rebalanced, and to what end."""

    mode: Annotated[str, one_of("manual", "recommend", "automatic")] = "manual"
    """With "manual", plans are made only on request. The other modes also plan every `interval`.

    Under "recommend" such a plan waits for approval, and under "automatic" it is applied.
    """
    interval: PositiveFloat = 300
    """Seconds between two plans of the timer."""
    goal: Annotated[str, one_of("spread", "pack")] | None = None
    """The goal: "spread" evens the load, and "pack" empties hosts.

    None follows the placement policy, and means "spread" under a custom scorer.
    """
    tolerance: Annotated[float, _tolerance] = 0.1
    """The difference in load between two hosts that "spread" leaves alone.

    It applies to the resource with the largest weight. 0.1 is ten percentage points.
    """
    load: Annotated[str, one_of("allocation", "usage")] = "allocation"
    """What a VM adds to its host's load: its allocation, or its usage as last reported."""
    weights: Annotated[Mapping[str, float], _weights] | None = attrs.field(default=None, hash=False)
    """How much each resource's evenness counts. None weighs `cpu` and `memory` equally."""
    budget: NonNegativeInt | None = None
    """The most migrations in one plan. None is any number."""
    cooldown: float | None = None
    """Seconds for which a VM that has migrated is left alone.

    None means two intervals for a plan of the timer, and zero for a plan on request.
    """
