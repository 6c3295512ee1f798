"""Calls the driver's `abort` for each committed abort, and retries it until it succeeds."""

import asyncio
import logging
import math

from vmplan.backoff import backoff
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.driver import Driver
from vmplan.runtime.invocation import call_driver, for_driver, start_task
from vmplan.runtime.writer import Writer
from vmplan.state.state import State

log = logging.getLogger("vmplan")

_LONGEST_PAUSE = 60.0


class Aborts:
    def __init__(self, driver: Driver, writer: Writer, epoch: int) -> None:
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self._driver = driver
        self._writer = writer
        self._epoch = epoch
        self._tries: dict[int, tuple[int, float]] = {}
        """By action ID: how often `abort` has failed, and when it is next called."""

    def follow(self, state: State) -> None:
        """After a commit, start the calls that are due."""
        ledger, driver = state.ledger, state.settings.driver
        if not (ledger.aborting or self._tries):
            return
        now = self._writer.clock()
        self._tries = {i: self._tries.get(i, (0, now)) for i in sorted(ledger.aborting)}
        if not (driver.aborts and self._writer.lease.held):
            return
        for action_id, (tries, due_at) in self._tries.items():
            action = ledger.records[action_id].action
            hosts = {action.host, action.source or action.host}
            reachable = action.is_fence or hosts - ledger.unreachable
            able = action.operation in ledger.operations and driver.can_abort(action.operation)
            if due_at <= now and reachable and able:
                self._tries[action_id] = tries, math.inf
                handed = for_driver(state, action, self._epoch)
                call = self._abort(handed, tries, ledger.limits.probe_timeout)
                self.tasks[action_id] = start_task(call)

    async def _abort(self, action: Action, tries: int, timeout: float) -> None:
        async with asyncio.timeout(timeout) as limit:
            outcome, detail, _ = await call_driver(self._ask, action, "abort")
        del self.tasks[action.id]
        if outcome is Outcome.DONE or self._writer.closed:
            return
        if limit.expired():
            detail = f"abort gave no answer in {timeout:g}s"
        if not tries:
            log.warning("the abort of %s is tried again: %s", action, detail)
        why = f"an attempt to abort it has failed: {detail}"
        self._writer.post(lambda state, now: state.ledger.note_progress(action.id, why))
        pause = backoff(tries, longest=_LONGEST_PAUSE)
        self._tries[action.id] = tries + 1, self._writer.clock() + pause

    async def _ask(self, action: Action) -> Outcome:
        await self._driver.abort(action)
        return Outcome.DONE
