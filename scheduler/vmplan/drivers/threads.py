"""Running blocking calls that may never return.

Each call gets its own daemon thread. With a thread pool, the calls to one hung host would use up
the threads that other hosts need, and the interpreter would wait for those calls at exit.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def run_in_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
    """Start `call`. The thread runs on even if the future is cancelled or the loop closes."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    # Retrieve the exception, so that asyncio does not log it when nobody awaits the future.
    future.add_done_callback(lambda _: future.cancelled() or future.exception())

    def deliver(setter: Callable[..., None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else setter(value))

    def run() -> None:
        try:
            deliver(future.set_result, call(*args, **kwargs))
        except Exception as error:
            deliver(future.set_exception, error)

    threading.Thread(target=run, name="vmplan blocking call", daemon=True).start()
    return future
