"""A controller that runs a loopback oned's cloud, with every pause cut short."""

import asyncio
import contextlib

from tests.drivers.opennebula.controller.loopback_oned import LoopbackOned
from vmplan import Controller, Window
from vmplan.drivers.opennebula.backend import open_driver
from vmplan.drivers.opennebula.controller import sender, watch
from vmplan.state import triggers


def quick_oned(folder, monkeypatch, **settings):
    monkeypatch.setenv("ONE_LOCATION", str(folder))
    monkeypatch.setattr(watch, "_SPOOL_INTERVAL", 0.02)
    monkeypatch.setattr(sender, "_QUICK_POLLS", (0, 0, 0))
    monkeypatch.setattr(sender, "START_TIMEOUT", 600)
    monkeypatch.setattr(triggers, "_RECHECK_DELAY", 0.02)
    return LoopbackOned(folder, **settings)


@contextlib.asynccontextmanager
async def controlling(oned, interval=0.05, retry=0.1, **settings):
    folder = oned.spool.parent
    window = Window(count=1, retry=retry)
    async with (
        oned.serving() as served,
        open_driver(served | {"interval": interval}, folder) as driver,
        Controller.open(
            folder / "state.db", driver, window=window, tick=0.05, **settings
        ) as controller,
    ):
        watch = asyncio.create_task(driver.watch(controller))
        try:
            yield controller
        finally:
            watch.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watch


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.02)


async def polls(oned, count=2):
    """Wait for a whole look that began after this call, and for what it found to be taken in."""
    before = len(oned.sent("hostpool.info"))
    await until(lambda: len(oned.sent("hostpool.info")) >= before + count)


def runs(controller, *vms):
    return all(
        controller.vm(str(vm.id)) and controller.explain(str(vm.id)).state == "running"
        for vm in vms
    )


def alerts(controller):
    return str(controller.status().alerts)
