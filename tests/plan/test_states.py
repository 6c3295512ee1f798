import itertools

import pytest

from vmplan import Action, ActionRecord, ActionState

ALLOWED = {
    "waiting": {"ready", "cancelled"},
    "ready": {"applying", "cancelled", "done", "error"},
    "applying": {"done", "error", "timeout", "ready"},
    "timeout": {"done", "error"},
}


@pytest.mark.rule(1)
def test_an_action_makes_the_moves_of_the_table_and_no_others():
    action, made = Action.deploy("a", host="h1"), {}
    for old, new in itertools.product(ActionState, repeat=2):
        record = ActionRecord(action=action, plan=1, state=old, submitted_at=0, changed_at=0)
        try:
            moved = record.moved(new, now=1)
        except AssertionError:
            continue
        made.setdefault(old, set()).add(moved.state)
    assert made == ALLOWED
