"""Blocking calls that may never return.

Each has a daemon thread of its own. In a pool, the calls to one hung host would take the threads of
all the others, and the interpreter would wait for them at its exit.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def detached(call: Callable[[], T]) -> asyncio.Future[T]:
    """Start a call. It goes on to its end, whatever becomes of the future and of the loop."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    # An error that comes after everyone has stopped waiting is no news.
    future.add_done_callback(lambda _: future.cancelled() or future.exception())

    def deliver(setter: Callable[..., None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else setter(value))

    def run() -> None:
        try:
            deliver(future.set_result, call())
        except Exception as error:
            deliver(future.set_exception, error)

    threading.Thread(target=run, name="vmplan blocking call", daemon=True).start()
    return future
