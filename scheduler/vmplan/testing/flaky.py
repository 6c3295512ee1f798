"""Seeded random faults for a `FakeDriver`."""

import random
from collections import Counter
from typing import Literal

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import Action, subject

FaultKind = Literal["failure", "lost_request", "lost_reply", "unknown"]


def _chance(_: object, field: "attrs.Attribute[float]", value: float) -> None:
    if values.number(value, field.name) > 1:
        raise InputError(f"{field.name} must be a chance from 0 to 1, not {value}")


@attrs.frozen(kw_only=True)
class Flaky:
    """Random faults for a `FakeDriver`. Each field but `seed` is a probability from 0 to 1."""

    failure: float = attrs.field(default=0.0, validator=_chance)
    """The operation fails, and leaves its VM as it was."""
    lost_request: float = attrs.field(default=0.0, validator=_chance)
    """`apply` raises `ConnectionError`, and nothing has happened."""
    lost_reply: float = attrs.field(default=0.0, validator=_chance)
    """`apply` raises `ConnectionError`, but the operation has run."""
    unknown: float = attrs.field(default=0.0, validator=_chance)
    """`probe` returns `Outcome.UNKNOWN`."""
    seed: int = 0
    """The same seed gives each VM the same faults."""


class RandomFaults:
    """Draws separately for each VM, so that its faults do not depend on calls for other VMs."""

    def __init__(self) -> None:
        self._draws: Counter[str] = Counter()

    def occurs(self, flaky: Flaky | None, kind: FaultKind, action: Action) -> bool:
        if flaky is None:
            return False
        chance: float = getattr(flaky, kind)
        if not chance:
            return False
        series = f"{flaky.seed} {kind} {subject(action)}"
        self._draws[series] += 1
        return random.Random(f"{series} {self._draws[series]}").random() < chance
