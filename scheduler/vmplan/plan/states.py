"""The states of an action. Every transition that may happen is in `TRANSITIONS`."""

from typing import Literal

import attrs

from vmplan import values
from vmplan.errors import Culprit
from vmplan.plan.action import Action, without_data
from vmplan.values import StateEnum


class ActionState(StateEnum):
    WAITING = "waiting"
    """A dependency is open, or the plan awaits approval."""
    READY = "ready"
    APPLYING = "applying"
    DONE = "done"
    ERROR = "error"
    TIMEOUT = "timeout"
    """It was silent or ran for too long. The outcome is unknown until something settles it."""
    CANCELLED = "cancelled"


WAITING, READY, APPLYING, DONE, ERROR, TIMEOUT, CANCELLED = ActionState
ActionStateName = Literal["waiting", "ready", "applying", "done", "error", "timeout", "cancelled"]
"""The values of `ActionState`, spelt out for type checkers."""

TRANSITIONS: dict[tuple[ActionState, ActionState], str] = {
    (WAITING, READY): "its dependencies are done and its plan is approved",
    (WAITING, CANCELLED): "cancelled, or a dependency did not succeed",
    (READY, APPLYING): "it has its slots",
    (READY, CANCELLED): "cancelled, or found stale just before sending",
    (READY, DONE): "a late result of an earlier send",
    (READY, ERROR): "a late result of an earlier send",
    (APPLYING, DONE): "the driver, a probe, a report or an operator says so",
    (APPLYING, ERROR): "the driver, a probe, a report or an operator says so",
    (APPLYING, TIMEOUT): "its deadline passed",
    (APPLYING, READY): "a probe found it absent",
    (TIMEOUT, DONE): "a late result, a probe or an operator settles it",
    (TIMEOUT, ERROR): "a late result, a probe or an operator settles it",
}

UNSENT = frozenset({WAITING, READY})
LIVE = frozenset({WAITING, READY, APPLYING})
UNSETTLED = frozenset({APPLYING, TIMEOUT})
"""Sent, with no result yet: the operation may be taking effect."""
FINAL = frozenset({DONE, ERROR, CANCELLED})

Claim = tuple[tuple[str, int], ...]
"""The room that an action holds on its target, as (resource, thousandths) pairs."""
Blamed = Culprit | Literal["operator", "hopeless"]
"""Also an operator who cancelled the action, or a VM whose driver says not to try again."""


@attrs.frozen(kw_only=True)
class ActionRecord:
    """An accepted action at one moment of its life. Times are seconds since the epoch."""

    action: Action
    plan: int
    state: ActionState
    submitted_at: float
    changed_at: float
    """When it entered this state."""
    sent_at: float | None = None
    sends: int = 0
    deadline: float | None = None
    detail: str = ""
    """Why it failed, was cancelled or is in doubt."""
    blame: Blamed = attrs.field(default="host", repr=False, eq=False)
    """Who is at fault for a failure or a cancellation. Not stored."""
    claim: Claim = attrs.field(default=(), repr=False, eq=False)
    """Held until the action is settled. The executor stores it, and does not interpret it."""
    aborting: bool = False
    """Whether its driver is to be asked, or was asked, to stop it."""
    progress: str = ""
    """How far it has come while it is applying, in its driver's words."""

    def moved(
        self,
        state: ActionState,
        now: float,
        detail: str = "",
        deadline: float | None = None,
        blame: Blamed = "host",
    ) -> "ActionRecord":
        if (self.state, state) not in TRANSITIONS:
            raise AssertionError(f"{self.action} cannot go from {self.state} to {state}")
        sent_at, sends = (now, self.sends + 1) if state is APPLYING else (self.sent_at, self.sends)
        # Thousands of settled actions stay in memory, and no driver needs their data again.
        action = self.action
        if action.data is not None and state in FINAL:
            action = without_data(action)
        return record_of(
            action,
            self.plan,
            state,
            self.submitted_at,
            now,
            sent_at,
            sends,
            deadline,
            detail,
            blame,
            self.claim,
            self.aborting,
            "",
        )


record_of = values.unchecked(ActionRecord)
