from tests.planners import instant
from vmplan import VM, Host, Window
from vmplan.cluster.rules import affinity_index
from vmplan.cluster.rules.ruleset import RuleSet
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply_all
from vmplan.state.commands.hosts import Drain
from vmplan.state.commands.vms import Request
from vmplan.state.cycle import begin_cycle
from vmplan.state.state import Settings, State


def test_a_search_asks_seldom_the_rules_of_a_vm_that_is_tied_to_thousands(monkeypatch):
    state = State(Settings(window=Window()))
    inventory = state.inventory
    inventory.add_hosts([Host(f"h{i}", {"memory": 200}) for i in range(41)])
    for i in range(1, 41):
        inventory.adopt([VM(f"vm-{i}-{j}", {"memory": 1 + j % 2}) for j in range(100)], f"h{i}", 0)
    inventory.adopt([VM("a", {"memory": 1}, conflicts=["vm-*"])], "h0", 0)
    Drain("h0").run(state, 0)
    asked, checks = [], RuleSet.checks
    monkeypatch.setattr(
        RuleSet, "checks", lambda s, r, *m: asked.append(r.vm.id) or checks(s, r, *m)
    )
    decisions = list(Planner().decide(begin_cycle(state, 0), 0))
    assert not any(isinstance(decision, Proposal) for decision in decisions)
    assert 0 < asked.count("a") < 600


def test_one_rule_over_many_vms_does_not_count_them_all_again_for_each(monkeypatch):
    counted, count = [], affinity_index._count
    monkeypatch.setattr(
        affinity_index,
        "_count",
        lambda by_host, *a: counted.append(len(by_host)) or count(by_host, *a),
    )
    state = instant.state_of({f"h{i}": 8 for i in range(320)}, [])
    Request(VM(f"agent.{i}", {"memory": 1}, conflicts=["agent.*"]) for i in range(320)).run(
        state, 0
    )
    apply_all(state, list(Planner().decide(begin_cycle(state, 0), 0)), 0)
    assert len(state.ledger.by_host) == 320
    assert sum(counted) < 5 * 320
