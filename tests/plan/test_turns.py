"""A lower tier gets its turns, however many actions of a higher one keep coming."""

import pytest

from vmplan import Action, Cause, Limits, Outcome, Plan
from vmplan.plan.tiers import MAX_OVERTAKES
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply
from vmplan.state.batch import advance
from vmplan.state.state import Settings, State

pytestmark = pytest.mark.rule(7)


def submit(state, cause, **hosts):
    actions = [Action.deploy(vm, host=host) for vm, host in hosts.items()]
    apply(state, Proposal(cause, Plan(actions)), 0)


def test_an_action_that_cannot_use_its_turn_does_not_take_those_of_its_tier():
    state = State(Settings(Limits(per_cluster=2)))
    submit(state, Cause.REQUEST, slow="h1")
    advance(state, 0)
    submit(state, Cause.REQUEST, behind_slow="h1", free="h2")
    submit(state, Cause.RESTART, **{f"urgent{n}": "h3" for n in range(5 * MAX_OVERTAKES)})
    order = []
    while sent := advance(state, 0):
        order += [action.vm for action in sent]
        state.ledger.report(sent[0].id, Outcome.DONE, 0)
    assert order.index("free") == MAX_OVERTAKES


def test_a_full_cluster_does_not_put_the_optional_actions_of_a_busy_host_before_its_urgent_ones():
    state = State(Settings(Limits(per_cluster=2)))
    submit(state, Cause.REBALANCE, **{f"optional{n}": "h1" for n in range(5)})
    (first,) = advance(state, 0)
    submit(state, Cause.REQUEST, **{f"new{n}": "h2" for n in range(5 * MAX_OVERTAKES)})
    while sent := advance(state, 0):
        state.ledger.report(sent[0].id, Outcome.DONE, 0)
    submit(state, Cause.DRAIN, urgent="h1")
    state.ledger.report(first.id, Outcome.DONE, 0)
    assert [action.vm for action in advance(state, 0)] == ["urgent"]
