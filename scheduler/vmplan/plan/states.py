"""The states of an action. Every transition that may happen is in `TRANSITIONS`."""

from typing import Literal

import attrs

from vmplan import values
from vmplan.errors import Culprit
from vmplan.plan.action import Action, without_data
from vmplan.values import StateEnum


class ActionState(StateEnum):
    """The state of an action. Each member equals its string, such as "done"."""

    WAITING = "waiting"
    """It depends on an action that has not ended, or its plan awaits approval."""
    READY = "ready"
    """It waits only for a slot, for a pause to end, or for its host to be reachable."""
    APPLYING = "applying"
    """It is in flight: it was sent to the driver, and has no result yet."""
    DONE = "done"
    """It succeeded."""
    ERROR = "error"
    """It failed, or was aborted."""
    TIMEOUT = "timeout"
    """It was silent or ran for too long, so its outcome is unknown.

    A late result, a probe or `vmplan resolve` turns this into `DONE` or `ERROR`.
    """
    CANCELLED = "cancelled"
    """It was dropped before it could take effect."""


WAITING, READY, APPLYING, DONE, ERROR, TIMEOUT, CANCELLED = ActionState
ActionStateName = Literal["waiting", "ready", "applying", "done", "error", "timeout", "cancelled"]
"""The values of `ActionState` as strings, for type annotations."""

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
"""The states of an action that was sent and has no result, and so may be taking effect."""
FINAL = frozenset({DONE, ERROR, CANCELLED})

Claim = tuple[tuple[str, int], ...]
"""The room that an action holds on its target, as (resource, thousandths) pairs."""
Blamed = Culprit | Literal["operator", "hopeless"]
"""A `Culprit`, "operator" for a cancellation on request, or "hopeless" for `retry=False`."""


@attrs.frozen(kw_only=True)
class ActionRecord:
    """An accepted action and its state at one moment. Times are seconds since the epoch."""

    action: Action
    """The action, with its ID."""
    plan: int
    """The ID of its plan."""
    state: ActionState
    """Its state."""
    submitted_at: float
    """When it was accepted."""
    changed_at: float
    """When it entered this state."""
    sent_at: float | None = None
    """When it was last sent to the driver. None if it never was."""
    sends: int = 0
    """How many times it was sent. It is sent again only if a probe finds it absent."""
    deadline: float | None = None
    """When it times out. None unless it is in flight."""
    detail: str = ""
    """Why it failed or was cancelled, or why its outcome is unknown."""
    blame: Blamed = attrs.field(default="host", repr=False, eq=False)
    """Who is at fault for a failure or a cancellation. It is not stored in the history."""
    claim: Claim = attrs.field(default=(), repr=False, eq=False)
    """The resources that it holds on its host until it has a result, in thousandths."""
    aborting: bool = False
    """Whether an abort was requested."""
    progress: str = ""
    """How far it has come while it is in flight, in the driver's words."""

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
