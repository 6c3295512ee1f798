"""The tasks behind an executor or a controller, from acquiring the database to releasing it.

They all live under one task of their own, so that cancelling the embedder's task never interrupts
a transaction.
"""

import asyncio
import contextlib
import functools
import importlib.util
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from vmplan import values
from vmplan.errors import Closed, DatabaseInUse, InputError, StoreError
from vmplan.plan.action import Outcome
from vmplan.plan.limits import Limits
from vmplan.planners.planner import Planner
from vmplan.runtime.calls import DriverCalls
from vmplan.runtime.cycles import Cycles
from vmplan.runtime.driver import Driver, check_driver
from vmplan.runtime.event_logger import EventLogger
from vmplan.runtime.rebalancer import Rebalancer
from vmplan.runtime.reconfigurer import Reconfigurer
from vmplan.runtime.streams import Streams
from vmplan.runtime.subscribers import Subscribers
from vmplan.runtime.surveyor import Surveyor
from vmplan.runtime.takeover import first_rows
from vmplan.runtime.writer import Commit, Step, Writer
from vmplan.state.persistence.tables import Owner
from vmplan.state.state import Settings, State
from vmplan.stores.clock import SteadyClock
from vmplan.stores.location import DEFAULT_LEASE, store_at
from vmplan.stores.memory import MemoryStore
from vmplan.stores.store import Store

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from vmplan.runtime.metrics import Metrics

log = logging.getLogger("vmplan")

Database = str | os.PathLike[str] | Store
Clock = Callable[[], float]

_STANDBY_POLL = 0.2
_SAVE_RETRY = 1.0
_NEGLIGIBLE_DELAY = 0.1
_SHORTEST_LEASE = 0.1
_ENTRY_TURNS = 4
"""Turns of the loop that the block gets to itself. A task that it starts needs one to begin, and
a block that `asyncio.wait_for` has entered from another task needs two more."""


@attrs.frozen(kw_only=True)
class Setup:
    """The arguments of `open`, checked."""

    database: Database = attrs.field(repr=False)
    driver: Driver
    settings: Settings
    planner: Planner = attrs.Factory(Planner)
    first_step: Step[None] | None = None
    """Runs before any command, cycle or dispatch. Running it twice must be harmless."""
    tick: float | None
    standby: bool
    lease: float = DEFAULT_LEASE
    shard: str | None = None
    clock: Clock | None
    metrics: "CollectorRegistry | None" = None

    def __attrs_post_init__(self) -> None:
        check_driver(self.driver)
        if self.tick is not None:
            values.number(self.tick, "tick", positive=True)
        values.instance(self.standby, bool, "standby")
        if values.number(self.lease, "lease", positive=True) < _SHORTEST_LEASE:
            raise InputError(f"lease must be at least {_SHORTEST_LEASE}, not {self.lease}")
        if self.clock is not None:
            if not callable(self.clock):
                raise InputError(f"clock must be a function, not {values.shown(self.clock)}")
            values.number(self.clock(), "the clock's time")
        if self.metrics is not None:
            need_prometheus()
            from vmplan.runtime.metrics import check_registry

            check_registry(self.metrics)


def need_prometheus() -> None:
    if importlib.util.find_spec("prometheus_client") is None:
        raise InputError(
            "metrics need prometheus-client; in vmplan's checkout: pip install '.[metrics]'"
        )


