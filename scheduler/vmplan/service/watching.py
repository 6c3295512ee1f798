"""Runs a driver's `watch`, and restarts it after an error, so no back end stops the service."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import anyio

from vmplan import values
from vmplan.backoff import backoff
from vmplan.drivers.backend import WatchingDriver
from vmplan.errors import VmplanError
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.controller import Controller
from vmplan.runtime.driver import Driver, can_probe, operations_of

log = logging.getLogger("vmplan")

T = TypeVar("T")

WATCH_TASK = "vmplan watch"
_SOURCE = "driver"
_LONGEST_PAUSE = 30.0
_HEALTHY_AFTER = 30.0
"""Seconds that a restarted `watch` must run before its alert and its backoff are cleared."""


class Gate:
    """Delays a driver's calls until `opened`, since a controller sends before `watch` starts."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.opened = anyio.Event()
        self.no_fence = getattr(driver, "no_fence", "")
        self.can_probe = can_probe(driver)
        self.operations = operations_of(driver)
        for name in ("probe", "abort", "progress"):
            if (call := getattr(driver, name, None)) is not None:
                setattr(self, name, functools.partial(self._once_opened, call))

    async def apply(self, action: Action) -> Outcome:
        return await self._once_opened(self._driver.apply, action)

    async def _once_opened(self, call: Callable[[Action], Awaitable[T]], action: Action) -> T:
        await self.opened.wait()
        return await call(action)


@contextlib.asynccontextmanager
async def watching(
    driver: Driver, controller: Controller, gate: Gate, timeout: float
) -> AsyncIterator[None]:
    """Run `watch` during a block. Unlike a task group, wait at most `timeout` for it to stop."""
    scope = anyio.CancelScope()

    async def watch() -> None:
        with scope:
            await keep_watching(driver, controller, gate)

    task = asyncio.create_task(watch(), name=WATCH_TASK)
    try:
        yield
    finally:
        scope.cancel()
        await asyncio.wait([task], timeout=timeout)


async def keep_watching(driver: Driver, controller: Controller, gate: Gate) -> None:
    gate.opened.set()  # The delayed calls run only once `watch` reaches an await.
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
