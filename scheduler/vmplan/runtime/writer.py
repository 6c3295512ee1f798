"""The one task that changes the state and runs transactions.

A *step* is a function that changes the state: a command's `run`, or one of the runtime's own. The
writer runs a batch of steps, commits the changed rows in one transaction, and only then tells the
callers and the listener. Steps that arrive during a commit form the next batch. After a failed
commit the state is reloaded, so memory equals disk whether or not the commit was written.
"""

import asyncio
import logging
import math
import threading
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import anyio
import attrs

from vmplan import values
from vmplan.backoff import backoff
from vmplan.errors import Closed, DatabaseInUse, InputError, StoreError, at
from vmplan.plan.action import Action
from vmplan.planners.planner import Planner
from vmplan.state.batch import advance, settle_results, tick
from vmplan.state.commands.base import Command
from vmplan.state.commands.queue import pending_size, run_pending
from vmplan.state.copying import discard_copy, prepare_copy
from vmplan.state.drains import judge_drains, search_size
from vmplan.state.persistence.event_log import EventLog
from vmplan.state.persistence.event_rows import Page
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import HEARTBEAT, SETTINGS, Changes, Rows
from vmplan.state.queries.events import Journal
from vmplan.state.state import Settings, State
from vmplan.stores.clock import SteadyClock
from vmplan.stores.lease import Lease, Leased
from vmplan.stores.store import Outdated, Store

log = logging.getLogger("vmplan")

T = TypeVar("T")
Step = Callable[[State, float], T]

OUTAGE = 30.0
"""After commits have failed for this many seconds, every wait on the state fails too."""
_MAX_BATCH = 1000
_LARGE_BATCH = 1000
"""A batch that touches more VMs, hosts or actions than this runs on a thread, not on the loop."""
_LARGE_SEARCH = 5000
"""So does the verdict on a stalled drain, among more VMs than this."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_STAMP_INTERVAL = 1.0
"""A commit also stores the clock's stamp if the stored stamp is this many seconds old."""


@attrs.frozen
class Commit:
    """What one batch did, now that it is durable."""

    journal: Journal
    events: list[Page]
    """Its events, after those of any earlier commit that reported failure but was written."""
    sent: list[Action]
    results: list[object]
    ticked: bool
    reloaded: bool
    """Whether the state was reloaded since the last commit, and so has changes in no journal."""


class Listener(Protocol):
    def committed(self, state: State, commit: Commit) -> None: ...

    def store_failed(self, error: StoreError) -> None:
        """Called once commits have failed for `OUTAGE` seconds, or after a takeover."""


@attrs.define(eq=False)
class _Job:
    step: Step[Any]
    done: anyio.Event | None = None
    """None for a posted step, which no caller waits for."""
    size: Callable[[State], int] | None = None
    answers: bool = True
    """Whether a caller gets an answer that depends on the state after this step."""
    result: Any = None
    error: Exception | None = None


