"""The results of actions, as drivers return them and as callers report them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Annotated

import attrs

from vmplan import fields, values
from vmplan.errors import Culprit, check_blame
from vmplan.plan.action import Outcome
from vmplan.plan.states import DONE, ActionRecord, Blamed
from vmplan.state.commands.base import Command
from vmplan.state.state import State

log = logging.getLogger("vmplan")


@attrs.frozen(field_transformer=fields.checked())
class Report(Command[bool]):
    """A caller's report on an action. Returns whether it changed anything.

    Unlike the other commands it is in the runtime, since only that knows the open `apply` calls.
    """

    action_id: int
    outcome: Annotated[Outcome, partial(values.member, Outcome)]
    detail: fields.Remark
    blame: Annotated[Culprit, lambda blame, _: check_blame(blame)]
    retry: bool
    is_applying: Annotated[Callable[[int], bool], lambda function, _: function]

    def run(self, state: State, now: float) -> bool:
        may_take_effect = self.is_applying(self.action_id) or self.action_id in state.abandoned
        if self.outcome is Outcome.ABSENT and may_take_effect:
            return False
        blame: Blamed = self.blame if self.retry else "hopeless"
        return record_outcome(state, self.action_id, self.outcome, now, self.detail, blame)


def record_outcome(
    state: State, action_id: int, outcome: Outcome, now: float, detail: str, blame: Blamed
) -> bool:
    """Give the ledger a result, and log an error if the action was settled the other way."""
    settled = state.ledger.recent.records.get(action_id)
    if settled and _contradicts(state, settled, outcome):
        log.error(
            "%s was recorded as %s, but is now reported as %s: check its host",
            settled.action,
            settled.state,
            outcome,
        )
    return state.ledger.report(action_id, outcome, now, detail, blame)


def _contradicts(state: State, settled: ActionRecord, outcome: Outcome) -> bool:
    if settled.state is not DONE:
        return outcome is Outcome.DONE
    # A fence ends a terminate as done, so its driver is expected to fail to reach the host.
    fenced = settled.action.host in state.inventory.fenced
    return outcome is Outcome.FAILED and not (fenced and settled.action.operation == "terminate")
