"""The one place that learns when there is work for the scheduler.

Two things wake it. An *event* is reported with `wake`, by the code that changes the state: room
came free, a host changed, a limit eased. A *timer* is set with `set_timer`, and `state/timers.py`
says what happens when it fires. From those, `state/triggers.py` decides when the next cycle starts,
and the `Backlog` decides which waiting VMs that cycle tries.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from enum import Enum, IntEnum, auto

from vmplan.cluster.tuning import Window
from vmplan.plan.deadlines import Deadlines

_QUICK_REPLANS = 5


class Wake(Enum):
    """Why a cycle might now decide something that the last one could not."""

    ROOM = auto()
    """Room or a reservation came free. The subject is the host."""
    AFFINITY = auto()
    """A VM left a host. The subject is the pattern or group name of one of its affinity terms."""
    LIMIT = auto()
    """A queue's or a user's usage fell. The subject is the account's key."""
    HOSTS_OR_QUEUES = auto()
    """A host's description or schedulability changed, or the queues did. It wakes every VM."""
    PROGRESS = auto()
    """Something else moved on: an action ended, a VM was described anew, a gang is whole."""
    RETRY = auto()
    """A VM's backoff or reservation ended."""
    REFUSED = auto()
    """The last cycle planned on room that it did not get. It wakes every VM."""
    SAFETY_NET = auto()
    """The window's `retry` has passed. It wakes every VM."""
    NOW = auto()
    """A cycle is wanted at once, whether or not a VM waits."""


Wakeup = tuple[Wake, Hashable]
"""A reason, and the subject that it concerns."""


class Timer(IntEnum):
    """Each kind of timer is set at most once for a subject."""

    TERMINATE = auto()
    """A released or evicted VM is due to be terminated."""
    RETRY = auto()
    """A VM's backoff or reservation ends."""
    EXPIRE = auto()
    """A VM's deadline or its time to live ends."""
    RESTART = auto()
    """A VM that has crashed is due to be started."""
    HOST_REST = auto()
    """A host that was set aside is tried again."""
    APPLICATION = auto()
    """An application's state or gang times out."""
    FAILOVER = auto()
    """A lost host may be due for a fence. One timer, with no subject, serves all hosts."""


class Wakeups:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.urgent = False
        """A cycle is due at once."""
        self.due_at = math.inf
        """Otherwise, when the next cycle is due."""
        self.began_at = -math.inf
        """When the last cycle began."""
        self.events: set[Wakeup] = set()
        """What has happened since then."""
        self.retry_at = math.inf
        """The first cycle from this time on tries all that is left undone, come what may."""
        self.search_at = -math.inf
        """No cycle makes a long search for moves before this time, since the last one gave up."""
        self.preempt_at = -math.inf
        """The same for a search for victims."""
        self.survey_at = -math.inf
        """The same for a search for room to reserve."""
        self._timers: Deadlines[tuple[int, str]] = Deadlines()
        self._new_reasons: set[Wake] = set()
        self._refused_cycles = 0
        self._idle_cycles = 0
        """How many cycles in a row have started no action, but have woken the next by a note."""
        self._woke_next = self._acted = False

    def wake(self, reason: Wake, subject: Hashable = None) -> None:
        if reason is Wake.NOW:
            self.urgent = True
            return
        self.events.add((reason, subject))
        if reason is Wake.REFUSED:
            # Plan again at once. If that keeps going wrong, wait a second between tries.
            self.urgent |= self._refused_cycles < _QUICK_REPLANS
            self.cycle_by(self.began_at + 1)
        else:
            self._new_reasons.add(reason)

    @contextlib.contextmanager
    def applying(self, *, actions: bool) -> Iterator[None]:
        """Apply a cycle's decisions in here. If cycles only wake each other, they slow down."""
        earlier, self._new_reasons = self._new_reasons, set()
        yield
        self._acted |= actions
        self._woke_next |= bool(self._new_reasons)
        if self._new_reasons and self._spinning:
            self._new_reasons.clear()
            self.cycle_by(self.began_at + 1)
        self._new_reasons |= earlier

    def revisit(self, time: float, now: float) -> None:
        """Schedule the cycle that a planner asks for. Asking for one at once is a wake-up."""
        if time <= now:
            self._woke_next = True
            if self._spinning:
                time = self.began_at + 1
        self.cycle_by(time)

    @property
    def _spinning(self) -> bool:
        return not self._acted and self._idle_cycles >= _QUICK_REPLANS

    def take_reasons(self, *, keep_subjects: bool) -> set[Wake]:
        """The reasons since the last call. Subjects matter only while VMs wait, and can pile up."""
        reasons = self._new_reasons
        if reasons:
            self._new_reasons = set()
            if not keep_subjects:
                self.events = {(reason, None) for reason, _ in self.events}
        return reasons

    def requested(self, unseen: int, now: float) -> None:
        """Note new requests. `unseen` is how many no cycle has looked at yet."""
        self.cycle_by(now + self.window.age)
        self.urgent |= unseen >= self.window.count or not self.window.age

    def cycle_by(self, time: float) -> None:
        """Schedule a cycle for `time`, unless one is due earlier. Any cycle clears this."""
        self.due_at = min(self.due_at, time)

    def begin_cycle(self, now: float) -> set[Wakeup]:
        """Returns the events since the last cycle began."""
        events, self.events = self.events, set()
        self.urgent, self.due_at, self.began_at = False, math.inf, now
        self._new_reasons.clear()
        if now >= self.retry_at:
            events.add((Wake.SAFETY_NET, None))
        self._refused_cycles = self._refused_cycles + 1 if (Wake.REFUSED, None) in events else 0
        idle, self._woke_next, self._acted = self._woke_next and not self._acted, False, False
        self._idle_cycles = self._idle_cycles + 1 if idle else 0
        return events

    def set_timer(self, timer: Timer, subject: str, time: float) -> None:
        self._timers.set((timer.value, subject), time)  # The collector skips plain tuples.

    def clear_timer(self, timer: Timer, subject: str) -> None:
        self._timers.clear((timer, subject))

    def change_timers(
        self, subject: str, old: Mapping[Timer, float], new: Mapping[Timer, float]
    ) -> None:
        """Set and clear a subject's timers. One whose time is the same does not fire again."""
        for timer in old.keys() - new.keys():
            self.clear_timer(timer, subject)
        for timer, time in new.items() - old.items():
            self.set_timer(timer, subject, time)

    def due_timers(self, now: float) -> Iterator[tuple[Timer, str]]:
        """Remove and yield the timers whose time has come, earliest first."""
        for timer, subject in self._timers.due(now):
            yield Timer(timer), subject

    def count_due(self, now: float, enough: int) -> int:
        return self._timers.count_due(now, enough)

    def subjects(self, kind: Timer) -> list[str]:
        """Those for which a kind of timer is set."""
        return [subject for (timer, subject), _ in self._timers.items() if timer == kind]

    def next_timer(self, *kinds: Timer) -> float:
        """When the next timer fires. With `kinds`, the next of those kinds."""
        if not kinds:
            return self._timers.first()
        times = (time for (timer, _), time in self._timers.items() if timer in kinds)
        return min(times, default=math.inf)
