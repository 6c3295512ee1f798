"""When the next cycle is due: by the window, by freed capacity or by the retry time."""

import math

from vmplan.cluster.tuning import Window

_QUICK_REPLANS = 5


class Cadence:
    def __init__(self, window: Window) -> None:
        self._window = window
        self.urgent = False
        """A cycle is due whatever the time."""
        self.due_at = math.inf
        self.began_at = -math.inf
        self.stirred = True
        """Capacity has come free, or a rule has eased, since the last cycle began."""
        self.search_at = -math.inf
        """Until then no cycle makes a long search for moves, since the last one ran out."""
        self.preempt_at = -math.inf
        """Likewise for victims, since the last search found none."""
        self._refusals = 0
        self._refused = False

    def requested(self, unseen: int, now: float) -> None:
        """Take note of a new request, which makes `unseen` that no cycle has looked at."""
        self.by(now + self._window.age)
        self.urgent |= unseen >= self._window.count

    def by(self, time: float) -> None:
        self.due_at = min(self.due_at, time)

    def begin(self, now: float) -> None:
        self.urgent, self.stirred, self.due_at, self.began_at = False, False, math.inf, now
        self._refusals, self._refused = self._refused * (self._refusals + 1), False

    def refused(self) -> None:
        """A choice was out of date. Plan again at once, unless that keeps happening."""
        self._refused = True
        self.urgent |= self._refusals < _QUICK_REPLANS
        self.by(self.began_at + 1)

    def left_waiting(self, now: float) -> None:
        self.by(now + self._window.retry)

    def see(self, time: float) -> None:
        """Have a cycle begin at some time, unless the last one began no earlier."""
        if time > self.began_at:
            self.by(time)

    def searched(self, now: float) -> None:
        self.search_at = now + self._window.retry
