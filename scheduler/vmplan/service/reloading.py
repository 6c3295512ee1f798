"""The settings that the service runs on, and their reload: all of the file, or none of it.

An owner takes them in one transaction, and keeps its lease, its driver and its open calls. A
standby takes them as a start would, and takes over with them.
"""

import asyncio
import contextlib
import logging
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

import attrs

from vmplan import values
from vmplan.drivers.backend import find_driver
from vmplan.drivers.reloading import DriverChange, InUse, ReloadingDriver, refuse_during
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import Conflict, InputError, VmplanError, at
from vmplan.formats.settings_file import ServiceSettings, read_settings
from vmplan.runtime.controller import Controller
from vmplan.runtime.driver import Driver, check_driver
from vmplan.runtime.engine import Engine, Setup
from vmplan.state.commands.alerts import Alert
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.commands.tenants import Configure
from vmplan.state.state import State
from vmplan.state.sync.hosts import mark_missing

log = logging.getLogger("vmplan")

_ALERT = "settings"
_FIXED = "database", "shard", "lease", "metrics"


async def open_driver(settings: ServiceSettings, path: Path, stack: AsyncExitStack) -> Driver:
    with at(f"{path}: driver"):
        opened = find_driver(settings.driver.name)(settings.driver.settings, path.absolute().parent)
        check_driver(driver := await stack.enter_async_context(opened))
    return driver


def setup_of(settings: ServiceSettings, path: Path, driver: Driver) -> Setup:
    with at(path):
        # This checks all of its arguments, and opens nothing until it is entered.
        return Controller.open(settings.database, driver, **settings.options()).setup


class Reloader:
    def __init__(self, path: Path, settings: ServiceSettings, setup: Setup) -> None:
        self.fault = ""
        """Why the last reload was refused, if it was."""
        self._path, self._settings, self._setup = path, settings, setup
        self._standing_by = True
        self._engine: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()

    def take_over(self) -> Setup:
        """Called once the process owns the database. Returns the setup to load it with."""
        self._standing_by = False
        return self._setup

    def started(self, engine: Engine) -> None:
        self._engine.set_result(engine)
        self._show_fault()

    async def reload_on(self, asked: asyncio.Event) -> None:
        """Reload whenever `asked` is set. Any number of requests during a reload cause one more."""
        while await asked.wait():
            asked.clear()
            await self.reload()

    async def reload(self) -> None:
        before = self._settings
        try:
            await self._reload()
        except Exception as error:
            if self._settings is before:
                self._refuse(error)
                return
            log.exception("the driver that checked the new settings did not close")
        log.info("reloaded %s", self._path)
        self.fault = ""
        self._show_fault()

    def _refuse(self, error: Exception) -> None:
        expected = isinstance(error, VmplanError)
        why = str(error) if expected else f"{self._path}: {values.fault(error)}"
        self.fault = f"not reloaded, so the old settings stay: {why}"
        log.error("%s", self.fault, exc_info=None if expected else error)
        self._show_fault()

    def _show_fault(self) -> None:
        if self._engine.done():
            # Posted, so that it outlasts an outage of the database.
            self._engine.result().writer.post(Alert(_ALERT, self.fault).run)

    async def _reload(self) -> None:
        path, driver = self._path, self._setup.driver
        settings = await run_in_thread(read_settings, path)
        with at(path):
            _check_fixed(self._settings, settings, driver)
        async with AsyncExitStack() as stack:
            fresh = driver
            if isinstance(driver, ReloadingDriver):
                fresh = await open_driver(settings, path, stack)
            setup = setup_of(settings, path, fresh)
            setup = attrs.evolve(setup, driver=driver, metrics=self._setup.metrics)
            with at(f"{path}: driver"):
                change = await stack.enter_async_context(_reloading(driver, fresh))
            with at(path):
                await self._take(settings, setup, change)

    async def _take(self, settings: ServiceSettings, setup: Setup, change: DriverChange) -> None:
        def switch() -> None:
            change.apply()
            log.setLevel(settings.log.upper())
            self._settings, self._setup = settings, setup

        if self._standing_by:
            switch()
            return
        engine = await asyncio.shield(self._engine)
        command = _Reload(_reconfigure(self._settings, settings, setup), change)
        await engine.reconfigurer.configure(command.settings, command.run, switch)
        engine.setup = setup


@attrs.frozen
class _Reload:
    settings: Reconfigure
    change: DriverChange

    def run(self, state: State, now: float) -> None:
        in_use = InUse(state)
        with at("driver"):
            for host in self.change.removed:
                if vms := in_use.vms(host, strays=True):
                    raise Conflict(
                        f"host {host} cannot be removed while it has {values.some(vms)}; "
                        "drain it first, or fence it if it is off"
                    )
                refuse_during(in_use.actions(host), f"host {host} cannot be removed")
            self.change.check(in_use)
        self.settings.run(state, now)  # The last thing that can be refused.
        for host in self.change.removed:
            mark_missing(state, host, now)


def _reloading(driver: Driver, fresh: Driver) -> AbstractAsyncContextManager[DriverChange]:
    if isinstance(driver, ReloadingDriver) and isinstance(fresh, ReloadingDriver):
        old, new = driver.fixed_settings, fresh.fixed_settings
        _refuse_changes([key for key in old if old[key] != new[key]])
        return driver.reloading(fresh)
    return contextlib.nullcontext(DriverChange())


def _check_fixed(old: ServiceSettings, new: ServiceSettings, driver: Driver) -> None:
    changed = [key for key in _FIXED if getattr(old, key) != getattr(new, key)]
    if old.driver.name != new.driver.name:
        changed.append("driver.name")
    elif old.driver != new.driver and not isinstance(driver, ReloadingDriver):
        changed.append(f"the settings of the driver {old.driver.name}")
    _refuse_changes(changed)


def _refuse_changes(changed: list[str]) -> None:
    if changed:
        raise InputError(f"{' and '.join(changed)} cannot change without a restart")


def _reconfigure(old: ServiceSettings, new: ServiceSettings, setup: Setup) -> Reconfigure:
    """The command for new settings. It gives them all, so a deleted one gets its default."""
    # Queues or quotas that the file never had were set from the console, and stay.
    queues = [] if old.queues and new.queues is None else new.queues
    quotas = [] if old.quotas and new.quotas is None else new.quotas
    return Reconfigure(
        limits=new.limits,
        window=new.window,
        tuning=new.tuning,
        policy=setup.planner.policy,
        rebalancing=new.rebalancing,
        tenancy=None if queues is None and quotas is None else Configure(queues, quotas),
        headroom=new.headroom,
        fence_after=new.fence_after or False,
        driver=setup.settings.driver,
    )