class Engine:
    """The parts of a running owner. As the writer's listener, it tells them of each commit."""

    def __init__(self, setup: Setup, store: Store, owner: Owner, writer: Writer) -> None:
        self.setup = setup
        self.store = store
        self.owner = owner
        self.writer = writer
        self.lease = writer.lease
        self.lease.on_lapse = self._lease_lapsed
        self.calls = DriverCalls(setup.driver, writer, owner.epoch)
        self.subscribers = Subscribers(writer)
        self.streams = Streams(writer, store)
        self.logger = EventLogger()
        self.cycles = Cycles(writer, self_timed=setup.tick is not None)
        self.rebalancer = Rebalancer(writer)
        self.surveyor = Surveyor(writer)
        self.reconfigurer = Reconfigurer(writer)
        self._metrics: Metrics | None = None
        self._entered = anyio.Event()
        self._first_commit: Commit | None = None

    @contextlib.contextmanager
    def metrics_registered(self) -> Iterator[None]:
        """Keep the metrics in the embedder's registry, if there is one."""
        if self.setup.metrics is None:
            yield
            return
        from vmplan.runtime.metrics import Metrics

        self._metrics = Metrics(self.writer, self.surveyor)
        self.cycles.timed = self._metrics.cycled
        with self._metrics.registered(self.setup.metrics):
            yield

    def enter(self) -> None:
        """The embedder's block begins."""
        self._entered.set()

    async def until_entered(self) -> None:
        """Let the block's first statements run. Only then does the driver hear of anything."""
        await self._entered.wait()
        for _ in range(_ENTRY_TURNS):
            await asyncio.sleep(0)
        self.streams.opened()
        if self._first_commit is not None:
            self._call_driver(self.writer.state, self._first_commit)
            self._first_commit = None

    def committed(self, state: State, commit: Commit) -> None:
        self.logger.add(commit.events)
        self.reconfigurer.committed()
        if self._entered.is_set():
            self._call_driver(state, commit)
        else:
            self._first_commit = commit
        self.cycles.consider(state)
        self.streams.committed(commit)
        self.subscribers.committed(state, commit)
        if self._metrics is not None:
            self._metrics.committed(state, commit)

    def store_failed(self, error: StoreError) -> None:
        self.subscribers.fail(error)
        if isinstance(error, DatabaseInUse):
            self.streams.deposed(error)

    async def ended(self) -> DatabaseInUse | Closed:
        """Wait, through any outage, until the engine stops or loses the database. Returns why."""
        while True:
            try:
                await self.subscribers.until(self, lambda state: None)
            except (DatabaseInUse, Closed) as error:
                return error
            except StoreError:
                await anyio.sleep(_STANDBY_POLL)

    def _call_driver(self, state: State, commit: Commit) -> None:
        if commit.sent or not self.writer.closed:
            self._extend_deadlines(state.settings.limits, commit)
            missed = self.calls.settled(state.ledger) if commit.reloaded else []
            self.calls.follow(state, commit.sent, missed + commit.journal.actions)
        if commit.ticked:
            self.rebalancer.queue_due(state, commit.journal.time)
            self.calls.probe(state, commit.journal.time)

    def _lease_lapsed(self) -> None:
        if self.lease.lost:
            self.writer.tick()  # That batch will fail, which wakes every waiter.
        else:
            log.warning(
                "%s: the lease ran out; nothing is sent until it is renewed", self.store.name
            )
        self.calls.cancel_applies()

    def _extend_deadlines(self, limits: Limits, commit: Commit) -> None:
        """After a slow commit, restart the deadlines of the actions that are only now sent."""
        delay = self.writer.clock() - commit.journal.time
        if delay <= _NEGLIGIBLE_DELAY:
            return
        for action in commit.sent:
            if delay > limits.timeout_of(action.operation) / 100:
                self.writer.post(functools.partial(_restart_deadline, action.id))


def _restart_deadline(action_id: int, state: State, now: float) -> None:
    state.ledger.report(action_id, Outcome.RUNNING, now)


