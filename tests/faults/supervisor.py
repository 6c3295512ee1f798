"""Starts a new controller process whenever the lease is free, and routes calls to the processes.

Nobody tells a deposed process that it has lost the lease, so it goes on taking calls for a while.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import attrs

from tests.faults.cloud import Cloud
from tests.faults.driver import FaultyDriver
from tests.faults.fleet import Fleet
from tests.faults.hardware import Load, all_fit
from tests.faults.injector import FaultInjector
from tests.faults.readers import ReadersCopyChecker
from tests.faults.store import LEASE, Database, FaultyStore
from vmplan.cluster.host import HostBook
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import amounts_of, total
from vmplan.cluster.rules.rings import as_one_vm, as_reserving, unplaced_ring
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.vm import VM
from vmplan.errors import Closed, StoreError
from vmplan.plan.action import Outcome
from vmplan.plan.limits import Limits
from vmplan.runtime.controller import Controller
from vmplan.state.persistence.tables import ACTIONS
from vmplan.state.queries.recount import mismatches
from vmplan.state.state import State
from vmplan.tenants.record import ApplicationRecord

T = TypeVar("T")


class Unanswered(Exception):
    """A call that may or may not have taken effect."""


@attrs.define(eq=False)
class Process:
    number: int
    store: FaultyStore
    task: asyncio.Task[None] = attrs.field(init=False)


class Supervisor:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self.serving: dict[Process, Controller] = {}
        self._all: list[Process] = []
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector
        self._readers_copy = ReadersCopyChecker(injector)

    async def supervise(self) -> None:
        while True:
            if self._db.free:
                for old in self.serving:
                    self._injector.counts["owner deposed"] += 1
                    asyncio.get_running_loop().call_later(4 * LEASE, old.task.cancel)
                self._all.append(
                    process := Process(len(self._all) + 1, FaultyStore(self._db, self._injector))
                )
                process.task = self._injector.spawn(self._live(process))
            await self._injector.sleep(0.1, LEASE)

    def kill(self) -> None:
        for process in self._all:
            process.store.dead = True

    async def call(self, call: Callable[[Controller], Awaitable[T]]) -> T:
        """Try a call once, on a random process that takes calls."""
        if not self.serving:
            raise Unanswered
        process = self._injector.rng.choice(list(self.serving))
        try:
            return await call(self.serving[process])
        except (StoreError, Closed):
            raise Unanswered from None
        finally:
            if process.store.dead and not self._injector.verdict.done():
                raise Unanswered

    async def call_until_answered(self, call: Callable[[Controller], Awaitable[T]]) -> T:
        while True:
            try:
                return await self.call(call)
            except Unanswered:
                await self._injector.sleep(0.5, 3)

    async def configure(self, limits: Limits, **others: Any) -> None:
        """Try once to change a process's settings. A call that fails must change nothing."""

        async def change(controller: Controller) -> None:
            store = next(p.store for p, serving in self.serving.items() if serving is controller)
            if len(store.limits) == 1:
                store.limits.append(limits)
                try:
                    await controller.configure(limits=limits, **others)
                    store.limits.reverse()
                finally:
                    store.limits.pop()

        with contextlib.suppress(Unanswered):
            await self.call(change)

    async def _report(self, action_id: int, outcome: Outcome) -> None:
        self._injector.log(f"report of #{action_id}: {outcome}")
        with contextlib.suppress(Unanswered):
            await self.call(lambda controller: controller.report(action_id, outcome))
            if outcome is not Outcome.RUNNING and self._db.row(ACTIONS, action_id):
                self._injector.fail(f"acknowledged but lost: the result of #{action_id}")

    async def _live(self, process: Process) -> None:
        injector, store = self._injector, process.store

        def crashed() -> None:
            self.serving.pop(process, None)
            process.task.cancel()

        store.on_crash, store.limits = crashed, [self._cloud.limits]
        injector.log(f"process {process.number} starts")
        driver = FaultyDriver(self._cloud, self._fleet, store, injector, self._report)
        opening = Controller.open(store, driver, clock=injector.clock, **self._cloud.settings)
        # A start fails if its first read or commit does.
        with contextlib.suppress(StoreError):
            async with opening as controller:
                driver.expects_calls = True
                store.before_commit = lambda: self._recount(controller)
                self.serving[process] = controller
                try:
                    await _until_closed(controller)
                finally:
                    self.serving.pop(process, None)
                    injector.log(f"process {process.number} ends")

    def _recount(self, controller: Controller) -> None:
        for mismatch in mismatches(controller._writer.state):
            self._injector.fail(f"the books do not add up: {mismatch}")
        for vm, host in _overslept(controller._writer.state):
            self._injector.fail(f"{vm} is blocked, although {host} has room and nothing wakes it")
        if controller._writer.state.inventory.backlog._in_lines:
            self._injector.counts["commit with a line of waiting VMs"] += 1
        self._readers_copy.before_commit(controller._writer.state)


def _overslept(state: State) -> Iterator[tuple[str, str]]:
    """The blocked VMs that could start now, although no event since the last cycle says so."""
    inventory = state.inventory
    if state.wakeups.events:
        return
    # A VM with a reservation is in every cycle, like an active one.
    others = inventory.waiting.keys() - inventory.reserving
    left_out = {vm for vm in others if not inventory.backlog.is_active(vm)}
    for vm in sorted(left_out):
        ring = unplaced_ring(inventory.rules(), inventory.vms[vm]) or [inventory.vms[vm]]
        if any(member.vm.id not in left_out for member in ring):
            continue  # A cycle that tries one of a ring tries them all.
        record = as_one_vm(ring)
        if state.settings.headroom and record.last_cluster is None:
            continue  # It may rightly wait beside room. `headroom.py` judges that in the end.
        app = state.tenants.of(record.vm)
        if app and (app.why_over_limit(record.shape) or _limit_is_reserved(state, app, record)):
            continue
        for host, book in inventory.hosts.items():
            free = book.holds(record.shape) and not (book.reservations or book.gangs)
            free = free and all_fit(book.host, list(map(_sized, ring)), [_load(book)])
            if free and not any(inventory.rules().forbids(r, host, Moment.PLAN) for r in ring):
                yield vm, host


def _sized(record: VMRecord) -> VM:
    return attrs.evolve(record.vm, resources=amounts_of(record.shape))


def _load(book: HostBook) -> Load:
    return {part: (units - book.free(part)) / 1000 for part, units in book.layout.capacity.items()}


def _limit_is_reserved(state: State, app: ApplicationRecord, record: VMRecord) -> bool:
    """Whether a VM would pass a limit, were the requests that have reservations to start."""
    vms, tenants = state.inventory.vms, state.tenants
    holders = (as_reserving(state.inventory.rules(), vms[vm]) for vm in state.inventory.reserving)
    held = [(tenants.of(holder.vm), holder.shape) for holder in holders]
    for gang in (gang for gang in tenants.applications.values() if gang.reserves):
        held += [(gang, gang.size_of(p)) for p in gang.placeholders.values() if p.pending]
    for account in app.accounts:
        sizes = [size for owner, size in held if owner and account in owner.accounts]
        if account.why_over_limit(total([record.shape, *sizes]), False):
            return True
    return False


async def _until_closed(controller: Controller) -> None:
    """Wait until a bug closes the controller. Leaving its `async with` then raises the error."""
    with contextlib.suppress(Closed):
        async for _ in controller.events():
            pass
