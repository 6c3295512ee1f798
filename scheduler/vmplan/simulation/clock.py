"""An event loop on a virtual clock: whenever nothing is runnable, time jumps to the next timer.

Work meant for a thread runs inline and takes no time, so a run is the same every time. Threads
that the loop does not start, such as SQLite's, would be taken for idleness: use the memory store.
"""

import asyncio
import math
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

RESOLUTION = 1e-6
"""A timer this near is due. The system's nanosecond is lost in a float after 100 days."""


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0
    lull: asyncio.Event | None = None
    """Set, in place of a jump, once nothing is runnable."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0 and self.lull is not None:
            self.lull.set()
            self.lull = None
        elif timeout is None:
            raise RuntimeError("every task waits, and no timer is set to wake any of them")
        else:
            self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._time = _JumpingSelector()
        super().__init__(self._time)
        self._clock_resolution = RESOLUTION

    def time(self) -> float:
        return self._time.now

    async def lull(self) -> None:
        self._time.lull = self._time.lull or asyncio.Event()
        await self._time.lull.wait()

    def run_in_executor(
        self, executor: object, func: Callable[..., T], *args: object
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def run_virtual(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, on a virtual clock that starts at zero."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


def now() -> float:
    """The running loop's time, without the dust that sums of floats gather."""
    return round(asyncio.get_running_loop().time(), 6)


async def lull() -> None:
    """Let all else that happens at this instant happen first."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, VirtualLoop)
    await loop.lull()


def next_beat(period: float, earliest: float = 0) -> float:
    """When a timer that has run since time zero next beats, at `earliest` or later."""
    beat = math.ceil(max(earliest - RESOLUTION, now() + 2 * RESOLUTION) / period)
    return round(beat * period, 6)
