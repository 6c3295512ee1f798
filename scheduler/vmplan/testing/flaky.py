"""Seeded mishaps for a `FakeDriver`."""

import random
from collections import Counter
from typing import Literal

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import Action, subject

Mishap = Literal["failure", "lost_request", "lost_reply", "unknown"]


def _chance(_: object, field: "attrs.Attribute[float]", value: float) -> None:
    if values.number(value, field.name) > 1:
        raise InputError(f"{field.name} must be a chance from 0 to 1, not {value}")


@attrs.frozen(kw_only=True)
class Flaky:
    """How often a `FakeDriver` goes wrong in each way, as a chance from 0 to 1."""

    failure: float = attrs.field(default=0.0, validator=_chance)
    """The operation fails, and leaves its VM as it was."""
    lost_request: float = attrs.field(default=0.0, validator=_chance)
    """`apply` raises `ConnectionError`, and nothing has happened."""
    lost_reply: float = attrs.field(default=0.0, validator=_chance)
    """`apply` raises `ConnectionError`, but the operation has run."""
    unknown: float = attrs.field(default=0.0, validator=_chance)
    """A probe cannot tell."""
    seed: int = 0


class Dice:
    """Each VM has draws of its own, so its luck does not depend on the order of other calls."""

    def __init__(self) -> None:
        self._draws: Counter[str] = Counter()

    def strikes(self, flaky: Flaky | None, mishap: Mishap, action: Action) -> bool:
        chance: float = 0 if flaky is None else getattr(flaky, mishap)
        if flaky is None or not chance:
            return False
        series = f"{flaky.seed} {mishap} {subject(action)}"
        self._draws[series] += 1
        return random.Random(f"{series} {self._draws[series]}").random() < chance
