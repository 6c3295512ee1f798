import pytest

from vmplan import VM, Application, Group, Quota
from vmplan.simulation.checker import Checker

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
    checker = Checker(scenario(CLOUD).hosts)
    for number, options in enumerate(residents):
        checker.add(VM(f"old-{number}", {"cpu": 1}, **options), "a-1")
    new = VM("new", {"cpu": 1}, **rules)
    passed = [host for host in checker.hosts if not checker.placement_violation(new, host)]
    assert passed == allowed.split()


def test_a_migrating_vm_counts_once_against_a_quota_until_it_has_left_both_hosts(scenario):
    quota = Quota(user="u", resources={"cpu": 2})
    checker = Checker(scenario(CLOUD).hosts, [Application("app", user="u")], quotas=[quota])
    old, small, large = (VM(f"v{n}", {"cpu": n}, application="app") for n in (0.5, 1.5, 2))
    checker.add(old, "a-1")
    checker.add(old, "b")
    assert checker.quota_violation(small) is None
    checker.remove(old, "a-1")
    assert checker.quota_violation(large) == "user 'u' in root would pass its limit of cpu"
    checker.remove(old, "b")
    assert checker.quota_violation(large) is None
