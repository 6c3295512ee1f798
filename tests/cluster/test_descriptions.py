"""A `Host` or a `VM` that exists is valid."""

import math
import re

import numpy as np
import pytest

from vmplan import VM, Host, InputError

CPU = {"cpu": 1}


@pytest.mark.parametrize(("kind", "place"), [(Host, "host x"), (VM, "VM x")])
@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ({"cpu": -1}, "resources.cpu must be zero or more, not -1"),
        ({"cpu": math.nan}, "resources.cpu must be a number, not NaN"),
        ({"cpu": math.inf}, "resources.cpu is too large"),
        ({"cpu": 10**400}, "resources.cpu is too large"),
        ({"cpu": 0.0001}, "resources.cpu is 0.0001; the smallest is 0.001"),
        ({"cpu": "2"}, "resources.cpu must be a number, not '2'"),
        ({"cpu": True}, "resources.cpu must be a number, not True"),
        ({1: 1}, "a key of resources must be a string, not 1"),
        ([("cpu", 1)], "resources must be a mapping"),
        ({f"r{i}": 1 for i in range(65)}, "resources has 65 names; the limit is 64"),
    ],
)
def test_bad_resources_are_named_with_their_owner(kind, place, resources, cause):
    with pytest.raises(InputError, match=re.escape(f"{place}: {cause}")):
        kind("x", resources)


BAD = {
    "a host's id must be a string, not 1": lambda: Host(1, CPU),
    "host h: cluster must not be empty": lambda: Host("h", CPU, cluster=""),
    "host h: labels.rack must be a string, not 1": lambda: Host("h", CPU, labels={"rack": 1}),
    "host h: overcommit.cpu must be above zero": lambda: Host("h", CPU, overcommit={"cpu": 0}),
    "host h: overcommit.gpu is not one of its": lambda: Host("h", CPU, overcommit={"gpu": 2}),
    "host h: resources.cpu times its overcommit is too large": lambda: Host(
        "h", {"cpu": 1e9}, overcommit={"cpu": 1e9}
    ),
    "a VM's id must not be empty": lambda: VM(" ", CPU),
    "a VM's id has a character that cannot be printed": lambda: VM("a\n", CPU),
    "VM v: it asks for no resources": lambda: VM("v", {"cpu": 0}),
    "VM v: priority must be a whole number, not 1.5": lambda: VM("v", CPU, priority=1.5),
    "VM v: cluster must be a string, not 1": lambda: VM("v", CPU, cluster=1),
    "VM v: prefers must be a list, best first": lambda: VM("v", CPU, prefers={"h1", "h2"}),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_field_is_named_with_its_cause(message):
    with pytest.raises(InputError, match=re.escape(message)):
        BAD[message]()


@pytest.mark.parametrize("kind", [Host, VM])
def test_resources_are_a_private_copy_in_plain_numbers(kind):
    given = {"cpu": np.float32(0.5), "memory": np.int64(8)}
    made = kind("x", given)
    given["cpu"] = 99
    assert made == kind("x", {"memory": 8, "cpu": 0.5})
    assert {type(amount) for amount in made.resources.values()} <= {int, float}
