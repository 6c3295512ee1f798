"""Which domains become VMs, and which only take room."""

import pytest

from tests.drivers.libvirt.samples import domain, host_info, settings
from vmplan.drivers.libvirt.inventory import DomainInventory, KnownState
from vmplan.drivers.libvirt.mobility import Mobility

STORED = {"a": Mobility(settings(), {}).stored("h1", domain())}


def count(h1, h2, home=None, stored=STORED, exclude=(), **known):
    known = KnownState(stored=stored, vm_hosts={"a": home} if home else {}, **known)
    return DomainInventory(
        {"h1": host_info(*h1), "h2": host_info(*h2)}, known, settings(exclude=list(exclude))
    )


def listed(inventory):
    return [host for host in inventory.running if inventory.running[host] or inventory.off[host]]


def strays(inventory):
    return {host: [vm.id for vm in vms] for host, vms in inventory.unmanaged.items() if vms}


@pytest.mark.parametrize(
    ("h1", "h2", "home", "expected"),
    [
        ("off", "running", "h1", ["h2"]),
        ("off", "off", "h2", ["h2"]),
        ("running", "moving", "h2", ["h1"]),
        ("running", "running", "h2", ["h1", "h2"]),
        ("off", "off", "out of sight", []),
        ("off", "off", None, []),
        ("off", "running", None, ["h2"]),
    ],
)
def test_a_leftover_definition_is_not_counted_but_a_second_copy_that_runs_is(
    h1, h2, home, expected
):
    assert listed(count([domain(phase=h1)], [domain(phase=h2)], home)) == expected


def test_a_paused_copy_takes_room_and_does_not_stand_in_for_a_vm_that_is_out_of_sight():
    inventory = count([], [domain(phase="paused")], "out of sight")
    assert (listed(inventory), strays(inventory)) == ([], {"h2": ["a"]})


def test_a_parked_vm_is_back_when_the_host_that_it_was_off_on_is():
    copies = [domain(phase="off")], [domain(phase="off")]
    assert listed(count(*copies, parked={"a"})) == ["h1"]
    assert listed(count(*copies, parked={"a"}, fenced={"h1"})) == []


def test_of_two_new_copies_that_are_off_the_one_with_saved_memory_is_the_vm():
    saved = domain(phase="off", extras=("managed save",))
    assert listed(count([domain(phase="off")], [saved], stored={})) == ["h2"]


@pytest.mark.parametrize("home", ["h1", None])
def test_a_namesake_never_passes_for_the_vm(home):
    inventory = count([domain(phase="off")], [domain(owner="b")], home)
    assert (listed(inventory), strays(inventory)) == (["h1"] if home else [], {"h2": ["a"]})


def test_a_domain_that_cannot_be_a_vm_takes_room_and_hides_no_other():
    inventory = count(
        [domain("x\ty", owner="x"), domain("b", resources={}), domain()], [], stored={}
    )
    assert [vm.id for vm in inventory.running["h1"]] == ["a"]
    assert [name.split()[0] for name in strays(inventory)["h1"]] == ["x?y", "b"]


def test_an_excluded_domain_takes_room_only_while_it_runs():
    inventory = count([domain("r1"), domain("r2", "off")], [], exclude=["r?"])
    assert (listed(inventory), strays(inventory)) == ([], {"h1": ["r1", "r2"]})
    found = [(vm.excluded, vm.resources) for vm in inventory.unmanaged["h1"]]
    assert found == [(True, {"cpu": 1}), (True, {})]


@pytest.mark.parametrize(
    ("h1", "h2", "home", "vms"),
    [("b", "a", "h1", ["b"]), ("a", "b", "h1", ["a"]), ("b", "b", "out of sight", [])],
)
def test_one_uuid_is_one_vm_whatever_its_copies_are_called(h1, h2, home, vms):
    inventory = count([domain(h1, "off", owner="a")], [domain(h2, "off", owner="a")], home)
    assert list(inventory.found) == vms
    assert "with the same UUID" in inventory.unmanaged["h2"][0].reason


def test_a_running_copy_under_another_name_does_not_take_the_place_of_the_vm():
    inventory = count([domain(phase="off")], [domain("b", owner="a")], "h1")
    assert (list(inventory.found), strays(inventory)) == (["a"], {"h2": ["b"]})


def test_a_decommissioned_host_is_left_out():
    inventory = count([domain()], [domain("b")], stored={}, decommissioned={"h1"})
    assert (list(inventory.running), list(inventory.found)) == (["h2"], ["b"])
