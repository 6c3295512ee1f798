"""How long recent actions took. Placement uses this to weigh queues against downloads.

Each time is a median of the latest successes. The times of whole operations are read from the
history at a start. The history does not tell a boot from a download, so those times are stored.
"""

import statistics
from collections import deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

from vmplan.plan.states import DONE, ActionRecord

Kind = Literal["boot", "cold boot", "download"]
"""A deploy on a host that had the image, a deploy on one that lacked it, and a prefetch."""

DEFAULT_SECONDS = 60.0
_FIRST_BOOT = 10.0
_LEAST_SECONDS = 0.01
"""The floor of every estimate, so that a free slot always beats a busy one."""
_OPERATION_SAMPLES = 100
_IMAGE_SAMPLES = 15
"""Few samples are kept, so that a change in the network shows soon."""
_MAX_KEYS = 256
_DRIFT, _LEAST_DRIFT = 0.1, 0.5
"""A stored time is replaced once it is off by this share, and by this many seconds."""


class Estimate(NamedTuple):
    seconds: float
    samples: int
    """How many finished actions the estimate is based on. With none, it is the default."""


def key_of(kind: Kind, image: str | None = None) -> str:
    """The key in `Durations.learned` for one image, or with None for all images."""
    return f"{kind}: {image}" if image else kind


class ExpectedTimes(NamedTuple):
    """What a planner expects a boot and a download to take."""

    learned: Mapping[str, float] = {}
    prefetches: bool = False
    """Whether a download is an action of its own, and not the first part of a deploy."""
    first_guess: float = 12
    """The assumed length of a download, in boots, until one has been timed."""
    slow: Mapping[str, float] = {}
    """By image, how long its current downloads have run, if several are slower than expected."""

    def boot(self, image: str | None = None) -> float:
        seconds = self._find("boot", image)
        if seconds is None:
            seconds = min(_FIRST_BOOT, self.learned.get("cold boot", _FIRST_BOOT))
        return max(seconds, _LEAST_SECONDS)

    def download(self, image: str | None) -> float:
        if image is not None and image in self.slow:
            return self.slow[image]
        seconds = self._find("download", image) if self.prefetches else None
        if seconds is None and (cold := self._find("cold boot", image)) is not None:
            seconds = cold - self.boot(image)
        if seconds is None:
            seconds = self.first_guess * max(self.boot(), _FIRST_BOOT)
        return max(seconds, _LEAST_SECONDS)

    def timed(self, image: str) -> bool:
        """Whether this very image has been downloaded before."""
        return any(key_of(kind, image) in self.learned for kind in ("download", "cold boot"))

    def _find(self, kind: Kind, image: str | None) -> float | None:
        return self.learned.get(key_of(kind, image), self.learned.get(kind))


def time_left(expected: float, elapsed: float) -> float:
    """The expected remaining time. A late action is assumed to need as long again as it is late."""
    return max(abs(expected - elapsed), expected / 10, _LEAST_SECONDS)


class Durations:
    def __init__(self) -> None:
        self._operations: dict[str, deque[float]] = {}
        self._samples: dict[str, deque[float]] = {}
        """By `key_of`, the most recently measured last."""
        self._changed: set[str] = set()
        self._learned: Mapping[str, float] = {}

    def observe(
        self, record: ActionRecord, kind: Kind | None = None, image: str | None = None
    ) -> None:
        """Record the duration of an ended action, if it succeeded."""
        if record.state is not DONE or record.sent_at is None:
            return
        seconds, operation = record.changed_at - record.sent_at, record.action.operation
        if operation not in self._operations:
            self._operations[operation] = deque(maxlen=_OPERATION_SAMPLES)
        self._operations[operation].append(seconds)
        if kind is not None:
            self._add(kind, seconds)
            if image is not None:
                self._add(key_of(kind, image), seconds)

    def estimate(self, operation: str) -> Estimate:
        """The time from sending an operation to its success."""
        samples = self._operations.get(operation, ())
        return Estimate(statistics.median(samples) if samples else DEFAULT_SECONDS, len(samples))

    def learned(self) -> Mapping[str, float]:
        """The times of boots and downloads, by `key_of`. A change makes a new mapping."""
        drifted = {}
        for key in sorted(self._changed & self._samples.keys()):
            seconds, before = statistics.median_high(self._samples[key]), self._learned.get(key)
            if before is None or abs(seconds - before) > max(before * _DRIFT, _LEAST_DRIFT):
                drifted[key] = round(max(seconds, 0), 3)
        self._changed.clear()
        if drifted:
            times = {**self._learned, **drifted}
            self._learned = {key: times[key] for key in self._samples}
        return self._learned

    def load(self, learned: Mapping[str, float]) -> None:
        self._learned = learned
        # Count each stored time twice, so that one outlier does not outweigh it.
        self._samples = {k: deque([float(v)] * 2, _IMAGE_SAMPLES) for k, v in learned.items()}

    def _add(self, key: str, seconds: float) -> None:
        samples = self._samples[key] = self._samples.pop(key, deque(maxlen=_IMAGE_SAMPLES))
        samples.append(seconds)
        self._changed.add(key)
        if len(self._samples) > _MAX_KEYS:
            del self._samples[next(iter(self._samples))]
