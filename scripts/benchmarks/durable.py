"""No-op actions on SQLite with full sync. Each is committed as submitted, as sent and as done."""

import asyncio
import itertools
import time
from pathlib import Path

import aiosqlite

from benchmarks.trial import Figures, require, resident
from benchmarks.workload import Instant, deploys
from vmplan import ActionState, EventsLost, Executor, Limits, Plan

IN_FLIGHT = 30


async def executor(count: int, database: str = "state.db") -> Figures:
    driver = Instant()
    async with Executor.open(database, driver, limits=Limits(per_cluster=IN_FLIGHT)) as running:
        began = time.perf_counter()
        await running.submit(Plan(deploys(range(count))))
        await running.idle()
        seconds = time.perf_counter() - began
        done = await running.history(state=ActionState.DONE, limit=count)
    require(len(done) == driver.applied == count, f"{len(done)} of {count} actions were done")
    return {"rate": count / seconds}


async def bare(count: int) -> Figures:
    """The limit: one commit holds the "done" of 30 actions and the "sent" of the next 30."""

    async def apply(action: int) -> tuple[str, int]:
        return "done", action

    async with aiosqlite.connect("bare.db") as db:
        await db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE actions (id INTEGER PRIMARY KEY, vm TEXT, host TEXT, state TEXT)"
        )
        began = time.perf_counter()
        rows = [(i, f"vm{i:07}", f"h{i % 100}") for i in range(count)]
        await db.executemany("INSERT INTO actions VALUES (?, ?, ?, 'ready')", rows)
        await db.commit()
        ready, results = iter(range(count)), []
        while (sent := list(itertools.islice(ready, IN_FLIGHT))) or results:
            changes = results + [("sent", action) for action in sent]
            await db.executemany("UPDATE actions SET state = ? WHERE id = ?", changes)
            await db.commit()
            results = await asyncio.gather(*map(apply, sent))
        seconds = time.perf_counter() - began
        ((done,),) = await db.execute_fetchall("SELECT count(*) FROM actions WHERE state = 'done'")
    require(done == count, f"{done} of {count} actions were done")
    return {"rate": count / seconds}


async def endurance(count: int) -> Figures:
    """Rate, memory, database size and stored events at each tenth of a long run.

    The history and the events keep a tenth of the run, and an action makes three events.
    Each plan is submitted before the one before it has ended, so the placement plan never closes.
    """
    tenth, size = count // 10, min(count // 100, 1000)
    driver, figures = Instant(), {}
    limits = Limits(per_cluster=IN_FLIGHT, history=tenth, events=3 * tenth)
    async with Executor.open("state.db", driver, limits=limits) as running:
        began = time.perf_counter()
        ahead = await running.submit(Plan(deploys(range(size))))
        for done in range(size, count + 1, size):
            receipt = ahead
            if done < count:
                ahead = await running.submit(Plan(deploys(range(done, done + size))))
            states = [record.state for record in await running.wait(receipt)]
            require(states == [ActionState.DONE] * size, f"an action before #{done} was not done")
            if done % tenth == 0:
                now, mark = time.perf_counter(), done // tenth
                stored = sum(file.stat().st_size for file in Path().glob("state.db*"))
                figures[f"rate {mark}"] = tenth / (now - began)
                figures[f"memory {mark}"] = resident()
                figures[f"database {mark}"] = stored / 2**20
                figures[f"events {mark}"] = await _replayable(running)
                began = time.perf_counter()
    require(driver.applied == count, f"{driver.applied} of {count} actions were sent")
    return figures


async def _replayable(running: Executor) -> int:
    """How many events a client could resume from. The oldest of them is read."""
    try:
        stream = running.events(after=0)
    except EventsLost as lost:
        stream = running.events(after=lost.oldest - 1)
    return running.events().seq - (await anext(stream)).seq + 1
