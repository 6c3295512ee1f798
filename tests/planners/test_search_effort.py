from vmplan import VM, Host, Window
from vmplan.cluster.rules.ruleset import Rules
from vmplan.planners.planner import Planner
from vmplan.state import cycle
from vmplan.state.commands.hosts import AddHosts, Drain
from vmplan.state.commands.vms import Adopt
from vmplan.state.state import Settings, State


def test_a_search_asks_seldom_the_rules_of_a_vm_that_is_tied_to_thousands(monkeypatch):
    state = State(Settings(window=Window()))
    AddHosts([Host(f"h{i}", {"memory": 200}) for i in range(41)]).run(state, 0)
    for i in range(1, 41):
        Adopt(
            f"h{i}",
            (),
            [VM(f"vm-{i}-{j}", {"memory": 1 + j % 2}) for j in range(100)],
            trust_books=True,
        ).run(state, 0)
    Adopt("h0", (), [VM("a", {"memory": 1}, conflicts=["vm-*"])], trust_books=True).run(state, 0)
    Drain("h0").run(state, 0)
    asked, checks = [], Rules.checks
    monkeypatch.setattr(Rules, "checks", lambda s, r, *m: asked.append(r.vm.id) or checks(s, r, *m))
    choices = list(Planner().choices(cycle.begin(state, 0), 0))
    assert not any(choice.moves for choice in choices)
    assert 0 < asked.count("a") < 600
