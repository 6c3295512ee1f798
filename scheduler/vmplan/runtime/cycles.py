"""The one task that runs cycles, so that they never overlap.

A cycle plans on a snapshot, on its own thread, and hands its decisions to the writer a few hundred
at a time. So the first VMs start while the last are planned, and dispatch never waits.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio

from vmplan import values
from vmplan.errors import Closed, StoreError
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import Decision
from vmplan.planners.snapshot import Snapshot
from vmplan.runtime.writer import Writer
from vmplan.state.apply import apply_all
from vmplan.state.commands.alerts import set_alert
from vmplan.state.cycle import begin_cycle
from vmplan.state.state import State
from vmplan.state.triggers import after_cycle

log = logging.getLogger("vmplan")

_CHUNK = 200
_CHUNK_SECONDS = 0.05
_PAUSE_AFTER_FAILURE = 1.0
_AT_ONCE = -math.inf


class Cycles:
    def __init__(self, writer: Writer, *, self_timed: bool) -> None:
        self.running = False
        self.timed: Callable[[float], None] = lambda seconds: None
        """Called with the duration of each cycle that had something to decide."""
        self._writer = writer
        self._self_timed = self_timed
        self._fault = ""
        self._due_at = math.inf
        self._sooner = anyio.Event()
        self._ended = anyio.Event()

    def consider(self, state: State) -> None:
        """After a commit, update the time at which the next cycle is due."""
        wakeups = state.wakeups
        due_at = _AT_ONCE if wakeups.urgent else wakeups.due_at if self._self_timed else math.inf
        if due_at < self._due_at:
            self._sooner.set()
        self._due_at = due_at

    async def catch_up(self) -> None:
        """Wait for the cycle that is running or due, if any."""
        if self.running or self._due_at == _AT_ONCE:
            await self._ended.wait()

    async def run(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="vmplan-cycle")
        try:
            while True:
                await self._until_due()
                try:
                    await self._cycle(thread)
                except StoreError:
                    # The reloaded state is due for a cycle at once, which would fail again.
                    await anyio.sleep(_PAUSE_AFTER_FAILURE)
        except Closed:
            return
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
            self._ended.set()

    async def _until_due(self) -> None:
        while self._due_at != _AT_ONCE:
            self._sooner = anyio.Event()
            with anyio.move_on_after(self._due_at - self._writer.clock()) as alarm:
                await self._sooner.wait()
            if alarm.cancelled_caught:
                return

    async def _cycle(self, thread: ThreadPoolExecutor) -> None:
        writer = self._writer
        self.running = True
        try:
            # Go through the writer, so that the snapshot has only committed hosts.
            planner, snapshot = await writer.call(_begin)
            if snapshot:
                decisions = planner.decide(snapshot, began := writer.clock())
                await self._carry_out(decisions, thread)
                self.timed(writer.clock() - began)
        finally:
            self.running = False
            # This batch also makes `idle` look at the state again.
            writer.post(after_cycle)
            self._ended.set()
            self._ended = anyio.Event()

    async def _carry_out(self, decisions: Iterator[Decision], thread: ThreadPoolExecutor) -> None:
        """Apply a planner's decisions in chunks. If it raises, set an alert and keep executing."""
        loop, more, fault = asyncio.get_running_loop(), True, ""
        try:
            while more:
                chunk, more = await loop.run_in_executor(thread, _take, decisions, loop.time)
                if chunk:
                    await self._apply(chunk)
        except (Closed, StoreError):
            raise
        except Exception as error:
            fault = f"a cycle failed with an internal error: {values.fault(error)}"
            if fault != self._fault:
                log.exception("a planner has failed; dispatch goes on")
        if fault != self._fault:
            self._fault = fault
            self._writer.post(lambda state, now: set_alert(state, "scheduler", fault))

    async def _apply(self, chunk: list[Decision]) -> None:
        await self._writer.call(lambda state, now: apply_all(state, chunk, now))


def _begin(state: State, now: float) -> tuple[Planner, Snapshot | None]:
    return state.planner, begin_cycle(state, now)


def _take(decisions: Iterator[Decision], time: Callable[[], float]) -> tuple[list[Decision], bool]:
    chunk, stop = [], time() + _CHUNK_SECONDS
    for decision in decisions:
        chunk.append(decision)
        if len(chunk) == _CHUNK or time() > stop:
            return chunk, True
    return chunk, False
