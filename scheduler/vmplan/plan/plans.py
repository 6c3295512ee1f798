"""The plans that actions belong to.

At most one placement plan is open, and at most one optimisation plan for each cluster. A plan's
tally counts every action that it ever had, so its outcome is known after they are pruned.
"""

from collections import Counter, deque

import attrs

from vmplan.plan.states import APPLYING, LIVE, READY, WAITING, ActionState
from vmplan.values import StateEnum

KEPT_PLANS = 100


class PlanState(StateEnum):
    """The state of a plan. It ends once none of its actions is waiting, ready or in flight."""

    PROPOSED = "proposed"
    """It awaits approval."""
    APPLYING = "applying"
    """It has actions that have not ended."""
    DONE = "done"
    """It has ended. At least one action succeeded, and any others were cancelled."""
    ERROR = "error"
    """It has ended, and at least one action failed."""
    TIMEOUT = "timeout"
    """It has ended with no failure, but the outcome of an action is unknown."""
    CANCELLED = "cancelled"
    """All of its actions were cancelled."""


@attrs.define(kw_only=True)
class PlanRecord:
    id: int
    optimizes: str | None
    created_at: float
    expires_at: float | None = None
    """When it expires unless it is approved. None if it is approved, or needs no approval."""
    approved_at: float = 0
    """When it was approved. Zero if it was not, or needed no approval."""
    ended_at: float | None = None
    tally: Counter[ActionState] = attrs.Factory(Counter)

    @property
    def approved(self) -> bool:
        return self.expires_at is None

    @property
    def live(self) -> int:
        tally = self.tally
        return tally[WAITING] + tally[READY] + tally[APPLYING]

    @property
    def state(self) -> PlanState:
        if self.ended_at is None:
            return PlanState.APPLYING if self.expires_at is None else PlanState.PROPOSED
        for verdict in ActionState.ERROR, ActionState.TIMEOUT, ActionState.DONE:
            if self.tally[verdict]:
                return PlanState(verdict)
        return PlanState.CANCELLED


class Plans:
    def __init__(self) -> None:
        self.next_id = 1
        self.records: dict[int, PlanRecord] = {}
        self.open: dict[str | None, PlanRecord] = {}
        """The open plans, by the cluster that they optimise. The placement plan is under None."""
        self.changed: dict[int, PlanState | None] = {}
        """Plans to write, each with the state that it had before."""
        self._settled: deque[int] = deque()

    def begin(self, optimizes: str | None, now: float, expires_at: float | None) -> PlanRecord:
        plan = PlanRecord(
            id=self.next_id, optimizes=optimizes, created_at=now, expires_at=expires_at
        )
        self.next_id += 1
        self.changed[plan.id] = None
        self.load(plan)
        return plan

    def load(self, plan: PlanRecord) -> None:
        self.records[plan.id] = plan
        if plan.ended_at is None:
            self.open[plan.optimizes] = plan
        else:
            self._retire(plan)

    def approve(self, plan: PlanRecord, now: float) -> None:
        self.changed.setdefault(plan.id, plan.state)
        plan.expires_at, plan.approved_at = None, now

    def count(self, plan_id: int, old: ActionState | None, new: ActionState, now: float) -> None:
        """Record that one of a plan's actions has changed state. The last to end ends the plan."""
        plan = self.records[plan_id]
        if plan_id not in self.changed:
            self.changed[plan_id] = plan.state
        tally = plan.tally
        if old is not None:
            tally[old] -= 1
        tally[new] += 1
        if new not in LIVE and not (tally[APPLYING] or plan.live):
            if plan.ended_at is None:
                plan.ended_at = now
                del self.open[plan.optimizes]
            self._retire(plan)

    def _retire(self, plan: PlanRecord) -> None:
        # Keep a plan that has timed-out actions, since a late result can still change its state.
        if not plan.tally[ActionState.TIMEOUT]:
            self._settled.append(plan.id)
        if len(self._settled) > KEPT_PLANS:
            oldest = self.records.pop(self._settled.popleft())
            self.changed.setdefault(oldest.id, oldest.state)
