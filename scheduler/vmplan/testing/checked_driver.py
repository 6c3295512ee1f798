"""Calls a driver as the executor would, and raises `AssertionError` for a wrong outcome."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

import anyio
import attrs

from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.driver import Driver

NO_EFFECT = Outcome.FAILED, Outcome.ABSENT

# Drivers may remember an action by its ID, so these differ from one test run to the next.
_ids = itertools.count(int(time.time() * 100))


class CheckedDriver:
    """A driver whose `ActionFailed` becomes `Outcome.FAILED`, and whose waits have a time limit."""

    def __init__(self, driver: Driver, *, timeout: float, poll: float) -> None:
        self.wrapped = driver
        self._timeout, self._poll = timeout, poll

    async def probe(self, action: Action) -> Outcome:
        if getattr(self.wrapped, "probe", None) is None:
            why = "the driver has no probe, so nothing can be recovered after a crash"
            raise AssertionError(why)
        try:
            return await self.wrapped.probe(action)
        except ActionFailed:
            return Outcome.FAILED

    async def run(self, action: Action) -> Outcome:
        """Apply an action, and wait for its outcome."""
        outcome = await self._apply(action)
        return await self.settle(action) if outcome is Outcome.RUNNING else outcome

    async def settle(self, action: Action) -> Outcome:
        """Probe an action until its outcome is definite, or the time is up."""
        outcome = Outcome.UNKNOWN
        with anyio.move_on_after(self._timeout):
            while (outcome := await self.probe(action)) in (Outcome.RUNNING, Outcome.UNKNOWN):
                await anyio.sleep(self._poll)
        return outcome

    async def succeed(self, action: Action) -> None:
        expect(await self.run(action), action, Outcome.DONE)

    async def fail(self, action: Action) -> None:
        expect(await self.run(action), action, Outcome.FAILED)
        expect(await self.probe(action), f"the probe of the failed {action}", *NO_EFFECT)

    async def carry_out(self, action: Action) -> None:
        """As `succeed`, with a probe before and after."""
        expect(await self.probe(action), f"the unsent {action}", Outcome.ABSENT)
        await self.succeed(action)
        expect(await self.probe(action), f"the probe after {action}", Outcome.DONE)

    @contextlib.asynccontextmanager
    async def applying(self, action: Action) -> AsyncIterator[asyncio.Task[Outcome]]:
        """Begin an `apply`, and cancel it at the end of the block, as a stop of vmplan does."""
        call = asyncio.create_task(self._apply(action))
        try:
            await asyncio.wait([call], timeout=self._poll)
            yield call
        finally:
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)

    async def abort(self, action: Action) -> None:
        for _ in range(2):  # vmplan may repeat an abort.
            with anyio.fail_after(self._timeout):
                await self.wrapped.abort(action)

    async def result_after_abort(self, action: Action, call: asyncio.Task[Outcome]) -> Outcome:
        """How an aborted action ends. If `apply` gives no result, the probes do."""
        await asyncio.wait([call])
        if call.exception() is None and call.result() in (Outcome.DONE, Outcome.FAILED):
            return call.result()
        return await self.settle(action)

    async def complete_aborted(self, action: Action, found: Outcome) -> None:
        """Check that an aborted action ended as it said, and do it again if it took no effect."""
        expect(found, f"the aborted {action}", Outcome.DONE, *NO_EFFECT)
        if found is Outcome.DONE:
            expect(await self.probe(action), f"the probe after {action}", Outcome.DONE)
            return
        await anyio.sleep(self._poll * 2)
        expect(await self.probe(action), f"the probe of the aborted {action}", *NO_EFFECT)
        again = with_new_id(action)
        expect(await self.probe(again), f"after an abort, the unsent {again}", Outcome.ABSENT)
        expect(await self.run(again), f"after an abort, {again}", Outcome.DONE)

    async def _apply(self, action: Action) -> Outcome:
        try:
            with anyio.fail_after(self._timeout):
                outcome = await self.wrapped.apply(action)
        except ActionFailed:
            return Outcome.FAILED
        expect(outcome, f"apply({action})", Outcome.DONE, Outcome.RUNNING)
        return outcome


def new_id() -> int:
    return next(_ids)


def with_new_id(action: Action) -> Action:
    return attrs.evolve(action, id=new_id())


def expect(found: object, what: str | Action, *allowed: Outcome) -> None:
    if not any(found is outcome for outcome in allowed):
        raise AssertionError(f"{what} must be {' or '.join(allowed)}, but is {found!r}")
