"""Rule 12: a pass costs what it sends, not what waits. Cost is the lines of Python that run."""

import sys

import pytest

from vmplan import Action, Cause, Limits, Operation, Outcome, Plan
from vmplan.plan.slots import Scope
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply
from vmplan.state.batch import advance, tick
from vmplan.state.commands.plans import Submit
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import HISTORY, LIVE_TABLES
from vmplan.state.state import Abilities, Settings, State

pytestmark = pytest.mark.rule(12)

DEAD = [f"dead{number}" for number in range(30)]
MIXED = Cause.ANNOUNCE, Cause.REQUEST, Cause.RESTART


def mostly_on_dead_hosts(i):
    """The first thirty are in flight when their hosts die, and the others are held."""
    return Action.deploy(f"vm{i}", host="h" if 100 <= i < 130 else DEAD[i % len(DEAD)])


def after_its_download(i):
    if i % 2:
        return Action.deploy(f"vm{i}", host=f"h{i // 2}", after=[f"image{i - 1}"])
    return Action.prefetch("debian", host=f"h{i // 2}", name=f"image{i}")


BACKLOGS = {
    "one host": (Limits(), lambda i: Action.deploy(f"vm{i}", host="h")),
    "a full cluster": (Limits(per_cluster=5), lambda i: Action.deploy(f"vm{i}", host=f"h{i}")),
    "a drain": (Limits(patience=0), lambda i: Action.migrate(f"vm{i}", source="h", host=f"h{i}")),
    "a drain under an outward cap": (
        Limits(per_host=3, migrations_out=1, patience=0),
        lambda i: Action.migrate(f"vm{i}", source="h", host=f"h{i}"),
    ),
    "one target in a full cluster": (
        Limits(per_cluster=1),
        lambda i: Action.migrate(f"vm{i}", source=f"h{i}", host="h", priority=i % 7),
    ),
    "a line of dependants": (
        Limits(),
        lambda i: Action.deploy(f"vm{i}", host=f"h{i}", after=[f"vm{i - 1}"] if i else []),
    ),
    "all in flight": (Limits(per_cluster=None), lambda i: Action.deploy(f"vm{i}", host=f"h{i}")),
    "held for dead hosts": (Limits(), mostly_on_dead_hosts),
    "mixed causes on one host": (Limits(), lambda i: Action.deploy(f"vm{i}", host="h"), MIXED),
    "mixed causes that take turns in a full cluster": (
        Limits(per_cluster=5, patience=0),
        lambda i: Action.deploy(f"vm{i}", host=f"h{i}"),
        MIXED,
    ),
    "a drain of mixed causes": (
        Limits(patience=0),
        lambda i: Action.migrate(f"vm{i}", source="h", host=f"h{i}"),
        (Cause.REBALANCE, Cause.DRAIN),
    ),
    "prefetches on one host": (Limits(), lambda i: Action.prefetch(f"image{i}", host="h")),
    "an announcement to a large cluster": (
        Limits(per_cluster=5),
        lambda i: Action.prefetch("debian", host=f"h{i}"),
        (Cause.ANNOUNCE,),
    ),
    "deploys that wait for prefetches": (Limits(per_cluster=5), after_its_download),
}


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(outer)
    return count


def cost_of_twenty_completions(waiting, limits, action, causes=(Cause.SUBMIT,)):
    settings = Settings(limits, driver=Abilities(Operation))
    mirror = Mirror(dict.fromkeys([*LIVE_TABLES, HISTORY], ()), 0, settings)
    state = mirror.state
    for first, cause in enumerate(causes):
        apply(state, Proposal(cause, Plan(map(action, range(first, waiting, len(causes))))), 0)
    # The first action of a second tier has the queue indexed by tier, once for all.
    Submit(Plan([Action.deploy("new", host="h", priority=-1)])).run(state, 0)
    sent = advance(state, 0)
    for host in DEAD:
        state.ledger.set_unreachable(host, True)
    sent = [action for action in sent if action.host not in DEAD] + advance(state, 0)
    mirror.flush()

    def complete():
        for now in range(20):
            assert state.ledger.report(sent[now].id, Outcome.DONE, now)
            Submit(Plan([Action.deploy(f"new{now}", host="h", priority=-1)])).run(state, now)
            tick(state, now)
            sent.extend(advance(state, now))
            mirror.flush()

    return lines_run(complete)


@pytest.mark.parametrize("backlog", BACKLOGS)
def test_a_pass_costs_no_more_behind_a_backlog_twenty_times_as_long(backlog):
    short, long = (cost_of_twenty_completions(size, *BACKLOGS[backlog]) for size in (200, 4000))
    assert long < 1.1 * short


def test_nothing_is_kept_for_a_host_or_a_cluster_whose_actions_are_over():
    state = State(Settings())
    actions = [
        Action.migrate(f"v{i}", source="a", host=f"h{i}", cluster=f"c{i % 2}") for i in range(4)
    ]
    Submit(Plan(actions)).run(state, 0)
    assert [record.action.vm for record in state.ledger.on_host("a")] == ["v0", "v1", "v2", "v3"]
    while sent := advance(state, 0):
        state.ledger.report(sent[0].id, Outcome.DONE, 0)
    ledger = state.ledger
    assert not any(map(ledger.caps.in_use, Scope))
    assert (ledger.by_host, ledger.dispatcher._parked) == ({}, {})
