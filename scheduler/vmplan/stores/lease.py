"""The owner's view of its lease on the database, which expires before the server's view.

The server counts a lease from when it receives the request. The owner counts from before it sent
the request, and trusts only part of the length. So the two clocks need not show the same time: they
only have to run at roughly the same rate.
"""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable

TRUSTED = 0.9
"""The fraction of a lease's length that the owner relies on."""

# Unlike the loop's clock, this one keeps counting while the machine is suspended.
uptime: Callable[[], float] = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    if hasattr(time, "CLOCK_BOOTTIME")
    else time.monotonic
)


class Lease:
    """A lease that was never extended does not expire, which suits a store guarded by a lock."""

    def __init__(self, seconds: float = math.inf, clock: Callable[[], float] = uptime) -> None:
        self.seconds = seconds
        self.clock = clock
        self.lost = False
        self.on_lapse: Callable[[], None] = lambda: None
        """Called when the lease expires, and again if another process then takes over."""
        self._until = math.inf
        self._server_ahead: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._extended = asyncio.Event()

    @property
    def held(self) -> bool:
        return self.clock() < self._until

    def server_time(self) -> float | None:
        """What the database's own clock reads, if it has one."""
        return None if self._server_ahead is None else self.clock() + self._server_ahead

    def note_server_time(self, reading: float) -> None:
        self._server_ahead = reading - self.clock()

    async def regained(self) -> None:
        while not self.held:
            await self._extended.wait()

    def extend(self, asked_at: float) -> None:
        length = self.seconds * TRUSTED
        until = asked_at + length
        # After an expiry, a late renewal counts only if it leaves time for the next renewal.
        # Otherwise driver calls would start, only to be cancelled.
        if until - self.clock() <= (0 if self.held else length / 2):
            self._until = min(self._until, until)
            return
        self.end()
        self._until = until
        # Unlike a task, a timer fires before any sleeping task wakes in a resumed process.
        self._timer = asyncio.get_running_loop().call_later(self._until - self.clock(), self._lapse)
        self._extended.set()
        self._extended = asyncio.Event()

    def lose(self) -> None:
        """Another process has become the owner."""
        if not self.lost:
            self.lost = True
            self._lapse()

    def end(self) -> None:
        self._until = -math.inf
        if self._timer is not None:
            self._timer.cancel()

    def _lapse(self) -> None:
        self.end()
        self.on_lapse()


@runtime_checkable
class Leased(Protocol):
    """A store that is owned under a lease, rather than for as long as a process lives."""

    lease: Lease
