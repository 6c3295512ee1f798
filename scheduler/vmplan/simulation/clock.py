"""An event loop on a virtual clock: whenever nothing is runnable, time jumps to the next timer.

Work meant for a thread runs inline and takes no time, so that every run is the same. Threads
that the loop does not start, such as SQLite's, would be taken for idleness: use the memory store.
"""

import asyncio
import math
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

RESOLUTION = 1e-6
"""A timer this near counts as due. asyncio's 1 ns is below a float's precision after 100 days."""


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0
    idle: asyncio.Event | None = None
    """While `until_idle` waits: the event to set once nothing is runnable, before time jumps."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0 and self.idle is not None:
            self.idle.set()
            self.idle = None
        elif timeout is None:
            raise RuntimeError("every task waits, and no timer is set to wake any of them")
        else:
            self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, selector: JumpingSelector | None = None) -> None:
        self._time = JumpingSelector() if selector is None else selector
        super().__init__(self._time)
        self._clock_resolution = RESOLUTION

    def time(self) -> float:
        return self._time.now

    async def until_idle(self) -> None:
        self._time.idle = self._time.idle or asyncio.Event()
        await self._time.idle.wait()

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
    results: list[T] = []

    async def keep_result() -> None:
        # A `Runner` takes the repr of its task's result, which is slow for a large one.
        results.append(await main)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(keep_result())
    return results[0]


def now() -> float:
    """The running loop's time, rounded so that floating-point errors do not show."""
    return round(asyncio.get_running_loop().time(), 6)


async def until_idle() -> None:
    """Wait until everything else that is due at this instant has run."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, VirtualLoop)
    await loop.until_idle()


def next_tick(period: float, earliest: float = 0) -> float:
    """When a periodic timer that started at time zero next fires, at `earliest` or later."""
    tick = math.ceil(max(earliest - RESOLUTION, now() + 2 * RESOLUTION) / period)
    return round(tick * period, 6)
