import pytest

from vmplan import VM, Group
from vmplan.simulation.referee import Referee

CLOUD = """
hosts = [
  { id = "a", count = 2, resources.cpu = 4, occupied.cpu = 1, labels.rack = "a" },
  { id = "b", resources.cpu = 4, labels.rack = "b" },
  { id = "bare", resources.cpu = 4 },
]
vms = [{ resources.cpu = 1 }]
"""
BY_RACK = {"groups": [Group.apart("g", by="rack")]}
TWO = {"groups": [Group.apart("g", limit=2)]}


def domain(name):
    return {"groups": [Group.apart("g", by="rack", domain=name)]}


@pytest.mark.parametrize(
    ("residents", "rules", "allowed"),
    [
        ([{}, {}, {}], {}, "a-2 b bare"),
        ([], {"pin": "b"}, "b"),
        ([], {"pin": "b", "soft": ["pin"]}, "a-1 a-2 b bare"),
        ([], {"hosts": ["a-1", "b"]}, "a-1 b"),
        ([], {"requires": {"rack": ["a", "c"]}}, "a-1 a-2"),
        ([{}], {"conflicts": ["old-*"]}, "a-2 b bare"),
        ([{"conflicts": ["new"]}], {}, "a-2 b bare"),
        ([{"conflicts": ["new"], "soft": ["conflicts"]}], {}, "a-1 a-2 b bare"),
        ([{}], {"replaces": ["old-0"]}, "a-2 b bare"),
        ([BY_RACK], BY_RACK, "b"),
        ([TWO], TWO, "a-1 a-2 b bare"),
        ([TWO, TWO], TWO, "a-2 b bare"),
        ([domain("x")], domain("x"), "a-1 a-2 b"),
        ([domain("x")], domain("y"), "b"),
    ],
)
def test_it_objects_to_exactly_the_hosts_that_a_hard_rule_forbids(
    scenario, residents, rules, allowed
):
    referee = Referee(scenario(CLOUD))
    for number, options in enumerate(residents):
        referee.enter(VM(f"old-{number}", {"cpu": 1}, **options), "a-1")
    new = VM("new", {"cpu": 1}, **rules)
    assert [host for host in referee.hosts if not referee.objection(new, host)] == allowed.split()


def test_it_objects_to_a_closed_host(scenario):
    referee = Referee(scenario(CLOUD))
    referee.closed.add("b")
    assert referee.objection(VM("new", {"cpu": 1}), "b") == "the host is closed to new VMs"
