"""Runs an object in its own process, so that its work and garbage collection never delay a key."""

import asyncio
import contextlib
import gc
import multiprocessing
import signal
import traceback
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import anyio

from vmplan.errors import VmplanError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A method and its arguments."""


class Worker(Generic[T]):
    """Calls the methods of one object, one at a time."""

    def __init__(self, run: Callable[[Call], Awaitable[Any]]) -> None:
        self._run = run
        self._lock = asyncio.Lock()

    async def call(
        self, method: Callable[Concatenate[T, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        async with self._lock:
            result: R = await self._run((method, args, kwargs))
        return result


class _Process:
    def __init__(self, make: Callable[..., object], arguments: tuple[object, ...]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def exchange(self, call: Call) -> tuple[Any, Exception | None]:
        self._pipe.send(call)
        result, error = self._pipe.recv()
        return result, error

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


@contextlib.contextmanager
def in_a_process(make: Callable[..., T], *arguments: object) -> Iterator[Worker[T]]:
    """Run `make(*arguments)` in a child process, which ends with the block or with its parent.

    Cancelling a call kills the child. The next call starts a new one.
    """
    process: _Process | None = _Process(make, arguments)

    async def run(call: Call) -> Any:
        nonlocal process
        used = process = process or _Process(make, arguments)
        try:
            result, error = await anyio.to_thread.run_sync(
                used.exchange, call, abandon_on_cancel=True
            )
        except BaseException as fault:
            process = None
            used.kill()
            if isinstance(fault, (EOFError, ConnectionError)):
                raise VmplanError("one of the console's processes was killed") from None
            raise
        if error is not None:
            raise error
        return result

    try:
        yield Worker(run)
    finally:
        if process is not None:
            process.kill()


def _serve(pipe: Connection, make: Callable[..., object], arguments: tuple[object, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(200_000)
    served = make(*arguments)
    with contextlib.suppress(EOFError, ConnectionError), asyncio.Runner() as runner:
        while True:
            runner.run(_answer(pipe, served, pipe.recv()))


async def _answer(pipe: Connection, served: object, call: Call) -> None:
    method, args, kwargs = call
    try:
        answer: tuple[object, Exception | None] = await method(served, *args, **kwargs), None
    except VmplanError as error:
        answer = None, VmplanError(str(error))
    except Exception:
        answer = None, RuntimeError(traceback.format_exc())
    pipe.send(answer)
