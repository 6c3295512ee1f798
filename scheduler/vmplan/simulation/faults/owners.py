"""The controller's processes. A new one starts whenever the lease is free.

One that is deposed is not told so from outside: it goes on taking calls for a while.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import attrs

from vmplan.errors import Closed, StoreError
from vmplan.plan.action import Outcome
from vmplan.runtime.controller import Controller
from vmplan.simulation.faults.cloud import Cloud
from vmplan.simulation.faults.disk import LEASE, Disk, Link
from vmplan.simulation.faults.fleet import Fleet
from vmplan.simulation.faults.weather import Weather
from vmplan.simulation.faults.wire import Wire
from vmplan.state.persistence.tables import ACTIONS
from vmplan.state.queries.recount import mismatches

T = TypeVar("T")


class Unanswered(Exception):
    """A call that may or may not have taken effect."""


@attrs.define(eq=False)
class Process:
    number: int
    link: Link
    task: asyncio.Task[None] = attrs.field(init=False)


class Owners:
    def __init__(self, cloud: Cloud, disk: Disk, fleet: Fleet, weather: Weather) -> None:
        self.serving: dict[Process, Controller] = {}
        self._all: list[Process] = []
        self._cloud = cloud
        self._disk = disk
        self._fleet = fleet
        self._weather = weather

    async def supervise(self) -> None:
        while True:
            if self._disk.free:
                for old in self.serving:
                    self._weather.tally["owner deposed"] += 1
                    asyncio.get_running_loop().call_later(4 * LEASE, old.task.cancel)
                self._all.append(
                    process := Process(len(self._all) + 1, Link(self._disk, self._weather))
                )
                process.task = self._weather.spawn(self._live(process))
            await self._weather.pause(0.1, LEASE)

    def kill(self) -> None:
        for process in self._all:
            process.link.dead = True

    async def call(self, call: Callable[[Controller], Awaitable[T]]) -> T:
        """One try, on any process that takes calls."""
        if not self.serving:
            raise Unanswered
        process = self._weather.random.choice(list(self.serving))
        try:
            return await call(self.serving[process])
        except (StoreError, Closed):
            raise Unanswered from None
        finally:
            if process.link.dead and not self._weather.verdict.done():
                raise Unanswered

    async def insist(self, call: Callable[[Controller], Awaitable[T]]) -> T:
        while True:
            try:
                return await self.call(call)
            except Unanswered:
                await self._weather.pause(0.5, 3)

    async def _report(self, action_id: int, outcome: Outcome) -> None:
        self._weather.note(f"report of #{action_id}: {outcome}")
        with contextlib.suppress(Unanswered):
            await self.call(lambda controller: controller.report(action_id, outcome))
            if outcome is not Outcome.RUNNING and self._disk.row(ACTIONS, action_id):
                self._weather.fail(f"acknowledged but lost: the result of #{action_id}")

    async def _live(self, process: Process) -> None:
        weather, link = self._weather, process.link

        def crashed() -> None:
            self.serving.pop(process, None)
            process.task.cancel()

        link.on_crash = crashed
        weather.note(f"process {process.number} starts")
        wire = Wire(self._fleet, link, weather, self._report)
        opening = Controller.open(link, wire, clock=weather.clock, **self._cloud.settings)
        # A start fails if its first read or commit does.
        with contextlib.suppress(StoreError):
            async with opening as controller:
                link.before_commit = lambda: self._recount(controller)
                self.serving[process] = controller
                try:
                    await _until_closed(controller)
                finally:
                    self.serving.pop(process, None)
                    weather.note(f"process {process.number} ends")

    def _recount(self, controller: Controller) -> None:
        for mismatch in mismatches(controller._writer.state):
            self._weather.fail(f"the books do not add up: {mismatch}")


async def _until_closed(controller: Controller) -> None:
    """A controller closes by itself only on a fault of its own, which leaving its block raises."""
    with contextlib.suppress(Closed):
        async for _ in controller.events():
            pass