class Writer:
    def __init__(
        self, store: Store, settings: Settings, planner: Planner, clock: Callable[[], float]
    ) -> None:
        self.clock = clock
        self.closed = False
        self.committed_at = clock()
        self.lease = store.lease if isinstance(store, Leased) else Lease()
        self.events = EventLog(uuid.uuid4().hex[:16])
        self._store = store
        self._thread = threading.get_ident()
        self.settings, self.planner = settings, planner
        """The settings and the planner as of the last commit. A reload uses these."""
        self._mirror: Mirror | None = None
        self._jobs: deque[_Job] = deque()
        self._has_work = asyncio.Event()
        self._copy: State | None = None
        """What readers get while a large batch is changing the state on its thread."""
        self._ticked = True
        self._failed_commits = 0
        self._reloaded = self._outdated = False
        self._last_failure = ""
        self._failing_since = 0.0
        self._stamped_at = -math.inf

    @property
    def state(self) -> State:
        """The state, for reading. It may be ahead of the disk by the commit in progress.

        While a large batch runs, it is a copy of the state from before that batch.
        """
        self._check_thread()
        if self._mirror is None:
            raise StoreError(self._last_failure or "the writer has stopped")
        return self._copy or self._mirror.state

    async def execute(self, command: Command[T]) -> T:
        """Run a command, and return its result once that is committed."""
        return await self.call(command.run, command.size)

    async def call(self, step: Step[T], size: Callable[[State], int] | None = None) -> T:
        """Like `execute`, for one of the runtime's own steps. `size` is as for `Command.size`."""
        self.check_open()
        job = _Job(step, done := anyio.Event(), size)
        self._jobs.append(job)
        self._has_work.set()
        await done.wait()
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

    def post(self, step: Step[object], *, answers: bool = False) -> None:
        """Queue a step without waiting for it. After a failed commit, the step runs again.

        Set `answers` if a caller's answer depends on the resulting state, which must then be
        current.
        """
        self._jobs.append(_Job(step, answers=answers))
        self._has_work.set()

    def tick(self) -> None:
        """Make the next batch a tick, which also runs queued commands and expires deadlines."""
        self._ticked = True
        self._has_work.set()

    def check_open(self) -> None:
        if self.closed:
            raise Closed(f"{self._store.name} is closed")
        self._check_thread()

    def _check_thread(self) -> None:
        """Refuse a call from another thread.

        Even a query fills caches, and could corrupt a batch.
        """
        if threading.get_ident() != self._thread and not self.closed:
            raise InputError(
                f"{self._store.name} belongs to the event loop that opened it, but this call comes "
                "from another thread; hand it to that loop with asyncio.run_coroutine_threadsafe"
            )

    def close(self) -> None:
        self.closed = True
        self._has_work.set()

    async def load(self, rows: Rows) -> Mirror:
        with at(self._store.name):
            self.events.load(rows)
            self._mirror = await asyncio.to_thread(
                Mirror, rows, self.clock(), self.settings, self.planner
            )
        self._outdated = False
        return self._mirror

    async def run(self, listener: Listener) -> None:
        while True:
            await self._has_work.wait()
            if self.closed:
                return
            self._has_work.clear()
            await self.write(listener)
            if self._failed_commits:
                retries = self._failed_commits - 1
                await anyio.sleep(backoff(retries, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE))

    async def finish(self, listener: Listener) -> StoreError | None:
        """Fail the calls that still wait, and commit the posted steps. Returns any failure."""
        closed = Closed(f"{self._store.name} was closed before the call ran")
        self._jobs = deque(_fail_calls(list(self._jobs), closed))
        while self._jobs or self.events.landed:
            if failure := await self.write(listener):
                return failure
        return None

    async def write(self, listener: Listener) -> StoreError | None:
        """Run and commit one batch. Returns the failure, if there is one."""
        batch = [self._jobs.popleft() for _ in range(min(len(self._jobs), _MAX_BATCH))]
        left_behind = len(self._jobs)
        ticked, self._ticked = self._ticked and not self.closed, False
        failure = None
        with anyio.CancelScope(shield=True):
            try:
                await self._commit(batch, ticked, listener)
            except Outdated:
                # On a reloaded state the conflicting step is refused, and the others go ahead.
                self._outdated = self._reloaded = True
                self._ticked |= ticked
                self._jobs.extendleft(reversed(batch))
                self._has_work.set()
            except StoreError as error:
                failure = error
                await self._recover(error)
                # The posted steps may fill every later batch, so the calls behind them fail now.
                batch += [self._jobs.popleft() for _ in range(left_behind)]
                self._jobs.extendleft(reversed(_fail_calls(batch, error)))
                if isinstance(error, DatabaseInUse) or self.clock() - self._failing_since > OUTAGE:
                    listener.store_failed(error)
            except BaseException:
                _fail_calls(batch, Closed(f"{self._store.name} was closed during the call"))
                self._mirror = None
                raise
        # A failed commit may have been written, and only another batch can tell the waiters so.
        if self._jobs or failure:
            self._has_work.set()
        return failure

    async def _commit(self, batch: list[_Job], ticked: bool, listener: Listener) -> None:
        mirror = self._mirror if self._mirror and not self._outdated else await self._reload()
        pending = await self._store.commands() if ticked else []
        state, now, dropped = mirror.state, self.clock(), list[str]()

        def apply() -> list[Action]:
            for job in batch:
                try:
                    job.result, job.error = job.step(state, now), None
                except InputError as error:
                    job.error = error
            dropped.extend(run_pending(state, now, pending))
            if ticked:
                tick(state, now)
            if self.closed:
                settle_results(state, now)
            return [] if self.closed else advance(state, now)

        def record() -> tuple[Journal, Changes]:
            journal = Journal(state, now, judge_drains(state, now, ticked=ticked))
            changes = mirror.flush()
            self.events.append(journal, state.settings.limits.events, changes)
            return journal, changes

        size = sum(job.size(state) for job in batch if job.size)
        size += state.wakeups.count_due(now, _LARGE_BATCH)
        large = size + pending_size(state, pending, _LARGE_BATCH) > _LARGE_BATCH
        try:
            sent = await self._run_on_thread(state, apply) if large else apply()
            large = large or search_size(state, ticked=ticked) > _LARGE_SEARCH
            journal, changes = await self._run_on_thread(state, record) if large else record()
        finally:
            if self._copy is not None:
                discard_copy(self._copy)
                self._copy = None
        # Without the lease the state may be stale, so the store must confirm even "no change".
        unsure = not self.lease.held and any(job.answers for job in batch)
        if changes or unsure or (ticked and abs(now - self.committed_at) >= HEARTBEAT):
            await self._save(changes, now)
        for line in dropped:
            log.warning("%s", line)
        results = [job.result for job in batch]
        commit = Commit(journal, self.events.confirm(), sent, results, ticked, self._reloaded)
        self._failed_commits, self._reloaded = 0, False
        self.settings, self.planner = state.settings, state.planner
        listener.committed(state, commit)
        for job in batch:
            if job.done is not None:
                job.done.set()

    async def _save(self, changes: Changes, now: float) -> None:
        stamped_at = self._stamped_at
        if now - stamped_at >= _STAMP_INTERVAL and isinstance(self.clock, SteadyClock):
            changes.put.setdefault(SETTINGS, []).append(self.clock.stamp(self.lease.server_time()))
            stamped_at = now
        await self._store.commit(changes, now)
        self.committed_at, self._stamped_at = now, stamped_at
        if self._last_failure:
            log.warning("%s can be written again", self._store.name)
            self._last_failure = ""

    async def _run_on_thread(self, state: State, work: Callable[[], T]) -> T:
        run = asyncio.get_running_loop().run_in_executor
        # Not the loop's own pool, all of whose threads the embedder may be using.
        with ThreadPoolExecutor(1, thread_name_prefix="vmplan-batch") as thread:
            self._copy = self._copy or await run(thread, prepare_copy(state))
            return await run(thread, work)

    async def _recover(self, error: StoreError) -> None:
        self._mirror, self._reloaded = None, True
        if not self._last_failure:
            self._failing_since = self.clock()
        if self._last_failure != (text := values.remark(error)):
            log.error("a commit failed, and nothing in it was sent: %s", text)
        self._last_failure = text
        self._failed_commits += 1
        try:
            await self._reload()
        except StoreError:
            log.debug("%s cannot be read either", self._store.name)

    async def _reload(self) -> Mirror:
        try:
            return await self.load(await self._store.load())
        except InputError as error:
            raise StoreError(str(error)) from None


def _fail_calls(jobs: list[_Job], error: Exception) -> list[_Job]:
    """Fail the jobs that callers wait for. Returns the posted jobs."""
    for job in jobs:
        if job.done is not None:
            job.error = type(error)(*error.args)
            job.done.set()
    return [job for job in jobs if job.done is None]
