"""Runs a driver's `watch`, and restarts it after an error, so no back end stops the service."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

import anyio

from vmplan import values
from vmplan.backoff import backoff
from vmplan.drivers.backend import WatchingDriver
from vmplan.errors import VmplanError
from vmplan.runtime.controller import Controller
from vmplan.runtime.driver import Driver

log = logging.getLogger("vmplan")

WATCH_TASK = "vmplan watch"
_SOURCE = "driver"
_LONGEST_PAUSE = 30.0
_HEALTHY_AFTER = 30.0
"""Seconds that a restarted `watch` must run before its alert and its backoff are cleared."""


@contextlib.asynccontextmanager
async def watching(
    driver: Driver, controller: Controller, timeout: Callable[[], float]
) -> AsyncIterator[None]:
    """Run `watch` during a block. Unlike a task group, wait at most `timeout()` for it to stop.

    Entered before the controller's block first awaits, it starts `watch` before any other call.
    """
    scope = anyio.CancelScope()

    async def watch() -> None:
        with scope:
            await keep_watching(driver, controller)

    task = asyncio.create_task(watch(), name=WATCH_TASK)
    try:
        yield
    finally:
        scope.cancel()
        await asyncio.wait([task], timeout=timeout())


async def keep_watching(driver: Driver, controller: Controller) -> None:
    """Run the driver's `watch`, if it has one. After an error, show an alert and run it again."""
    if not isinstance(driver, WatchingDriver):
        return
    retries, last_error = 0, None

    async def recover(after: float) -> None:
        nonlocal retries, last_error
        await anyio.sleep(after)
        retries, last_error = 0, None
        with contextlib.suppress(VmplanError):
            await controller.alert(_SOURCE, None)

    while True:
        fault = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(recover, _HEALTHY_AFTER if last_error else 0)
            try:
                await driver.watch(controller)
            except Exception as error:
                fault = _first_leaf(error)
            tasks.cancel_scope.cancel()
        if fault is None:
            return
        expected = isinstance(fault, (VmplanError, OSError))
        text = values.remark(fault) if isinstance(fault, VmplanError) else values.fault(fault)
        if text != last_error:
            log.error("the driver's watch failed: %s", text, exc_info=None if expected else fault)
        pause = backoff(retries, longest=_LONGEST_PAUSE)
        retries, last_error = retries + 1, text
        with contextlib.suppress(VmplanError):
            await controller.alert(_SOURCE, text)
        await anyio.sleep(pause)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
