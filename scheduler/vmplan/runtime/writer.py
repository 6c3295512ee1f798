"""The one task that changes the state and touches transactions.

It applies a batch of steps, commits the changed rows at once, and only then lets anyone hear of
it. What arrives during a commit is the next batch. After a failed commit the state is read from
the store again, so memory equals disk whether or not the write landed.
"""

import asyncio
import logging
import math
import threading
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
from vmplan.state.commands.base import Command
from vmplan.state.commands.queue import pending_size, run_pending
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
"""After commits have failed for this long, those who wait on the state are told."""
_MAX_BATCH = 1000
_BULK = 1000
"""A batch about this many VMs, hosts or actions is applied on a thread, to spare the event loop."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_STAMP_INTERVAL = 1.0
"""A commit also stores the clock's stamp, if the last one is this old."""


@attrs.frozen
class Commit:
    """What one batch did, now that it is durable."""

    journal: Journal
    sent: list[Action]
    results: list[object]
    ticked: bool
    reloaded: bool
    """The state was read anew since the last commit, so it may hold changes that nobody heard."""


class Listener(Protocol):
    def committed(self, state: State, commit: Commit) -> None: ...

    def stuck(self, error: StoreError) -> None:
        """Commits keep failing, and no end to that is in sight."""


@attrs.define(eq=False)
class _Job:
    step: Step[Any]
    done: anyio.Event | None = None
    """None if nobody waits. Such a step carries a fact, and so outlives a failed commit."""
    size: Callable[[State], int] | None = None
    result: Any = None
    error: Exception | None = None


