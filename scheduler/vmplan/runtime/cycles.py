"""The one task that runs cycles, so that they never overlap.

A cycle plans on a copy of the hosts' columns, on a thread of its own, and hands its choices to the
writer a few at a time. So the first VMs start while the last are planned, and dispatch never waits.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio

from vmplan.errors import Closed, StoreError
from vmplan.planners.placement import Choice, Placement
from vmplan.runtime.writer import Writer
from vmplan.state.state import State

_CHUNK = 400
_CHUNK_SECONDS = 0.05


class Cycles:
    def __init__(self, writer: Writer, placement: Placement, *, self_timed: bool) -> None:
        self.running = False
        self._writer = writer
        self._placement = placement
        self._self_timed = self_timed
        self._alarm = math.inf
        self._due = anyio.Event()
        self._ended = anyio.Event()

    def consider(self, state: State) -> None:
        """Start a cycle if one is due, or set the alarm for it."""
        cadence = state.cadence
        if cadence.urgent or (self._self_timed and cadence.due_at < self._alarm):
            self._due.set()

    async def catch_up(self) -> None:
        """Wait for the cycle that is running or due, if any."""
        if self.running or self._writer.state.cadence.urgent:
            await self._ended.wait()

    async def run(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="vmplan-cycle")
        try:
            while True:
                with anyio.move_on_after(self._alarm - self._writer.clock()) as alarm:
                    await self._due.wait()
                self._due, self._alarm = anyio.Event(), math.inf
                # A failed commit leaves a cycle due, and the next good one sets it off.
                with contextlib.suppress(StoreError, Closed):
                    cadence = self._writer.state.cadence
                    if cadence.urgent or alarm.cancelled_caught:
                        await self._cycle(thread)
                        self._writer.wake()  # Those who wait for quiet look after each batch.
                    if self._self_timed:
                        self._alarm = self._writer.state.cadence.due_at
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
            self._ended.set()

    async def _cycle(self, thread: ThreadPoolExecutor) -> None:
        writer, state = self._writer, self._writer.state
        state.cadence.begin()
        self.running = True
        try:
            if waiting := list(state.inventory.waiting.values()):
                hosts = state.inventory.columns().copy()
                choices = self._placement.choices(hosts, waiting, writer.clock())
                loop, more = asyncio.get_running_loop(), True
                while more:
                    chunk, more = await loop.run_in_executor(thread, _take, choices, loop.time)
                    if chunk:
                        await self._admit(chunk)
                if writer.state.inventory.waiting:
                    writer.state.cadence.left_waiting(writer.clock())
        finally:
            self.running = False
            self._ended.set()
            self._ended = anyio.Event()

    async def _admit(self, chunk: list[Choice]) -> None:
        await self._writer.call(lambda state, now: state.place(chunk, now))


def _take(choices: Iterator[Choice], time: Callable[[], float]) -> tuple[list[Choice], bool]:
    chunk, stop = [], time() + _CHUNK_SECONDS
    for choice in choices:
        chunk.append(choice)
        if len(chunk) == _CHUNK or time() > stop:
            return chunk, True
    return chunk, False
