"""Makes the N+1 searches that a status or a scrape has left undone, on a snapshot and a thread.

Each survey answers one such reading, so a controller that nobody reads makes none.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import anyio

from vmplan.errors import StoreError
from vmplan.runtime.writer import Writer

log = logging.getLogger("vmplan")

_EFFORT_PER_STEP = 100_000
"""A survey goes in steps of about 0.1 s, so that its thread ends soon after the controller."""
_REST = 3
"""After a survey, its thread rests this many times as long, to leave the GIL to the others."""


class Surveyor:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._wanted = False
        self._wakeup = anyio.Event()

    def note_unchecked(self, hosts: int) -> None:
        """Learn how many hosts the latest reading has left unchecked."""
        self._wanted = hosts > 0
        if self._wanted and not self._writer.closed:  # Once it is closed, any thread may read.
            self._wakeup.set()

    async def run(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="vmplan-survey")
        try:
            while True:
                await self._wakeup.wait()
                self._wakeup = anyio.Event()
                if self._wanted:
                    began = anyio.current_time()
                    await self._survey(thread)
                    await anyio.sleep(_REST * (anyio.current_time() - began))
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    async def _survey(self, thread: ThreadPoolExecutor) -> None:
        run = asyncio.get_running_loop().run_in_executor
        try:
            state = self._writer.state
            watch = state.watch
            begin = watch.prepare(state.snapshot(), state.inventory.placed)
            del state  # It may be a large batch's copy, which should not outlive that batch.
            survey = await run(thread, begin)
            while not survey.done:
                await run(thread, survey.advance, _EFFORT_PER_STEP)
            watch.keep(survey.verdicts())
        except StoreError:
            log.debug("no N+1 survey is made while the state cannot be read")
        except Exception:
            log.exception("an N+1 survey has failed; dispatch goes on")
