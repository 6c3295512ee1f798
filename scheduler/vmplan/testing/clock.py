"""Runs an embedder's test on the simulator's virtual clock.

A controller takes its time from the loop, also across restarts. The clock stands still while
SQLite's thread works. Real I/O is refused, and a test that would hang fails where it waits.
"""

import asyncio
import math
import selectors
import sys
import time
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

from vmplan import values
from vmplan.errors import InputError
from vmplan.simulation.clock import JumpingSelector, VirtualLoop

T = TypeVar("T")


def run_virtual(main: Coroutine[Any, Any, T], *, timeout: float | None = 60) -> T:
    """Run a coroutine on a virtual clock, and return its result, as `asyncio.run` does.

    Whenever every task waits, the clock jumps to the next timer. `asyncio.sleep`, timeouts, and any
    controller or executor follow that clock; `time.time()` does not.

    `timeout` limits the seconds of processor time, and None means no limit. That is what ends a
    test that waits in vain on a controller, since a controller always has a timer.

    Raises `RuntimeError` at the timeout, if every task waits and there is no timer, or if the test
    uses a socket or a subprocess.
    """
    if not asyncio.iscoroutine(main):
        raise InputError(f"run_virtual takes a coroutine, as main() is, not {values.shown(main)}")
    try:
        selector = _Selector(math.inf if timeout is None else values.number(timeout, "timeout"))
        with asyncio.Runner(loop_factory=lambda: _Loop(selector)) as runner:
            return runner.run(selector.guard(main))
    finally:
        main.close()


class _Selector(JumpingSelector):
    def __init__(self, timeout: float) -> None:
        super().__init__()
        self.sqlite_jobs: set[asyncio.Future[Any]] = set()
        """The jobs that SQLite's threads have not finished yet."""
        self._timeout = timeout
        self._give_up_at = time.thread_time() + timeout
        self._main: asyncio.Task[Any] | None = None
        self._why_stuck = ""

    async def guard(self, main: Coroutine[Any, Any, T]) -> T:
        self._main = asyncio.current_task()
        try:
            return await main
        except asyncio.CancelledError as cancelled:
            if self._why_stuck:
                raise RuntimeError(self._why_stuck) from cancelled
            raise

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0 and self.sqlite_jobs:
            return selectors.DefaultSelector.select(self)  # A thread's answer wakes the loop.
        if timeout is None:
            self._give_up("deadlock: every task waits, and no timer is set to wake any of them")
        elif time.thread_time() > self._give_up_at:
            self._give_up(
                f"the test has not ended after {values.span(self.now)} on the virtual clock, which "
                f"took {self._timeout:g}s; if it is not stuck, give run_virtual a longer timeout"
            )
        else:
            return super().select(timeout)
        return []

    def _give_up(self, why: str) -> None:
        """Cancel the test, so that its traceback shows where it waits, and its clean-up runs."""
        self._give_up_at = time.thread_time() + max(self._timeout, 1)
        if self._why_stuck or self._main is None or not self._main.cancel():
            raise RuntimeError(self._why_stuck or why)
        self._why_stuck = why


class _Loop(VirtualLoop):
    def __init__(self, selector: _Selector) -> None:
        super().__init__(selector)
        self._sqlite_jobs = selector.sqlite_jobs
        self._began = math.floor(time.time())  # Whole, so that every run rounds alike.
        self._last_reading = 0.0

    def wall_time(self) -> float:
        """What a controller reads in place of the machine's clocks.

        No two readings are equal, or `sync` could not tell an inventory to be newer than an action.
        """
        earliest = math.nextafter(self._last_reading, math.inf)
        self._last_reading = max(self._began + self.time(), earliest)
        return self._last_reading

    def create_future(self) -> asyncio.Future[Any]:
        future = super().create_future()
        # aiosqlite makes one for each job of its thread, and shows in no other way that it is busy.
        if sys._getframe(1).f_globals.get("__name__") == "aiosqlite.core":
            self._sqlite_jobs.add(future)
            future.add_done_callback(self._sqlite_jobs.discard)
        return future

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise RuntimeError(
            "sockets and subprocesses do not follow the virtual clock; under run_virtual, use a "
            'fake driver, and ":memory:", a MemoryStore or a SQLite path'
        )

    add_reader = add_writer = _refuse  # type: ignore[assignment]
    sock_connect = create_server = create_unix_server = _refuse
    subprocess_exec = subprocess_shell = _refuse
