"""A busy machine, for `--stalls`: database calls and real event loops pause at random."""

import asyncio
import random
import time

import aiosqlite

from vmplan.simulation.clock import VirtualLoop


def stall(share):
    """Pause in `share` of the calls: mostly for a slow sync's time, now and then for far longer."""
    if random.random() < share:
        time.sleep(random.uniform(0, 0.5 if random.random() < 0.1 else 0.03))


def inject(monkeypatch):
    execute, run_once = aiosqlite.Connection._execute, asyncio.BaseEventLoop._run_once

    async def execute_slowly(connection, call, *arguments, **keywords):
        def slowly():
            stall(0.05)
            result = call(*arguments, **keywords)
            stall(0.05)  # Others can see a commit that its writer has yet to hear of.
            return result

        return await execute(connection, slowly)

    def run_once_slowly(loop):
        if not isinstance(loop, VirtualLoop):
            stall(0.02)
        run_once(loop)

    monkeypatch.setattr(aiosqlite.Connection, "_execute", execute_slowly)
    monkeypatch.setattr(asyncio.BaseEventLoop, "_run_once", run_once_slowly)
