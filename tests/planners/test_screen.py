"""The quick N+1 test clears most hosts, and never one that a search would not."""

import math
import random

import pytest

from tests.planners import losses
from vmplan import VM, Facts, Group, Host, Window
from vmplan.planners.losses.screen import hosts_to_search
from vmplan.planners.survival import Survival
from vmplan.state.commands.hosts import AddHosts
from vmplan.state.commands.vms import Adopt, RecordFacts
from vmplan.state.state import Settings, State


def roomy_cloud(*odd):
    """Six hosts with a small VM each. The first alone has a GPU and cells, and the `odd` VMs."""
    state, size = State(Settings(window=Window())), {"cpu": 16}
    first = Host("h0", size | {"gpu": 1}, cells=[{"cpu": 8}, {"cpu": 8}], labels={"ssd": "yes"})
    AddHosts([first, *(Host(f"h{i}", size) for i in range(1, 6))]).run(state, 0)
    for i in range(6):
        Adopt(f"h{i}", (), [VM(f"v{i}", {"cpu": 1}, cluster="default")]).run(state, 0)
    Adopt("h0", (), odd).run(state, 0)
    return state


def searched(state):
    snapshot = state.snapshot()
    return snapshot.hosts.ids_of(hosts_to_search(snapshot, state.inventory.placed))


def test_a_roomy_cloud_needs_no_search():
    assert searched(roomy_cloud()) == []


@pytest.mark.parametrize(
    "odd",
    [
        VM("odd", {"cpu": 1}, pin="h0"),
        VM("odd", {"cpu": 1}, requires={"ssd": "yes"}),
        VM("odd", {"cpu": 1}, cluster="other"),
        VM("odd", {"cpu": 1}, cells=1),
        VM("odd", {"cpu": 1, "gpu": 0.5}),
        VM("odd", {"cpu": 1}, groups=[Group("g", "apart")]),
    ],
    ids=repr,
)
def test_only_the_host_of_a_vm_that_needs_more_than_room_is_searched(odd):
    assert searched(roomy_cloud(odd)) == ["h0"]


def test_a_vm_that_anothers_pattern_matches_has_its_host_searched():
    assert searched(roomy_cloud(VM("odd", {"cpu": 1}, conflicts=["v3"]))) == ["h0", "h3"]


def test_it_follows_facts_and_a_hosts_change_of_cluster():
    RecordFacts({"v2": Facts(hosts=["h2"])}).run(state := roomy_cloud(), 0)
    assert searched(state) == ["h2"]
    RecordFacts({"v2": Facts()}).run(state, 0)
    AddHosts(Host(f"h{i}", {"cpu": 16}, cluster="new") for i in (4, 5)).run(state, 0)
    assert searched(state) == ["h4", "h5"]


def test_a_resource_that_no_host_has_clears_nobody():
    assert len(searched(roomy_cloud(VM("odd", {"tape": 1})))) == 6


def test_no_unprotected_host_is_ever_cleared():
    cleared = 0
    for seed in range(150):
        state = losses.random_cluster(random.Random(seed))
        snapshot, placed = state.snapshot(), state.inventory.placed
        whole = {snapshot.hosts.ids[row] for row, _ in Survival(snapshot).unprotected()}
        assert set(state.watch.check(snapshot, placed, math.inf).unprotected) == whole, seed
        cleared += (~hosts_to_search(snapshot, placed) & (snapshot.hosts.vms > 0)).sum()
    assert cleared > 10
