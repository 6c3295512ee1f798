"""The fault injector, which also holds a run's random numbers, trace and verdict.

Each seed switches on its own subset of the faults (swarm testing), since a run that has them all
rarely gets far enough for any one of them to matter.
"""

import asyncio
import random
import traceback
from collections import Counter
from collections.abc import Coroutine
from enum import StrEnum
from typing import Any

_EPOCH = 10_000.0
_MAX_CLOCK_READS = 20_000


class Fault(StrEnum):
    CRASH_BEFORE_COMMIT = "crash before a commit"
    CRASH_AFTER_COMMIT = "crash after a commit"
    CRASH = "crash at any moment"
    RESTART = "clean restart"
    COMMIT_LOST = "failed commit that did not land"
    COMMIT_LANDED = "failed commit that landed"
    COMMIT_SLOW = "slow commit"
    READ_FAILED = "failed read"
    CUT_OFF = "owner cut off from the store"
    REPORT_LOST = "lost report"
    REPORT_LATE = "late report"
    REPORT_REPEATED = "repeated report"
    HANG_BEFORE = "driver hangs before the effect"
    HANG_AFTER = "driver hangs after the effect"
    THROW_BEFORE = "driver throws before the effect"
    THROW_AFTER = "driver throws after the effect"
    JOB_FAILED = "operation fails"
    JOB_SLOW = "operation outlasts its deadline"
    PROBE_FAILED = "failing probe"
    PROBE_LATE = "late probe"
    HOST_LOST = "host lost"
    CLOCK_FORWARD = "clock jumps forward"
    CLOCK_BACK = "clock jumps back"
    REFUSAL = "refusal that is not the host's fault"
    FINAL_REFUSAL = "refusal that is not to be retried"
    INVENTORY_LATE = "late inventory"
    INVENTORY_SLOW = "inventory that is read while VMs move"
    HOSTS_LEFT_OUT = "inventory without some hosts' VMs"
    OFF_LEFT_OUT = "inventory without stopped VMs"
    HOST_SILENT = "live host that does not answer an inventory"
    HOST_GIVEN_TWICE = "host given twice"
    VM_LISTED_TWICE = "VM listed on a second host"
    VM_ON_UNKNOWN_HOST = "VM listed on an unknown host"
    GUEST_SWITCHED = "guest stops or starts"
    GUEST_CRASHES = "guest crashes"
    GUEST_PAUSES = "guest pauses or wakes"
    GUEST_APPEARS = "guest appears"
    GUEST_VANISHES = "guest vanishes"
    GUEST_MOVES = "guest moves"
    GUEST_COPIED = "guest starts on a second host"
    GUEST_REDEFINED = "guest's facts change"
    ORPHAN = "guest of a finished application"
    UNMANAGED = "unmanaged guest"
    HOST_CUT_OFF = "host out of reach for a while"
    OUTAGE = "most hosts out of reach for a while"
    FENCE_CONFIRMED_LATE = "fence that is confirmed long after its effect"
    JOB_STUCK = "operation runs until it is aborted"
    DOWNLOAD_FAILED = "download fails"
    IMAGE_BROKEN = "image that no prefetch can get"
    ABORT_FAILED = "abort throws or hangs"
    ABORT_LATE = "abort comes too late"
    PROGRESS_FAILED = "progress throws or hangs"


_CHANCES = {
    Fault.CRASH_BEFORE_COMMIT: 0.015,
    Fault.CRASH_AFTER_COMMIT: 0.015,
    Fault.COMMIT_LOST: 0.03,
    Fault.COMMIT_LANDED: 0.04,
    Fault.COMMIT_SLOW: 0.06,
    Fault.READ_FAILED: 0.03,
    Fault.REPORT_LOST: 0.25,
    Fault.REPORT_LATE: 0.25,
    Fault.REPORT_REPEATED: 0.25,
    Fault.PROBE_FAILED: 0.25,
    Fault.PROBE_LATE: 0.25,
    Fault.FINAL_REFUSAL: 0.03,
    Fault.INVENTORY_LATE: 0.25,
    Fault.INVENTORY_SLOW: 0.25,
    Fault.HOSTS_LEFT_OUT: 0.25,
    Fault.OFF_LEFT_OUT: 0.2,
    Fault.HOST_SILENT: 0.05,
    Fault.VM_LISTED_TWICE: 0.03,
    Fault.GUEST_APPEARS: 0.05,
    Fault.GUEST_VANISHES: 0.05,
    Fault.ORPHAN: 0.03,
    Fault.UNMANAGED: 0.03,
    Fault.OUTAGE: 0.05,
    Fault.FENCE_CONFIRMED_LATE: 0.33,
    Fault.JOB_STUCK: 0.05,
    Fault.DOWNLOAD_FAILED: 0.25,
    Fault.ABORT_FAILED: 0.5,
    Fault.ABORT_LATE: 0.5,
    Fault.PROGRESS_FAILED: 0.5,
}
"""The chance of a fault at each opportunity. The others have `_DEFAULT_CHANCE`."""
_DEFAULT_CHANCE = 0.1


class FaultInjector:
    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.chances = {
            fault: _CHANCES.get(fault, _DEFAULT_CHANCE) * rng.choice((0, 0, 0, 1, 1, 3))
            for fault in Fault
        }
        self.counts: Counter[str] = Counter()
        """How often each fault was injected, and each other notable event happened."""
        self.trace: list[tuple[float, str]] = []
        self._loop = asyncio.get_running_loop()
        self.verdict: asyncio.Future[str | None] = self._loop.create_future()
        self.skew = _EPOCH
        """How far the controllers' clock is ahead of the fleet's."""
        self._clock_reads = 0
        self._tasks: dict[asyncio.Task[None], None] = {}

    def now(self) -> float:
        """The fleet's time. To look the running loop up each time would cost a system call."""
        return round(self._loop.time(), 6)

    def clock(self) -> float:
        """The controllers' time."""
        self._clock_reads += 1
        if self._clock_reads == _MAX_CLOCK_READS:
            self.fail("the controller spins")
        return self.skew + self._loop.time()

    def inject(self, fault: Fault, where: object = "") -> bool:
        """Decide whether a fault happens now, and log it if so. The caller brings it about."""
        if self.rng.random() >= self.chances.get(fault, 0):
            return False
        self.counts[fault.value] += 1
        self.log(f"FAULT {fault} {where}".rstrip())
        return True

    def stop_faults(self) -> None:
        self.log("the faults stop")
        self.chances = {}

    def maybe(self, chance: float) -> bool:
        return self.rng.random() < chance

    async def sleep(self, least: float, most: float) -> None:
        await asyncio.sleep(self.rng.uniform(least, most))

    def log(self, text: str) -> None:
        if not self.verdict.done():
            self.trace.append((self.now(), text))

    def fail(self, why: str) -> None:
        """Fail the run. Raising would not do, since the controller survives a driver's errors."""
        if not self.verdict.done():
            self.log(f"BROKEN {why}")
            self.verdict.set_result(why)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task whose exception fails the run."""
        self._tasks[task := asyncio.create_task(work)] = None
        task.add_done_callback(self._ended)
        return task

    async def stop(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self.raised(error)

    def raised(self, error: BaseException) -> None:
        self.log("".join(traceback.format_exception(error)).rstrip())
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self.fail(f"unexpected {error!r}")
