"""All that one seed consists of: the database, the fleet, the controllers and every checker."""

import asyncio
from collections.abc import Callable
from typing import Any

from tests.faults.aborts import AbortChecker
from tests.faults.amendments import Amendments
from tests.faults.calls import VMCalls
from tests.faults.cloud import Cloud
from tests.faults.dispatch import DispatchChecker
from tests.faults.drains import DrainWaits
from tests.faults.drift import Drift
from tests.faults.endings import EndingChecker
from tests.faults.failover import FailoverChecker
from tests.faults.fleet import Fleet
from tests.faults.follower import Follower
from tests.faults.gangs import GangChecker
from tests.faults.hardware import HardwareChecker
from tests.faults.headroom import HeadroomChecker
from tests.faults.history import HistoryChecker
from tests.faults.images import ImageChecker
from tests.faults.injector import FaultInjector
from tests.faults.observer import Observer
from tests.faults.poller import InventoryPoller
from tests.faults.preferences import PreferenceChecker
from tests.faults.rebalancing import RebalancingChecker
from tests.faults.recent import RecentCommits
from tests.faults.replica import ReplicaChecker
from tests.faults.reservations import GatheringChecker, IdleRoomChecker
from tests.faults.restarts import RestartChecker
from tests.faults.safety import SafetyChecker
from tests.faults.sizes import SizeChecker
from tests.faults.soft_rules import SoftRuleChecker
from tests.faults.store import Database
from tests.faults.supervisor import Supervisor
from vmplan.errors import InputError
from vmplan.state.persistence.tables import ACTIONS


class World:
    def __init__(self, injector: FaultInjector) -> None:
        self.injector = injector
        self.cloud = cloud = Cloud(injector.rng)
        self.db = db = Database(injector)
        self.fleet = fleet = Fleet(cloud, injector)
        self.supervisor = Supervisor(cloud, db, fleet, injector)
        self.drift = drift = Drift(cloud, db, fleet, injector)
        self.history = history = HistoryChecker(cloud, db, fleet, injector)
        self.endings = EndingChecker(cloud, db, drift, history, injector)
        # This comes first, since it tells the other checks which VMs are no longer wanted.
        db.after_commit.append(self.endings.committed)
        self.amendments = Amendments(cloud, db, fleet, injector)
        db.after_commit.append(self.amendments.committed)
        self.safety = SafetyChecker(cloud, db, fleet, injector)
        HardwareChecker(cloud, fleet, injector)
        self.calls = calls = VMCalls(cloud, db, fleet, self.supervisor, injector)
        self.dispatch = dispatch = DispatchChecker(cloud, db, fleet, history, injector)
        self.aborts = aborts = AbortChecker(cloud, db, fleet, injector)
        images = ImageChecker(cloud, db, fleet, injector)
        db.after_commit += [history.committed, aborts.committed, dispatch.committed]
        fleet.on_call += [dispatch.called, aborts.called, images.called]
        db.after_commit += [SizeChecker(cloud, db, fleet, injector).committed, calls.committed]
        db.after_commit.append(GangChecker(cloud, db, injector).committed)
        db.after_commit.append(ReplicaChecker(db, injector).committed)
        self.headroom = HeadroomChecker(cloud, db, fleet.drifted, injector)
        db.after_commit.append(self.headroom.committed)
        db.after_commit.append(PreferenceChecker(cloud, db, fleet.drifted, injector).committed)
        recent = RecentCommits(cloud, db, fleet.drifted)
        db.after_commit += [recent.committed, SoftRuleChecker(cloud, recent, injector).committed]
        for checker in IdleRoomChecker, GatheringChecker, RestartChecker:
            db.after_commit.append(checker(cloud, db, recent, injector).committed)
        fleet.on_start.append(calls.started)
        self.observer = Observer(fleet, drift, self.supervisor, history, injector)
        self.drains = DrainWaits(db, self.supervisor, history, injector)
        db.after_commit.append(self.drains.committed)
        self.follower = Follower(cloud, db, self.supervisor, injector)
        self.failover = FailoverChecker(cloud, db, fleet, injector)
        db.after_commit.append(self.failover.committed)
        self.rebalancing = RebalancingChecker(cloud, db, fleet, self.supervisor, injector)
        self.poller = InventoryPoller(
            cloud, db, fleet, self.drift, self.supervisor, history, self.safety, injector
        )
        self.wanted: list[str] = []
        self.tasks: list[asyncio.Task[None]] = []
        """The activities that must have ended before the fleet can settle."""

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for something, but only for a while."""
        for _ in range(10):
            if not condition():
                await self.injector.sleep(0, 2)

    async def ask(self, kind: str, argument: Any, **arguments: Any) -> bool:
        """Run a command, by a call or through the console's queue. False if it is refused."""
        self.log_call(kind, argument)
        if self.injector.maybe(0.25):
            return await self.command(kind, **arguments)
        try:
            await self.supervisor.call_until_answered(
                lambda controller: getattr(controller, kind)(argument)
            )
        except InputError as error:
            self.injector.log(f"{kind} is refused: {error}")
            return False
        return True

    async def command(self, kind: str, **arguments: Any) -> bool:
        self.injector.counts["console command"] += 1
        answer = await self.db.command(kind, arguments)
        self.injector.log(f"console {kind}: {answer.get('message') or answer.get('error')}")
        return bool(answer["ok"])

    def log_call(self, kind: str, what: object) -> None:
        self.injector.counts["end of a pause" if kind == "resume" else kind] += 1
        self.injector.log(f"user: {kind} {what}")

    async def abort(self, key: int) -> None:
        self.aborts.asked.add(key)
        if row := self.db.row(ACTIONS, key):
            self.cloud.stopped.add(row["vm"])
        if await self.ask("abort", key, action=key):
            self.safety.promise(
                f"#{key}",
                f"the abort of #{key}",
                lambda: self.db.row(ACTIONS, key).get("aborting", True),
            )
        elif (row := self.db.row(ACTIONS, key)) and self.cloud.aborts(row["operation"]):
            self.injector.fail(f"the abort of #{key} is refused, although it is open")

    async def sync(self) -> None:
        await self.poller.take()


class Actor:
    """Somebody who acts on the world. It has short names for the parts that all of them need."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.cloud = world.cloud
        self.db = world.db
        self.fleet = world.fleet
        self.supervisor = world.supervisor
        self.injector = world.injector
        self.rng = world.injector.rng
