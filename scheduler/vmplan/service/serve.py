"""The service, from its settings file to its stop.

A stop finishes the current commit. Operations in flight keep running on the hosts, after a stop or
a kill, and the next start adopts them.
"""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path

import attrs

from vmplan.errors import at
from vmplan.formats.settings_file import ServiceSettings, read_settings
from vmplan.runtime.controller import Controller
from vmplan.runtime.engine import need_prometheus, running
from vmplan.runtime.invocation import CALL_TASK
from vmplan.service.logs import logging_at
from vmplan.service.reloading import Reloader, open_driver, setup_of
from vmplan.service.watching import WATCH_TASK, watching

log = logging.getLogger("vmplan")

_SIGNALS = signal.SIGTERM, signal.SIGINT


async def check(path: Path) -> None:
    """Raise what a start would raise for these settings. The database is not opened."""
    settings = _settings(path)
    async with AsyncExitStack() as stack:
        setup_of(settings, path, await open_driver(settings, path, stack))


async def serve(path: Path) -> None:
    """Run until SIGTERM or SIGINT; a second one ends the process at once. Reload on SIGHUP."""
    with _hangups() as hangup:
        await _serve(_settings(path), path, hangup)


@contextlib.contextmanager
def _hangups() -> Iterator[asyncio.Event]:
    """Yield an event that each SIGHUP sets, and restore the previous handler afterwards.

    `loop.add_signal_handler` would restore the default instead, which ends the process.
    """
    loop, hangup = asyncio.get_running_loop(), asyncio.Event()
    before = signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(hangup.set))
    signal.siginterrupt(signal.SIGHUP, False)
    try:
        yield hangup
    finally:
        signal.signal(signal.SIGHUP, before)


async def _serve(settings: ServiceSettings, path: Path, hangup: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    with logging_at(settings.log):
        # One plain cancellation, so that a driver can await its own clean-up.
        task = asyncio.create_task(_run(settings, path, hangup), name="vmplan service")

        def stop(number: signal.Signals) -> None:
            log.info("stopping on %s", number.name)
            for each in _SIGNALS:
                loop.remove_signal_handler(each)
                signal.signal(each, signal.SIG_DFL)
            task.cancel()

        for number in _SIGNALS:
            loop.add_signal_handler(number, stop, number)
        await asyncio.wait([task])
        if any(left.get_name() in (CALL_TASK, WATCH_TASK) for left in asyncio.all_tasks()):
            # asyncio would wait for these tasks for ever.
            fault = None if task.cancelled() else task.exception()
            log.error("ending at once, because the driver ignores cancellation", exc_info=fault)
            os._exit(1)
        if not task.cancelled():
            task.result()
        log.info("stopped; the next start adopts what is still in flight")


def _settings(path: Path) -> ServiceSettings:
    settings = read_settings(path)
    if settings.metrics is not None:
        with at(path):
            need_prometheus()
    return settings


async def _run(settings: ServiceSettings, path: Path, hangup: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        endpoints = None
        if settings.metrics is not None:
            from vmplan.service.endpoints import listening

            endpoints = await stack.enter_async_context(listening(settings.metrics))
        driver = await open_driver(settings, path, stack)
        setup = setup_of(settings, path, driver)
        setup = attrs.evolve(setup, metrics=endpoints.registry if endpoints else None)
        reloader = Reloader(path, settings, setup)
        if endpoints is not None:
            endpoints.reload_failed.set_function(lambda: bool(reloader.fault))
        reloads = asyncio.create_task(reloader.reload_on(hangup), name="vmplan reloads")
        stack.push_async_callback(asyncio.wait, [reloads])
        stack.callback(reloads.cancel)
        if settings.standby:
            log.info("standing by until the database is free")
        async with running(setup, reloader.take_over) as engine:
            controller = Controller(engine)
            reloader.started(engine)
            if endpoints is not None:
                endpoints.engine = engine
            counts = controller.status().counts
            log.info(
                "running with the %s driver; hosts: %d, actions in flight: %d",
                settings.driver.name,
                counts["hosts"],
                counts["actions_applying"],
            )
            async with watching(
                driver, controller, lambda: engine.writer.settings.limits.probe_timeout
            ):
                try:
                    end = await engine.ended()
                finally:
                    reloads.cancel()
        raise end
