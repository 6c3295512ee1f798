import asyncio
import math

import numpy as np
import pytest

from vmplan import VM, Host, Tuning, Window
from vmplan.planners.diagnosis import no_host
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import Blocked
from vmplan.planners.snapshot import Snapshot, Work
from vmplan.state.commands.vms import Adopt, Request
from vmplan.state.state import Settings, State

THREE = [Host(f"h{i}", {"cpu": 4, "memory": 4, "disk": 4}) for i in (3, 2, 1)]


def small(count, resource="memory"):
    return [VM(f"v{i}", {resource: 1}) for i in range(count)]


def inventory_of(hosts, vms, **running):
    state = State(Settings(window=Window()))
    state.inventory.add_hosts(hosts)
    for host, residents in running.items():
        Adopt(host, (), residents, trust_books=True).run(state, 0)
    Request(vms).run(state, 0)
    return state.inventory


def choose(inventory, *settings):
    snapshot = Snapshot(inventory, work=Work(list(inventory.waiting.values())))
    return [d for d in Planner(*settings).decide(snapshot, 0) if not isinstance(d, Blocked)]


def hosts_chosen(inventory, *settings):
    return " ".join(choice.actions[0].host for choice in choose(inventory, *settings))


@pytest.mark.parametrize("resource", ["cpu", "memory", "disk"])
@pytest.mark.parametrize(
    ("policy", "expected"), [("spread", "h1 h3 h1 h3 h1 h2"), ("pack", "h2 h2 h1 h1 h1 h1")]
)
def test_each_choice_sees_the_ones_before_it(policy, expected, resource):
    inventory = inventory_of(THREE, small(6, resource), h2=[VM("old", {resource: 2})])
    assert hosts_chosen(inventory, policy) == expected


def test_spread_goes_by_the_used_share_and_not_by_the_amount():
    inventory = inventory_of([Host("big", {"memory": 12}), Host("tiny", {"memory": 4})], small(8))
    assert hosts_chosen(inventory).split().count("tiny") == 2


def test_planning_leaves_the_state_alone():
    inventory = inventory_of(THREE, small(20))
    assert len(choose(inventory)) == len(choose(inventory)) == 12


def test_vms_go_by_priority_then_by_age_and_one_that_fits_nowhere_holds_up_none():
    vms = [VM("z", {"cpu": 1}), VM("a", {"cpu": 1}), VM("m", {"cpu": 1}, priority=1)]
    inventory = inventory_of(THREE, [VM("huge", {"cpu": 5}, priority=9), *vms])
    assert [choice.actions[0].vm for choice in choose(inventory)] == ["m", "z", "a"]


def test_a_size_with_no_room_in_one_cluster_is_still_placed_in_another():
    vms = [VM(name, {"cpu": 1}, cluster=name) for name in ("nowhere", "lab")]
    inventory = inventory_of([*THREE, Host("l1", {"cpu": 1}, cluster="lab")], vms)
    assert hosts_chosen(inventory) == "l1"


def test_a_scorer_sees_the_hosts_in_users_units_with_each_earlier_choice():
    seen = []

    def scorer(vm, hosts):
        columns = hosts.free("cpu"), hosts.capacity("cpu"), hosts.free("gpu"), hosts.load, hosts.vms
        seen.append([hosts.ids, *(list(column) for column in (*columns, hosts.label("rack")))])
        return hosts.label("rack") == "r1"

    hosts = [Host("b", {"cpu": 1}, labels={"rack": "r1"}, overcommit={"cpu": 2}), Host("a", {})]
    choose(inventory_of(hosts, [VM(name, {"cpu": 0.5}) for name in "xy"]), scorer)
    assert seen[1] == [("a", "b"), [0, 1.5], [0, 2], [0, 0], [0, 0.25], [0, 1], ["", "r1"]]


@pytest.mark.parametrize("scores", [[9, 1, 2], [math.nan, 1, 2], [math.inf, -math.inf, -1e300]])
def test_a_scorer_chooses_only_among_hosts_with_room(scores):
    inventory = inventory_of(THREE, small(1), h1=[VM("old", {"memory": 4})])
    assert hosts_chosen(inventory, lambda vm, hosts: scores) == "h3"


def test_a_host_must_pass_every_filter():
    filters = (lambda vm, hosts: [0, 1, 1], lambda vm, hosts: True, lambda vm, hosts: [1, 0, 1])
    assert hosts_chosen(inventory_of(THREE, small(2)), "spread", filters) == "h3 h3"


def test_a_scorer_that_writes_to_its_columns_changes_nothing():
    def scribble(vm, hosts):
        for column in hosts.free("memory"), hosts.capacity("memory"), hosts.load, hosts.vms:
            column[:] = 99
        return 0

    assert len(choose(inventory_of(THREE, small(20)), scribble)) == 12


@pytest.mark.parametrize("role", ["scorer", "filter"])
@pytest.mark.parametrize(
    "answer",
    [
        None,
        "1",
        ["1", "2", "3"],
        [True],
        [True, True],
        np.ones((3, 1)),
        [[1], [1, 2], 3],
        [None, None, None],
        [math.nan] * 3,
        [1j] * 3,
        {"h1": 1},
        KeyError("rack"),
        StopIteration(),
        SystemExit(1),
        asyncio.CancelledError(),
    ],
    ids=lambda answer: " ".join(repr(answer).split()),
)
def test_a_plug_in_that_raises_or_gives_rubbish_stops_that_vm_alone_and_is_named(role, answer):
    def faulty(vm, hosts):
        if vm.id == "v0" and isinstance(answer, BaseException):
            raise answer
        return answer if vm.id == "v0" else 1

    settings = (faulty,) if role == "scorer" else ("spread", (faulty,))
    first, second = choose(inventory_of(THREE, small(2)), *settings)
    assert (first.record.vm.id, second.actions[0].host) == ("v0", "h1")
    assert first.veto.startswith(f"the {role} faulty ")


def test_a_filter_that_rejects_every_host_is_named():
    def never(vm, hosts):
        return False

    [choice] = choose(inventory_of(THREE, small(1)), "pack", (never,))
    assert choice.veto == "the filter never rejects every host that has room"


@pytest.mark.parametrize(
    ("vm", "expected"),
    [
        (VM("v", {"cpu": 4}), []),
        (
            VM("v", {"cpu": 1}, cluster="lab"),
            [
                "no host can take it: it belongs in cluster lab",
                "3 of 3 hosts: it belongs in cluster lab",
            ],
        ),
        (
            VM("v", {"cpu": 4.5, "memory": 2}),
            [
                "no host has room; the nearest, h2, lacks 0.5 cpu",
                "needs 4.5 cpu: too little is free on 3 of 3 hosts, and the largest has 4",
                "needs 2 MiB memory: too little is free on 1 of 3 hosts",
            ],
        ),
    ],
)
def test_the_diagnosis_names_the_nearest_host_and_each_shortfall(vm, expected):
    inventory = inventory_of(THREE, [vm], h1=[VM("old", {"memory": 3})])
    reasons = no_host(Snapshot(inventory), inventory.vms["v"], Tuning(), 0)
    assert [reason.message for reason in reasons] == expected
