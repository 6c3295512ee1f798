"""An owner for `test_failover.py` to kill, stop and starve. Its one argument is JSON: see `main`.

It submits plans until its standard input ends, and prints what is acknowledged. Its infrastructure
is a file with a line for each time that an action took effect.
"""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from vmplan import Action, DatabaseInUse, Executor, Limits, Outcome, Plan, StoreError
from vmplan.state.persistence.tables import ACTIONS
from vmplan.stores.location import store_at

LIMITS = Limits(per_host=2, probe_interval=0.05)


class Infrastructure:
    """Not idempotent: an action that is sent twice takes effect twice."""

    def __init__(self, folder, fenced=False, passing=lambda place: False):
        self.effects, self.fence = Path(folder, "effects"), Path(folder, "fence")
        self.effects.touch()
        self.fenced, self.passing = fenced, passing

    async def apply(self, action):
        if self.passing("waiting-in-apply"):
            await asyncio.sleep(0.005)
        self.passing("before-effect")
        if self.fenced and action.epoch < self.highest_epoch():
            print("fenced", flush=True)
            return Outcome.UNKNOWN
        with self.effects.open("a") as file:
            print(action.id, action.vm, action.epoch, file=file)
        return Outcome.DONE

    async def probe(self, action):
        if self.fenced and action.epoch > self.highest_epoch():
            self.fence.write_text(str(action.epoch))
        return Outcome.DONE if action.id in self.ids() else Outcome.ABSENT

    def highest_epoch(self):
        return int(self.fence.read_text()) if self.fence.exists() else 0

    def lines(self):
        return [line.split() for line in self.effects.read_text().splitlines()]

    def ids(self):
        return [int(line[0]) for line in self.lines()]


async def main(database, folder, lease=10, tick=0.05, stop_at=None, fenced=False):
    store, armed = store_at(database, lease=lease), False
    commit = store.commit

    def passing(place):
        nonlocal armed
        if here := armed and place == stop_at:
            armed = False
            os.kill(os.getpid(), signal.SIGSTOP)
        return here

    async def trapped_commit(changes, now):
        state = ACTIONS.columns.index("state")
        sends = any(row[state] == "applying" for row in changes.put.get(ACTIONS, ()))
        if sends and armed and stop_at == "holding-locks":
            await store._writing.select(
                "BEGIN; UPDATE owner SET process = process; UPDATE actions SET vm = vm;"
                " UPDATE vmplan.shards SET process = process"
            )
            passing("holding-locks")
        if sends:
            passing("before-commit")
        await commit(changes, now)
        if sends:
            passing("after-commit")

    store.commit = trapped_commit
    told_to_end = asyncio.Event()
    asyncio.get_running_loop().add_reader(0, told_to_end.set)
    driver = Infrastructure(folder, fenced, passing)
    async with contextlib.AsyncExitStack() as stack:
        executor = None
        while executor is None:
            with contextlib.suppress(StoreError):  # So short a lease can end during a start.
                opening = Executor.open(store, driver, limits=LIMITS, tick=tick, standby=True)
                executor = await stack.enter_async_context(opening)
        receipts = []
        for number in itertools.count():
            try:
                if told_to_end.is_set():
                    await executor.idle()
                    break
                name = f"vm{os.getpid()}.{number}"
                plan = Plan([Action.deploy(f"{name}.{i}", host=f"h{i % 2}") for i in range(5)])
                receipt = await executor.submit(plan)
                print("acknowledged", *(action.id for action in receipt.accepted), flush=True)
                armed |= len(receipts) == 3
                receipts.append(receipt)
                if tick is None:
                    await executor.tick()
            except DatabaseInUse as error:
                print("deposed", error, flush=True)
                await told_to_end.wait()  # Time for it to send what it must not.
                break
            except StoreError as error:
                print("failed", error, flush=True)
            await asyncio.sleep(0.02)


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
