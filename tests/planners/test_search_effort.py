from vmplan import VM, Host, Window
from vmplan.cluster.rules.ruleset import RuleSet
from vmplan.planners.planner import Planner
from vmplan.state import cycle, maintenance
from vmplan.state.state import Settings, State


def test_a_search_asks_seldom_the_rules_of_a_vm_that_is_tied_to_thousands(monkeypatch):
    state = State(Settings(window=Window()))
    state.add_hosts([Host(f"h{i}", {"memory": 200}) for i in range(41)])
    for i in range(1, 41):
        state.adopt([VM(f"vm-{i}-{j}", {"memory": 1 + j % 2}) for j in range(100)], f"h{i}", 0)
    state.adopt([VM("a", {"memory": 1}, conflicts=["vm-*"])], "h0", 0)
    maintenance.drain(state, "h0", 0)
    asked, checks = [], RuleSet.checks
    monkeypatch.setattr(
        RuleSet, "checks", lambda s, r, *m: asked.append(r.vm.id) or checks(s, r, *m)
    )
    choices = list(Planner().choices(cycle.begin(state, 0), 0))
    assert not any(choice.moves for choice in choices)
    assert 0 < asked.count("a") < 600
