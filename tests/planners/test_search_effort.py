from vmplan import VM, Host, Window
from vmplan.cluster.rules.ruleset import RuleSet
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import Proposal
from vmplan.state.commands.hosts import Drain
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
