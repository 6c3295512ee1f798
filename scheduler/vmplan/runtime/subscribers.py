"""Callers' waits on the state. They see only what is committed.

A waiter is checked only when a commit touches its subject, so idle waiters cost nothing.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import anyio
import attrs

from vmplan.errors import InputError, StoreError
from vmplan.plan.states import ActionRecord
from vmplan.plan.submission import Receipt
from vmplan.runtime.watches import Watches
from vmplan.runtime.writer import Commit, Writer
from vmplan.state.state import State

T = TypeVar("T")

EVERY_COMMIT = None
"""The subject that every commit touches."""


@attrs.define(eq=False)
class _Waiter:
    check: Callable[[State], Any]
    done: anyio.Event = attrs.Factory(anyio.Event)
    armed: bool = False
    """Whether the steps that were queued before the wait began have run."""
    result: Any = None
    error: StoreError | None = None
    refusal: InputError | None = None
    """What `check` has raised."""

    def look(self, state: State) -> None:
        if self.armed and self.result is None and self.refusal is None:
            try:
                self.result = self.check(state)
            except InputError as refusal:
                self.refusal = refusal
        if self.result is not None or self.refusal is not None:
            self.done.set()


class Subscribers:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiters: dict[Hashable, dict[_Waiter, None]] = {}
        self._touched: set[Hashable] = set()
        self._watches = Watches()

    async def until(self, subject: Hashable, check: Callable[[State], T | None]) -> T:
        """Wait until `check` returns something other than None, and return that.

        `subject` is a VM's ID, an `ActionWatch`, or `EVERY_COMMIT`. An `InputError` that
        `check` raises ends the wait too.
        """
        self._writer.check_open()
        waiter = _Waiter(check)
        waiters = self._waiters.setdefault(subject, {})
        waiters[waiter] = None

        def arm(state: State, now: float) -> None:
            waiter.armed = True
            self._touched.add(subject)

        # The first check goes through the writer, so that it follows the caller's earlier commands.
        self._writer.post(arm, answers=True)
        try:
            await waiter.done.wait()
        finally:
            del waiters[waiter]
            if not waiters:
                del self._waiters[subject]
        if waiter.refusal is not None:
            raise waiter.refusal
        if waiter.result is None:
            self._writer.check_open()
            raise type(waiter.error or StoreError())(str(waiter.error))
        result: T = waiter.result
        return result

    async def ends(
        self, action_ids: Iterable[int], receipt: Receipt | None = None
    ) -> dict[int, ActionRecord]:
        """Wait until none of these actions is live.

        Returns the final records that the ledger had.
        """
        with self._watches.watching(action_ids, receipt) as watch:
            await self.until(watch, lambda state: not watch.open or None)
        return watch.ended

    def committed(self, state: State, commit: Commit) -> None:
        journal = commit.journal
        self._touched.update(self._watches.committed(state.ledger, commit))
        if commit.reloaded:
            self._touched.update(self._waiters)
        if len(self._waiters) > (EVERY_COMMIT in self._waiters):
            self._touched.update(record.action.vm for record in journal.actions)
            self._touched.update(record.vm.id for record in journal.vms)
        for subject in (EVERY_COMMIT, *self._touched):
            for waiter in self._waiters.get(subject, ()):
                waiter.look(state)
        self._touched.clear()

    def close(self) -> None:
        self.fail(None)

    def fail(self, error: StoreError | None) -> None:
        """End every wait with a store's error, or with None because the writer is closed."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.error = error
                waiter.done.set()
