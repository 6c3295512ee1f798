"""When an action in flight times out: after `timeout` seconds of silence, or at `max_duration`.

A probe that finds an action running is recorded only in memory. The stored deadline is updated in
steps of a tenth of the timeout, so that a long action does not cost a write for each probe.
"""

import math
from collections.abc import Iterable, Iterator

import attrs

from vmplan.plan.deadlines import Deadlines
from vmplan.plan.limits import Limits
from vmplan.plan.states import APPLYING, ActionRecord


class Watchdog:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._deadlines: Deadlines[int] = Deadlines()
        self._heard_at: dict[int, float] = {}
        self._asked_at: dict[int, float] = {}
        self.final_probes: set[int] = set()
        """The actions past their deadline, which time out unless their next probe says RUNNING."""

    def replace_limits(
        self, limits: Limits, applying: Iterable[ActionRecord], now: float
    ) -> list[ActionRecord]:
        """Switch to new limits. Returns the records whose deadlines have moved.

        No deadline gets earlier, and a longer timeout adds the difference.
        """
        moved = []
        for record in applying:
            operation, deadline = record.action.operation, self.deadline(record)
            timeout = limits.timeout_of(operation)
            gain = timeout - self._limits.timeout_of(operation)
            deadline = max(deadline, min(deadline + gain, now + timeout))
            if deadline != record.deadline:
                moved.append(attrs.evolve(record, deadline=deadline))
                if deadline > now:
                    self.watch(record.action.id, deadline)
        self._limits = limits
        return moved

    def watch(self, action_id: int, deadline: float) -> None:
        self._deadlines.set(action_id, deadline)
        self.final_probes.discard(action_id)

    def forget(self, action_id: int) -> None:
        self._deadlines.clear(action_id)
        if self._heard_at or self._asked_at or self.final_probes:
            self._heard_at.pop(action_id, None)
            self._asked_at.pop(action_id, None)
            self.final_probes.discard(action_id)

    def heard(self, action_id: int, now: float) -> None:
        """Note that a probe has found an action running."""
        self._heard_at[action_id] = now

    def not_heard(self, action_id: int, now: float) -> None:
        """Note that a probe has answered UNKNOWN."""
        self._asked_at[action_id] = now

    def due(self, now: float) -> Iterator[int]:
        """The actions whose deadlines have passed. Call `watch` or `forget` for each."""
        return self._deadlines.due(now)

    def allow_final_probe(self, record: ActionRecord, now: float) -> bool:
        """Allow one more probe before a timeout, unless one has just failed. False if not."""
        action_id, limits = record.action.id, self._limits
        lately = min(2 * limits.probe_timeout, limits.timeout_of(record.action.operation) / 2)
        asked = now <= self._asked_at.get(action_id, -math.inf) + lately
        if asked or action_id in self.final_probes or now >= self._latest(record):
            return False
        self._deadlines.set(action_id, now + limits.probe_timeout)
        self.final_probes.add(action_id)
        return True

    def deadline(self, record: ActionRecord) -> float:
        """An APPLYING action's deadline, counting the probes since it was stored."""
        silent_at = self._silent_at(record)
        return max(record.deadline or 0, min(silent_at, self._latest(record)))

    def current(self, record: ActionRecord) -> ActionRecord:
        """A record for display, with the effective deadline in place of the stored one."""
        if record.state is not APPLYING:
            return record
        return attrs.evolve(record, deadline=self.deadline(record))

    def to_store(self, record: ActionRecord) -> float:
        """The deadline to store: the stored one, unless it lags by over a tenth of the timeout."""
        stored, deadline = record.deadline or 0, self.deadline(record)
        behind = deadline - stored > self._limits.timeout_of(record.action.operation) / 10
        return deadline if behind else stored

    def overdue(self, record: ActionRecord, now: float) -> bool:
        """Whether an action has been applying for longer than its timeout."""
        timeout = self._limits.timeout_of(record.action.operation)
        return record.state is APPLYING and now > record.changed_at + timeout

    def why_timed_out(self, record: ActionRecord, now: float) -> str:
        if self._silent_at(record) > now:
            return "it was still running at its max_duration"
        return "no result by its deadline"

    def _silent_at(self, record: ActionRecord) -> float:
        heard_at = self._heard_at.get(record.action.id, -math.inf)
        return heard_at + self._limits.timeout_of(record.action.operation)

    def _latest(self, record: ActionRecord) -> float:
        return record.changed_at + self._limits.max_duration
