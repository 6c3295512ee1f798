"""When and how clusters are rebalanced. A `Rebalancing` that exists is valid."""

from collections.abc import Mapping

import attrs

from vmplan import values
from vmplan.errors import InputError

_WORDS = {
    "mode": ("manual", "recommend", "automatic"),
    "goal": ("spread", "pack"),
    "load": ("allocation", "usage"),
}


@attrs.frozen(kw_only=True)
class Rebalancing:
    mode: str = "manual"
    """Manual: only on request. Recommend: on a timer too, and plans await approval. Automatic."""
    interval: float = 300
    goal: str | None = None
    """Spread or pack. None follows the policy, and is spread under a scorer."""
    tolerance: float = 0.1
    """The difference in load between two hosts that `spread` leaves alone."""
    load: str = "allocation"
    """What a VM adds to its host's load: its allocation, or its usage as last reported."""
    weights: Mapping[str, float] | None = attrs.field(default=None, hash=False)
    """Each resource's part in a host's load. None weighs `cpu` and `memory` equally."""
    budget: int | None = None
    """The most migrations in one plan."""
    cooldown: float | None = None
    """How long a VM stays after a migration. None: two intervals, and no time on request."""

    def __attrs_post_init__(self) -> None:
        checked: dict[str, object] = {}
        for key, words in _WORDS.items():
            if (given := getattr(self, key)) is not None or key != "goal":
                checked[key] = word = given.strip().lower() if isinstance(given, str) else ""
                if word not in words:
                    shown = values.shown(given)
                    raise InputError(f"{key} must be one of {', '.join(words)}, not {shown}")
        checked["interval"] = values.number(self.interval, "interval", positive=True)
        checked["tolerance"] = tolerance = values.number(self.tolerance, "tolerance")
        if tolerance >= 1:
            raise InputError(f"tolerance must be below 1 (0.1 is ten points), not {tolerance:g}")
        if self.weights is not None:
            checked["weights"] = weights = values.mapping(self.weights, "weights", values.number)
            if not any(weights.values()):
                raise InputError("weights must give some resource a weight above zero")
        if self.budget is not None:
            checked["budget"] = values.integer(self.budget, "budget", least=0)
        if self.cooldown is not None:
            checked["cooldown"] = values.number(self.cooldown, "cooldown")
        for key, value in checked.items():
            object.__setattr__(self, key, value)
