"""One round: on an empty database, kill one owner after another, and let the last one finish.

Each owner is forked from this process, which has imported vmplan already.
"""

import asyncio
import contextlib
import multiprocessing
import os
import select
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from tests.kills.checker import Checker
from tests.kills.journal import Journal
from tests.kills.owner import COMMIT_BEGINS, OwnerProcess
from vmplan.stores.location import is_postgres

_PATIENCE = 120
"""Seconds after which an owner counts as hung."""
_MOST_SIGNS = 2, 20, 60, 100
"""Bounds on an owner's life, of which each draws one. A commit is two signs."""
_START = 3
"""An owner is still starting until it has sent this many signs."""


class _Child:
    def __init__(self, database: str, journal: Path, seed: float, *, last: bool) -> None:
        self.signs = b""
        self._pipe, theirs = os.pipe()

        def live() -> None:
            asyncio.run(OwnerProcess(database, journal, theirs, seed).live(last=last))

        self.process = multiprocessing.get_context("fork").Process(target=live)
        self.process.start()
        os.close(theirs)

    def wait_for_signs(self, count: float) -> None:
        """Return once it has sent that many, or has ended."""
        deadline = time.monotonic() + _PATIENCE
        while len(self.signs) < count:
            if not select.select([self._pipe], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError
            if not (more := os.read(self._pipe, 4096)):
                self.process.join()
                return
            self.signs += more

    def kill(self) -> None:
        self.process.kill()
        self.wait_for_signs(float("inf"))

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        os.close(self._pipe)

    @property
    def moment(self) -> str:
        if len(self.signs) < _START:
            return "during the start"
        return "during a commit" if self.signs.endswith(COMMIT_BEGINS) else "between commits"


def run_round(database: str, path: Path, kills: int, rng: Random) -> Checker:
    """Returns the checker, at the first fault or at the end. `path` is the new journal."""
    checker = Checker()
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(contextlib.closing(Journal(path, checker.apply)))

        def children() -> Iterator[_Child]:
            for number in range(kills + 1):
                child = _Child(database, path, rng.random(), last=number == kills)
                yield stack.enter_context(contextlib.closing(child))

        try:
            _kill_in_turn(children(), kills, is_postgres(database), journal, checker, rng)
        except TimeoutError:
            journal.record("hang")
            checker.faults.append(f"an owner hangs for {_PATIENCE} s")
    return checker


def _kill_in_turn(
    children: Iterator[_Child],
    kills: int,
    with_standby: bool,
    journal: Journal,
    checker: Checker,
    rng: Random,
) -> None:
    owner = next(children)
    for _ in range(kills):
        owner.wait_for_signs(1)
        standby = next(children) if with_standby else None
        owner.wait_for_signs(rng.randint(0, rng.choice(_MOST_SIGNS)))
        time.sleep(rng.choice((0, 0.002, 0.02)) * rng.random())
        owner.kill()
        if owner.process.exitcode == -signal.SIGKILL:
            journal.record("kill", moment=owner.moment)
        elif owner.process.exitcode == 0 and with_standby:
            checker.counts["owners that were deposed before their kill"] += 1
        else:
            checker.faults.append(f"an owner exits with status {owner.process.exitcode}")
        if checker.faults:
            return
        owner = standby or next(children)
    owner.wait_for_signs(float("inf"))
    journal.record("end")
    if not checker.finished:
        checker.faults.append(f"the last owner exits with status {owner.process.exitcode}")
