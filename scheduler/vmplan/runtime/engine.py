"""The tasks behind an executor or a controller, from taking the database to letting it go.

They all live under one task of their own, so a cancellation of the host's task never lands inside
a transaction.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable

import anyio
import attrs
from anyio.abc import TaskGroup, TaskStatus

from vmplan import values
from vmplan.errors import DatabaseInUse, InputError
from vmplan.planners.placement import Placement
from vmplan.runtime.cycles import Cycles
from vmplan.runtime.driver import Driver, DriverCalls, check_driver
from vmplan.runtime.followers import Followers
from vmplan.runtime.writer import Commit, Writer
from vmplan.state.state import Settings, State
from vmplan.state.tables import Owner
from vmplan.stores.memory import MemoryStore
from vmplan.stores.sqlite import SqliteStore
from vmplan.stores.store import Store

Database = str | os.PathLike[str] | Store
Clock = Callable[[], float]

_STANDBY_POLL = 0.2


@attrs.frozen(kw_only=True)
class Setup:
    database: Database
    driver: Driver
    settings: Settings
    placement: Placement = attrs.Factory(Placement)
    tick: float | None
    standby: bool
    clock: Clock | None

    def __attrs_post_init__(self) -> None:
        check_driver(self.driver)
        if self.tick is not None:
            values.number(self.tick, "tick", positive=True)
        values.instance(self.standby, bool, "standby")
        if self.clock is not None:
            if not callable(self.clock):
                raise InputError(f"clock must be a function, not {values.shown(self.clock)}")
            values.number(self.clock(), "the clock's time")


class Engine:
    def __init__(
        self, setup: Setup, store: Store, owner: Owner, writer: Writer, tasks: TaskGroup
    ) -> None:
        self.store = store
        self.owner = owner
        self.writer = writer
        self.calls = DriverCalls(setup.driver, writer, tasks)
        self.followers = Followers(writer)
        self.cycles = Cycles(writer, setup.placement, self_timed=setup.tick is not None)

    def committed(self, state: State, commit: Commit) -> None:
        if commit.sent or not self.writer.closed:
            self.calls.follow(state.ledger, commit.sent, commit.journal.actions)
        if commit.ticked:
            self.calls.probe(state.ledger, commit.journal.time)
        self.cycles.consider(state)
        self.followers.committed(state, commit)


@contextlib.asynccontextmanager
async def running(setup: Setup) -> AsyncIterator[Engine]:
    try:
        async with anyio.create_task_group() as tasks:
            engine: Engine = await tasks.start(_serve, setup, name="vmplan writer")
            try:
                yield engine
            finally:
                engine.writer.close()
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    # The caller's own exception leaves the block as itself, not wrapped in a group.
    raise error


async def _serve(setup: Setup, *, task_status: TaskStatus[Engine]) -> None:
    clock = setup.clock or _steady_clock()
    store = _store(setup.database)
    owner = await _acquire(store, clock, setup.standby)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(_release, store)
        writer = Writer(store, setup.settings, clock)
        await writer.load()
        tasks = anyio.create_task_group()
        engine = Engine(setup, store, owner, writer, tasks)
        stack.callback(engine.followers.close)
        stack.push_async_callback(writer.finish, engine.committed)
        stack.callback(writer.close)
        async with tasks:
            # The first batch is a tick: it takes queued commands, and probes what was in flight.
            failure = await writer.write(engine.committed)
            if failure is None:
                if setup.settings.window is not None:
                    tasks.start_soon(engine.cycles.run, name="vmplan cycles")
                if setup.tick is not None:
                    tasks.start_soon(_beat, writer, setup.tick, name="vmplan timer")
                task_status.started(engine)
                await writer.run(engine.committed)
            tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure


def _store(database: Database) -> Store:
    if isinstance(database, Store):
        return database
    if not isinstance(database, (str, os.PathLike)):
        raise InputError(f"database must be a path, not {type(database).__name__}")
    return MemoryStore() if database == ":memory:" else SqliteStore(database)


async def _acquire(store: Store, clock: Clock, standby: bool) -> Owner:
    while True:
        try:
            return await store.acquire(clock())
        except DatabaseInUse:
            if not standby:
                raise
        await anyio.sleep(_STANDBY_POLL)


async def _release(store: Store) -> None:
    with anyio.CancelScope(shield=True):
        await store.release()


def _steady_clock() -> Clock:
    """Wall time at the start, and monotonic from there: a stepped clock times nothing out."""
    loop = asyncio.get_running_loop()
    origin = time.time() - loop.time()
    return lambda: origin + loop.time()


async def _beat(writer: Writer, interval: float) -> None:
    while True:
        await anyio.sleep(interval)
        writer.wake(tick=True)