@contextlib.asynccontextmanager
async def running(setup: Setup, latest: Callable[[], Setup] | None = None) -> AsyncIterator[Engine]:
    """Run an engine for the length of a block.

    `latest` gives the setup as it is once the database is acquired, which a standby waits for.
    No cancel scope stays open in the caller's task, so one task may enter and another leave.
    """
    started: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()
    starting, entered = anyio.CancelScope(), False
    owning = _run_as_owner(setup, latest or (lambda: setup), starting, started)
    task = asyncio.create_task(owning, name="vmplan writer")
    try:
        either: list[asyncio.Future[Any]] = [started, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if started.done():
            entered = True
            started.result().enter()
            yield started.result()
    finally:
        if entered:
            started.result().writer.close()
        else:
            starting.cancel()
        await _join(task)


async def _join(task: asyncio.Task[None]) -> None:
    """Wait for a task to end, however often the caller is cancelled meanwhile."""
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    task.result()
    if cancelled is not None:
        raise cancelled


async def _run_as_owner(
    setup: Setup,
    latest: Callable[[], Setup],
    starting: anyio.CancelScope,
    started: asyncio.Future[Engine],
) -> None:
    clock = setup.clock or SteadyClock()
    store = _store_for(setup)
    with starting:
        owner = await _acquire(store, clock, setup.standby)
        try:
            setup = latest()
            writer = Writer(store, setup.settings, setup.planner, clock)
            await writer.load(await first_rows(store, clock))
            writer.state.alerts.clear()  # A back end that is still in trouble says so again.
            if why := writer.state.why_paused:
                log.warning("%s: dispatch is paused: %s", store.name, why)
            engine = Engine(setup, store, owner, writer)
            with engine.metrics_registered():
                await _serve(setup, engine, started)
        except Exception:
            if started.done():
                log.exception("%s has stopped on a fault of vmplan's own", store.name)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await store.release()


async def _serve(setup: Setup, engine: Engine, started: asyncio.Future[Engine]) -> None:
    writer = engine.writer
    try:
        if setup.first_step is not None:
            # Run now, so that bad input fails the start. Posted too, so that a reload keeps it.
            setup.first_step(writer.state, writer.clock())
            writer.post(setup.first_step)
        # The first batch is a tick: it takes queued commands, and probes what was in flight.
        if failure := await writer.write(engine):
            raise failure
        async with anyio.create_task_group() as tasks:
            if setup.settings.window is not None:
                tasks.start_soon(engine.cycles.run, name="vmplan cycles")
                tasks.start_soon(engine.rebalancer.run, name="vmplan rebalancing")
                tasks.start_soon(engine.surveyor.run, name="vmplan N+1 survey")
            if setup.tick is not None:
                tasks.start_soon(_keep_ticking, engine, name="vmplan timer")
            started.set_result(engine)
            await engine.until_entered()
            await writer.run(engine)
            tasks.cancel_scope.cancel()
    finally:
        writer.close()
        try:
            with anyio.CancelScope(shield=True):
                await _shut_down(engine)
                await engine.logger.flush()
        finally:
            engine.streams.close()
            engine.subscribers.close()


async def _shut_down(engine: Engine) -> None:
    """End the driver's calls, and save what the next owner has to know."""
    await engine.calls.aclose(engine.writer.settings.limits.probe_timeout)
    while failure := await engine.writer.finish(engine):
        # Until the abandoned calls are on disk, the next owner could send their actions again.
        still_owner = engine.lease.held and not isinstance(failure, DatabaseInUse)
        if not (still_owner and engine.calls.any_applying):
            log.error("the last results were not saved; the next start probes for them")
            return
        await anyio.sleep(_SAVE_RETRY)


def _store_for(setup: Setup) -> Store:
    database = setup.database
    if not isinstance(database, (Store, str, os.PathLike)):
        raise InputError(f"database must be a path or a URL, not {type(database).__name__}")
    if database != ":memory:" and not isinstance(database, Store):
        return store_at(database, setup.shard, setup.lease)
    if setup.shard is not None:
        raise InputError("only a PostgreSQL database has shards")
    return database if isinstance(database, Store) else MemoryStore()


async def _acquire(store: Store, clock: Clock, standby: bool) -> Owner:
    """Become the owner. A standby that has reached the database once also waits out outages."""
    reached, last_outage = False, ""
    while True:
        try:
            return await store.acquire(clock())
        except DatabaseInUse as error:
            if not standby:
                raise
            if not reached or last_outage:
                log.info("standing by: %s", error)
            reached, last_outage = True, ""
        except StoreError as error:
            if not reached:
                raise
            if last_outage != str(error):
                log.warning("the standby goes on trying: %s", error)
            last_outage = str(error)
        await anyio.sleep(_STANDBY_POLL)


async def _keep_ticking(engine: Engine) -> None:
    while interval := engine.setup.tick:
        await anyio.sleep(interval)
        engine.writer.tick()
