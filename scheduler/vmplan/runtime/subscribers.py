"""Waits on the state. They see only what is committed.

A waiter is checked only when a commit touches its subject, so idle waiters cost nothing.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import anyio
import attrs

from vmplan.errors import InputError, StoreError
from vmplan.plan.states import LIVE, ActionRecord
from vmplan.plan.submission import Receipt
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


@attrs.define(eq=False)
class _Submission:
    unfinished: int
    ended: dict[int, ActionRecord] = attrs.Factory(dict)


class Subscribers:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiters: dict[Hashable, dict[_Waiter, None]] = {}
        self._touched: set[Hashable] = set()
        self._submissions = weakref.WeakKeyDictionary[Receipt, _Submission]()
        self._submission_of: dict[int, _Submission] = {}

    async def until(self, subject: Hashable, check: Callable[[State], T | None]) -> T:
        """Wait until `check` returns something other than None, and return that.

        `subject` is a VM's ID, a submission, or `EVERY_COMMIT`.
        """
        self._writer.check_open()
        waiter = _Waiter(check)
        waiters = self._waiters.setdefault(subject, {})
        waiters[waiter] = None

        def arm(state: State, now: float) -> None:
            waiter.armed = True
            self._touched.add(subject)

        # The first check goes through the writer, so that it follows the caller's earlier commands.
        self._writer.post(arm)
        try:
            await waiter.done.wait()
        finally:
            del waiters[waiter]
            if not waiters:
                del self._waiters[subject]
        if waiter.result is None:
            self._writer.check_open()
            raise type(waiter.error or StoreError())(str(waiter.error))
        result: T = waiter.result
        return result

    async def results(self, receipt: Receipt) -> list[ActionRecord]:
        if receipt not in self._submissions:
            raise InputError("the receipt is not from this run; use wait_for or history")
        submission = self._submissions[receipt]
        ended = await self.until(
            submission, lambda _: None if submission.unfinished else submission.ended
        )
        return [ended[action.id] for action in receipt.accepted]

    def committed(self, state: State, commit: Commit) -> None:
        journal = commit.journal
        for receipt in commit.results:
            if isinstance(receipt, Receipt):
                submission = self._submissions[receipt] = _Submission(len(receipt.accepted))
                self._submission_of.update((action.id, submission) for action in receipt.accepted)
        for record in journal.actions:
            if record.state not in LIVE:
                self._action_ended(record)
        if commit.reloaded:
            self._touched.update(self._waiters)
            for action_id in list(self._submission_of):
                ledger = state.ledger
                found = ledger.records.get(action_id) or ledger.recent.get(action_id)
                if found is not None and found.state not in LIVE:
                    self._action_ended(found)
        if self._waiters:
            self._touched.update(record.action.vm for record in journal.actions)
            self._touched.update(record.vm.id for record in journal.vms)
            for subject in (EVERY_COMMIT, *self._touched):
                for waiter in self._waiters.get(subject, ()):
                    if waiter.armed and waiter.result is None:
                        waiter.result = waiter.check(state)
                    if waiter.result is not None:
                        waiter.done.set()
        self._touched.clear()

    def close(self) -> None:
        self.fail(None)

    def fail(self, error: StoreError | None) -> None:
        """End every wait: by an error of the store, or with None because the writer is closed."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.error = error
                waiter.done.set()

    def _action_ended(self, record: ActionRecord) -> None:
        if submission := self._submission_of.pop(record.action.id, None):
            submission.ended[record.action.id] = record
            submission.unfinished -= 1
            self._touched.add(submission)
