"""The applier trusts no proposal, and an atomic one leaves everything or nothing."""

import pytest

from tests.planners import instant
from tests.runtime.small_cloud import host, vm
from vmplan import Application, Cause, Gang, Reason, TaskGroup
from vmplan.planners.proposal import GangHosts, Migration, deploy, deploy_after, migrate
from vmplan.state.apply import apply, apply_all
from vmplan.state.commands.descriptions import Update
from vmplan.state.commands.hosts import AddHosts, Cordon
from vmplan.state.commands.vms import Request
from vmplan.state.queries.recount import mismatches


@pytest.fixture
def state():
    state = instant.state_of({"h1": 2, "h2": 1, "h3": 1}, [])
    state.inventory.adopt([vm("a"), vm("b", conflicts=["z"])], "h1", 0)
    Request([vm("large", 2), vm("small")]).run(state, 0)
    state.wakeups.begin_cycle(0)
    return state


def moves(state, **targets):
    return [Migration(state.inventory.vms[name], to) for name, to in targets.items()]


def test_an_atomic_proposal_with_one_refused_action_leaves_no_trace(state):
    before = dict(state.inventory.vms), dict(state.inventory.affinity.routes)
    receipt = apply(state, migrate(Cause.REPAIR, moves(state, b="h2", a="h2")), 0)
    assert [(refusal.action.vm, refusal.reason) for refusal in receipt.refused] == [
        ("a", Reason.NO_ROOM)
    ]
    assert (receipt.accepted, state.ledger.journal, state.ledger.next_id) == ([], [], 1)
    assert (state.inventory.vms, state.inventory.affinity.routes) == before
    assert (mismatches(state), state.wakeups.urgent) == ([], True)


def test_an_atomic_proposal_may_count_on_the_room_that_its_own_moves_make(state):
    large = state.inventory.vms["large"]
    receipt = apply(
        state, deploy_after(Cause.REPLACE, large, "h1", moves(state, a="h2", b="h3")), 0
    )
    assert [action.after for action in receipt.accepted] == [(), (), (1, 2)]
    assert (mismatches(state), state.wakeups.urgent) == ([], False)


def test_a_vm_that_has_changed_since_the_snapshot_is_planned_again_and_holds_up_no_other(state):
    vms = state.inventory.vms
    decisions = [deploy(vms["large"], "h2"), deploy(vms["small"], "h3")]
    Update([vm("large", 1)]).run(state, 0)
    apply_all(state, decisions, 0)
    assert (list(state.ledger.chains), state.wakeups.urgent) == (["small"], True)


def test_a_drains_moves_are_dropped_if_the_drain_was_called_off_meanwhile(state):
    assert apply(state, migrate(Cause.DRAIN, moves(state, a="h2")), 0).accepted == []
    assert apply(state, migrate(Cause.REPAIR, moves(state, a="h2")), 0).accepted != []


def test_a_move_is_refused_if_its_target_has_gone_to_another_cluster_meanwhile(state):
    proposal = migrate(Cause.REPAIR, moves(state, a="h2"))
    AddHosts([host("h2", 1, cluster="other")]).run(state, 0)
    (refusal,) = apply(state, proposal, 0).refused
    assert refusal.message == "the VM stays in cluster default"


def held_after(state, application, hosts):
    app = state.tenants.applications[application]
    placeholders = {i: app.placeholders[i]._replace(host=host) for i, host in enumerate(hosts)}
    apply_all(state, [GangHosts(application, app.order, placeholders)], 0)
    return app.held


@pytest.mark.parametrize(
    ("change", "held"),
    [
        (AddHosts([]), 2),
        (Cordon("h3"), 0),
        (AddHosts([host("h3", 1)]), 0),
        (AddHosts([host("h3", 0.5, labels={"gpu": "yes"})]), 0),
    ],
    ids=["nothing", "a cordon", "a label", "less room"],
)
def test_a_gangs_placeholders_are_booked_all_or_none(state, change, held):
    AddHosts([host(name, 1, labels={"gpu": "yes"}) for name in ("h2", "h3")]).run(state, 0)
    workers = TaskGroup("workers", 2, {"memory": 1}, requires={"gpu": "yes"})
    state.tenants.add(Application("g", gang=Gang(task_groups=[workers])), 0)
    change.run(state, 0)
    assert held_after(state, "g", ["h2", "h3"]) == held
