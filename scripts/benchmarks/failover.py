"""On PostgreSQL: how soon a standby sends after the owner is killed, and the rate of actions."""

import asyncio
import multiprocessing
import os
import queue
import random
import time

from benchmarks import durable
from benchmarks.trial import Figures, TrialFailed
from benchmarks.workload import Instant, deploys
from vmplan import Action, Executor, Outcome, Plan

_TIMEOUT = 120


class _Announcing(Instant):
    """Puts the time of its first action on a queue."""

    def __init__(self, first_sends: multiprocessing.Queue) -> None:
        super().__init__()
        self._first_sends = first_sends

    async def apply(self, action: Action) -> Outcome:
        if not self.applied:
            self._first_sends.put(time.monotonic())
        return await super().apply(action)

    async def probe(self, action: Action) -> Outcome:
        return Outcome.ABSENT


def _contend(lease: float, first_sends: multiprocessing.Queue) -> None:
    """Stand by, then own the shard and keep it busy until killed."""

    async def run() -> None:
        url, driver = os.environ["VMPLAN_DB"], _Announcing(first_sends)
        async with Executor.open(url, driver, standby=True, lease=lease) as executor:
            while True:
                await executor.submit(Plan(deploys(range(10))))
                await asyncio.sleep(0.05)

    asyncio.run(run())


def takeover(lease: float) -> Figures:
    first_sends = multiprocessing.Queue()
    owner, standby = (
        multiprocessing.Process(target=_contend, args=(lease, first_sends), daemon=True)
        for _ in range(2)
    )
    try:
        owner.start()
        first_sends.get(timeout=_TIMEOUT)
        standby.start()
        time.sleep(2 + random.uniform(0, lease / 5))  # At any point between two renewals.
        owner.kill()
        killed_at = time.monotonic()
        return {"seconds": first_sends.get(timeout=_TIMEOUT) - killed_at}
    except queue.Empty:
        raise TrialFailed(f"no executor sent anything for {_TIMEOUT} s") from None


async def on_postgres(count: int) -> Figures:
    return await durable.executor(count, os.environ["VMPLAN_DB"])
