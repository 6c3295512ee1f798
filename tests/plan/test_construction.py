"""An `Action`, a `Plan` or a `Limits` that exists is valid."""

import math
import re

import pytest

from vmplan import Action, InputError, Limits, Operation, Plan
from vmplan.plan.submission import MAX_ACTIONS, MAX_CHAIN, in_order


def deploy(vm, **options):
    return Action.deploy(vm, host="h1", **options)


REFUSED = {
    "vm must be a string, not 7": lambda: deploy(7),
    "vm must not be empty": lambda: deploy(""),
    "deploy a: host must be a string, not None": lambda: Action.deploy("a", host=None),
    "deploy a: cluster must not be empty": lambda: deploy("a", cluster=""),
    "deploy a: priority must be a whole number, not nan": lambda: deploy("a", priority=math.nan),
    "deploy a: priority is too large": lambda: deploy("a", priority=2**63),
    "deploy a: name must be a string": lambda: deploy("a", name=1),
    "deploy a: id must be a whole number": lambda: Action("deploy", "a", "h1", id="1"),
    "after must be a list, not 'b'": lambda: deploy("a", after="b"),
    "deploy a: an entry of after must be at least 1, not 0": lambda: deploy("a", after=[0]),
    "deploy a: an entry of after must be a string, not 1.0": lambda: deploy("a", after=[1.0]),
    "operation must not be empty": lambda: Action("", "a", "h1"),
    "deploy a: only a migration has a source": lambda: Action("deploy", "a", "h1", source="h2"),
    "migrate a: a migration needs a source": lambda: Action("migrate", "a", "h1"),
    "source and host are both h1": lambda: Action.migrate("a", source="h1", host="h1"),
    "actions must be a list": lambda: Plan(deploy("a")),
    "actions[1] must be of type Action, not 'b'": lambda: Plan([deploy("a"), "b"]),
    "optimizes must be a string, not True": lambda: Plan([], optimizes=True),
    "actions[0] (deploy a on h1) is in cluster west, but the plan optimizes east": lambda: Plan(
        [deploy("a", cluster="west")], optimizes="east"
    ),
    "actions[1]: the name 'x' is taken by actions[0]": lambda: Plan(
        [deploy("a", name="x"), deploy("b", name="x")]
    ),
    "comes after 'b', which is neither a name nor a VM": lambda: Plan([deploy("a", after=["b"])]),
    "cycle: actions[0] (deploy a on h1) after actions[0]": lambda: Plan([deploy("a", after=["a"])]),
    "cycle: actions[0] (deploy a on h1) after actions[1]": lambda: Plan(
        [deploy("a", after=["second"]), deploy("a", name="second")]
    ),
    "has 200,001 actions; the limit": lambda: Plan([deploy("a")] * (MAX_ACTIONS + 1)),
    "has 1,001 actions for a; the limit": lambda: Plan([deploy("a")] * (MAX_CHAIN + 1)),
    "hosts.h1 must be at least 1, not 0": lambda: Limits(hosts={"h1": 0}),
    "clusters must be a mapping": lambda: Limits(clusters=["east"]),
    "a key of timeouts must not be empty": lambda: Limits(timeouts={" ": 1}),
    "timeouts.deploy must be above zero": lambda: Limits(timeouts={"deploy": 0}),
    "timeouts names an operation twice": lambda: Limits(timeouts={"deploy": 1, "DEPLOY": 2}),
    "manual must be a list, not 'east'": lambda: Limits(manual="east"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_place_and_the_cause(message):
    with pytest.raises(InputError, match=re.escape(message)):
        REFUSED[message]()


COUNTS = ["per_host", "per_cluster", "migrations_in", "migrations_out", "history"]
TIMEOUTS = ["timeout", "approval_timeout", "probe_timeout"]


@pytest.mark.parametrize("setting", [*COUNTS, *TIMEOUTS, "patience", "probe_interval"])
def test_no_limit_takes_a_value_that_makes_no_sense(setting):
    bad = [-1, math.nan, math.inf, "1", True]
    if setting in COUNTS + TIMEOUTS:
        bad.append(0)
    if setting in COUNTS:
        bad.append(1.5)
    for value in bad:
        with pytest.raises(InputError, match=f"^{setting} "):
            Limits(**{setting: value})


def test_limits_do_not_change_with_the_mapping_that_they_were_made_from():
    hosts = {"h1": 2}
    limits = Limits(hosts=hosts)
    hosts["h1"] = 0
    assert limits.hosts == {"h1": 2}


@pytest.mark.parametrize("operation", ["deploy", "terminate", "poweroff", "resume"])
def test_each_constructor_makes_its_own_operation(operation):
    action = getattr(Action, operation)("a", host="h1")
    assert action.operation is Operation(operation)
    assert (action.source, action.cluster, action.id) == (None, "default", 0)


def test_a_plans_order_changes_no_more_than_its_dependencies_demand():
    plan = Plan([deploy("a"), deploy("b", after=["d"]), deploy("c"), deploy("d"), deploy("e")])
    assert [action.vm for _, action, _ in in_order(plan)] == ["a", "c", "d", "b", "e"]


@pytest.mark.rule(11)
def test_a_long_cycle_gets_a_short_message():
    with pytest.raises(InputError, match="cycle") as caught:
        Plan([deploy(f"vm{i}", after=[f"vm{(i + 1) % 3000}"]) for i in range(3000)])
    assert len(str(caught.value)) < 400
