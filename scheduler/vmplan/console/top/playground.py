"""`vmplan demo --top`: the demo's farm under a real controller, for an operator to play with.

Its hosts are a fake driver's, and its database is a temporary file. Its times are the scenario's,
shortened, so that there is something to watch.
"""

import asyncio
import contextlib
import itertools
import logging
import tempfile
from pathlib import Path

import attrs
from anyio.abc import TaskStatus
from anyio.from_thread import start_blocking_portal

from vmplan.cluster.vm import VM
from vmplan.console import top
from vmplan.errors import ActionFailed
from vmplan.formats.scenario import Scenario, ScenarioVM
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.limits import Limits
from vmplan.runtime.controller import Controller
from vmplan.simulation.draws import Draws
from vmplan.simulation.versions import with_versions
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver

_SPEED_UP = 5
_START_TIME = 280
"""The scenario's time at the start: just before its first new image."""
_SERVICES = "registry", "cache", "db"


class _Farm(FakeDriver):
    """`flaky` fails to boot until it is parked, and then works, so that a retry has an effect."""

    def __init__(self, scenario: Scenario) -> None:
        operations = [each for each in Operation if each is not Operation.FENCE]
        super().__init__(10 / _SPEED_UP, operations=operations, can_abort=True)
        self.slow |= {guest.vm.image or "": 180 / _SPEED_UP for guest in scenario.guests}
        self.failing["flaky"] = ActionFailed("its disk is locked (simulated)", retry=False)

    async def apply(self, action: Action) -> Outcome:
        try:
            return await super().apply(action)
        finally:
            self.failing.pop(action.vm, None)


def explore(scenario: Scenario) -> None:
    top.check_usable()
    logging.getLogger("vmplan").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        database = Path(folder) / "demo.db"
        portal = stack.enter_context(start_blocking_portal())
        farm, _ = portal.start_task(play, scenario, database)
        stack.callback(farm.cancel)
        top.show(client_at(database), title="simulated farm")


async def play(scenario: Scenario, database: Path | str, *, task_status: TaskStatus[None]) -> None:
    """Request the scenario's jobs, over and over. Each ends by its `ttl`."""
    scenario, draws = with_versions(scenario), Draws(scenario.seed)
    clusters = {host.cluster for host in scenario.hosts}

    def job(guest: ScenarioVM, suffix: str = "") -> VM:
        ttl = draws.seconds(guest, "lifetime") / _SPEED_UP
        return attrs.evolve(guest.vm, id=guest.vm.id + suffix, ttl=ttl)

    jobs = sorted((g for g in scenario.guests if g.host is None), key=draws.arrival)
    async with Controller.open(database, _Farm(scenario), limits=Limits(manual=clusters)) as farm:
        await farm.add_hosts(scenario.hosts)
        for host, name in zip(scenario.hosts, _SERVICES, strict=False):
            await farm.adopt([VM(name, {"cpu": 8})], host=host.id)
        for host in scenario.hosts:
            await farm.adopt([job(g) for g in scenario.guests if g.host == host.id], host=host.id)
        await farm.request([VM("flaky", {"cpu": 2}), VM("too-large", {"cpu": 96})])
        task_status.started()
        time = float(_START_TIME)
        for lap in itertools.count():
            for guest in (guest for guest in jobs if draws.arrival(guest) >= time):
                await asyncio.sleep((draws.arrival(guest) - time) / _SPEED_UP)
                time = draws.arrival(guest)
                await farm.request([job(guest, f".{lap}" if lap else "")])
            time = 0