class Writer:
    def __init__(self, store: Store, settings: Settings, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.closed = False
        self.committed_at = clock()
        self.lease = store.lease if isinstance(store, Leased) else Lease()
        self._store = store
        self._settings = settings
        self._mirror: Mirror | None = None
        self._jobs: deque[_Job] = deque()
        self._work = anyio.Event()
        self._at_rest = threading.Event()
        """Clear while a thread has the state. A reader on the event loop waits that out."""
        self._at_rest.set()
        self._ticked = True
        self._failed_commits = 0
        self._reloaded = self._outdated = False
        self._trouble = ""
        self._trouble_since = 0.0
        self._stamped_at = -math.inf

    @property
    def state(self) -> State:
        """The state, for reading. It may be ahead of the disk by the commit in hand."""
        self._at_rest.wait()
        if self._mirror is None:
            raise StoreError(self._trouble or "the writer has stopped")
        return self._mirror.state

    async def execute(self, command: Command[T]) -> T:
        """Run a command, and return its result once that is committed."""
        return await self.call(command.run, command.size)

    async def call(self, step: Step[T], size: Callable[[State], int] | None = None) -> T:
        """As `execute`, for a step of the runtime's own. `size` is as `Command.size`."""
        self.check_open()
        job = _Job(step, done := anyio.Event(), size)
        self._jobs.append(job)
        self._work.set()
        await done.wait()
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

    def post(self, step: Step[object]) -> None:
        self._jobs.append(_Job(step))
        self._work.set()

    def tick(self) -> None:
        """Have a batch run as a tick, even an empty one."""
        self._ticked = True
        self._work.set()

    def check_open(self) -> None:
        if self.closed:
            raise Closed(f"{self._store.name} is closed")

    def close(self) -> None:
        self.closed = True
        self._work.set()

    async def load(self, rows: Rows) -> Mirror:
        with at(self._store.name):
            self._mirror = await asyncio.to_thread(Mirror, rows, self.clock(), self._settings)
        self._outdated = False
        return self._mirror

    async def run(self, listener: Listener) -> None:
        while True:
            await self._work.wait()
            if self.closed:
                return
            self._work = anyio.Event()
            await self.write(listener)
            if self._failed_commits:
                retries = self._failed_commits - 1
                await anyio.sleep(backoff(retries, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE))

    async def finish(self, listener: Listener) -> StoreError | None:
        """Refuse the calls that still wait, and save the drivers' results. Returns why not."""
        closed = Closed(f"{self._store.name} was closed before the call was taken")
        self._jobs = deque(_refuse(list(self._jobs), closed))
        while self._jobs:
            if failure := await self.write(listener):
                return failure
        return None

    async def write(self, listener: Listener) -> StoreError | None:
        """Take one batch to the disk. Returns why not, if it failed."""
        batch = [self._jobs.popleft() for _ in range(min(len(self._jobs), _MAX_BATCH))]
        left_behind = len(self._jobs)
        ticked, self._ticked = self._ticked and not self.closed, False
        failure = None
        with anyio.CancelScope(shield=True):
            try:
                await self._commit(batch, ticked, listener)
            except Outdated:
                # Run again on a fresh state, the step at fault is refused and the others go ahead.
                self._outdated = self._reloaded = True
                self._ticked |= ticked
                self._jobs.extendleft(reversed(batch))
                self._work.set()
            except StoreError as error:
                failure = error
                await self._recover(error)
                # Results are kept and fill the next batch too, so a call behind them fails now.
                batch += [self._jobs.popleft() for _ in range(left_behind)]
                self._jobs.extendleft(reversed(_refuse(batch, error)))
                if isinstance(error, DatabaseInUse) or self.clock() - self._trouble_since > OUTAGE:
                    listener.stuck(error)
            except BaseException:
                _refuse(batch, Closed(f"{self._store.name} was closed during the call"))
                self._mirror = None
                raise
        # A failed commit may have landed, and only another batch tells those who wait on it.
        if self._jobs or failure:
            self._work.set()
        return failure

    async def _commit(self, batch: list[_Job], ticked: bool, listener: Listener) -> None:
        mirror = self._mirror if self._mirror and not self._outdated else await self._reload()
        pending = await self._store.commands() if ticked else []
        state, now = mirror.state, self.clock()

        def apply() -> tuple[list[Action], Journal, Changes]:
            for job in batch:
                try:
                    job.result, job.error = job.step(state, now), None
                except InputError as error:
                    job.error = error
            run_pending(state, now, pending)
            if ticked:
                state.tick(now)
            sent = [] if self.closed else state.advance(now)
            return sent, Journal.of(state, now), mirror.flush()

        size = sum(job.size(state) for job in batch if job.size)
        large = size + pending_size(state, pending, _BULK) > _BULK
        sent, journal, changes = await self._on_a_thread(apply) if large else apply()
        # Without the lease the state may be outdated, so even "no change" must be checked.
        unsure = not self.lease.held and any(job.done for job in batch)
        if changes or unsure or (ticked and abs(now - self.committed_at) >= HEARTBEAT):
            await self._save(changes, now)
        commit = Commit(journal, sent, [job.result for job in batch], ticked, self._reloaded)
        self._failed_commits, self._reloaded = 0, False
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
        if self._trouble:
            log.warning("%s can be written again", self._store.name)
            self._trouble = ""

    async def _on_a_thread(self, work: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return work()
            finally:
                self._at_rest.set()

        self._at_rest.clear()
        try:
            # Not the loop's pool: a reader must not wait behind threads that wait for the loop.
            with ThreadPoolExecutor(1, thread_name_prefix="vmplan-batch") as thread:
                return await asyncio.get_running_loop().run_in_executor(thread, run)
        finally:
            self._at_rest.set()

    async def _recover(self, error: StoreError) -> None:
        self._mirror, self._reloaded = None, True
        if not self._trouble:
            self._trouble_since = self.clock()
        if self._trouble != (trouble := values.remark(error)):
            log.error("a commit failed, and nothing in it was sent: %s", trouble)
        self._trouble = trouble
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


def _refuse(jobs: list[_Job], error: Exception) -> list[_Job]:
    """Fail the jobs that callers wait on. Returns the others."""
    for job in jobs:
        if job.done is not None:
            job.error = type(error)(*error.args)
            job.done.set()
    return [job for job in jobs if job.done is None]
