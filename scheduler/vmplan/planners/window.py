"""When the next cycle is due: by the window, by freed capacity or by the retry time."""

import math

import attrs

from vmplan import values


@attrs.frozen(kw_only=True)
class Window:
    """A cycle starts once `count` new requests wait, or the oldest of them is `age` seconds old."""

    count: int = 100
    age: float = 0
    retry: float = 60
    """The longest that a waiting VM goes without another try."""

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "count", values.integer(self.count, "count", least=1))
        object.__setattr__(self, "age", values.number(self.age, "age"))
        object.__setattr__(self, "retry", values.number(self.retry, "retry", positive=True))


class Cadence:
    def __init__(self, window: Window) -> None:
        self._window = window
        self.urgent = False
        """A cycle is due whatever the time."""
        self.due_at = math.inf

    def requested(self, unseen: int, now: float) -> None:
        """Take note of a new request, which makes `unseen` that no cycle has looked at."""
        self.due_at = min(self.due_at, now + self._window.age)
        self.urgent |= unseen >= self._window.count

    def begin(self) -> None:
        self.urgent, self.due_at = False, math.inf

    def left_waiting(self, now: float) -> None:
        self.due_at = min(self.due_at, now + self._window.retry)
