"""Keeps the final records of the actions that callers wait for.

The ledger soon forgets a settled action, so its record is copied here when it is committed. A
receipt is watched from its own commit for as long as the caller keeps it, and an ID for the length
of the wait. An action that ended earlier is looked up in the ledger, or else in the history.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import attrs

from vmplan.plan.ledger import Ledger
from vmplan.plan.states import LIVE, ActionRecord
from vmplan.plan.submission import Receipt
from vmplan.runtime.writer import Commit


@attrs.define(eq=False)
class ActionWatch:
    """A set of awaited actions. One that is neither `open` nor `ended` is unknown to the ledger."""

    open: set[int]
    ended: dict[int, ActionRecord] = attrs.Factory(dict)


class Watches:
    def __init__(self) -> None:
        self._of_receipt = weakref.WeakKeyDictionary[Receipt, ActionWatch]()
        self._of_action: dict[int, tuple[ActionWatch, ...]] = {}
        self._new: list[ActionWatch] = []
        """The watches whose actions have not been looked up in the ledger yet."""

    @contextlib.contextmanager
    def watching(self, action_ids: Iterable[int], receipt: Receipt | None) -> Iterator[ActionWatch]:
        """Yield a receipt's own watch if it has one, or else a watch that lasts for the block."""
        if receipt is not None and receipt in self._of_receipt:
            yield self._of_receipt[receipt]
            return
        watch = self._begin(action_ids)
        try:
            yield watch
        finally:
            for action_id in watch.open:
                others = tuple(w for w in self._of_action.pop(action_id) if w is not watch)
                if others:
                    self._of_action[action_id] = others
            watch.open.clear()

    def committed(self, ledger: Ledger, commit: Commit) -> list[ActionWatch]:
        """Update the watches after a commit. Returns those whose last open action has ended."""
        for result in commit.results:
            if isinstance(result, Receipt):
                self._of_receipt[result] = self._begin(action.id for action in result.accepted)
        complete: list[ActionWatch] = []
        for record in commit.journal.actions:
            if record.state not in LIVE:
                self._end(record.action.id, record, complete)
        if commit.reloaded or self._new:
            new = [action_id for watch in self._new for action_id in watch.open]
            self._new.clear()
            # After a reload, actions may have ended in a commit that reported failure.
            for action_id in list(self._of_action) if commit.reloaded else new:
                found = ledger.find(action_id)
                if found is None or found.state not in LIVE:
                    self._end(action_id, found, complete)
        return complete

    def _begin(self, action_ids: Iterable[int]) -> ActionWatch:
        watch = ActionWatch(set(action_ids))
        alone = (watch,)  # Shared by its actions, few of which are in another watch too.
        for action_id in watch.open:
            self._of_action[action_id] = self._of_action.get(action_id, ()) + alone
        self._new.append(watch)
        return watch

    def _end(
        self, action_id: int, record: ActionRecord | None, complete: list[ActionWatch]
    ) -> None:
        for watch in self._of_action.pop(action_id, ()):
            watch.open.remove(action_id)
            if record is not None:
                watch.ended[action_id] = record
            if not watch.open:
                complete.append(watch)
