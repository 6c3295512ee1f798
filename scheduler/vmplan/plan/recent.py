"""The settled actions that stay in memory, for later plans to depend on and for queries."""

import math
from collections import OrderedDict

from vmplan.plan.states import DONE, ERROR, ActionRecord

RECENT = 10_000
"""The most actions that are kept, unless `Limits.history` is lower."""


class RecentActions:
    def __init__(self, history: int) -> None:
        self.records: OrderedDict[int, ActionRecord] = OrderedDict()
        """By action ID, oldest first."""
        self.last: dict[str, ActionRecord] = {}
        """Each VM's latest action."""
        self.last_sent: dict[str, ActionRecord] = {}
        """Each VM's latest action that was sent."""
        self.since_failure: dict[str, dict[str, ActionRecord]] = {}
        """For each VM that has failed: each operation's last result since then, oldest first."""
        self._most = min(RECENT, history)
        self._forgotten_at = -math.inf
        """What `forgotten_at` was when the history's length last changed."""

    def add(self, record: ActionRecord) -> None:
        self.records[record.action.id] = record
        if vm := record.action.vm:
            self.last[vm] = record
            if record.sends:
                self.last_sent[vm] = record
                if record.state is ERROR or vm in self.since_failure:
                    self._note_result(record)
        if len(self.records) > self._most:
            self._forget_oldest()

    def resize(self, history: int) -> None:
        self._forgotten_at, self._most = self.forgotten_at, min(RECENT, history)
        while len(self.records) > self._most:
            self._forget_oldest()

    @property
    def forgotten_at(self) -> float:
        """A time that no forgotten action ended after."""
        full = len(self.records) >= self._most
        return next(iter(self.records.values())).changed_at if full else self._forgotten_at

    def _note_result(self, record: ActionRecord) -> None:
        if record.state is DONE or (record.state is ERROR and not record.aborting):
            results = self.since_failure.setdefault(record.action.vm, {})
            results.pop(record.action.operation, None)
            results[record.action.operation] = record

    def _forget_oldest(self) -> None:
        _, oldest = self.records.popitem(last=False)
        for latest in self.last, self.last_sent:
            if latest.get(oldest.action.vm) is oldest:
                del latest[oldest.action.vm]
        results = self.since_failure.get(oldest.action.vm)
        if results and results.get(oldest.action.operation) is oldest:
            del results[oldest.action.operation]
            if not results:
                del self.since_failure[oldest.action.vm]
