"""Which domains become VMs, and which only take room."""

import pytest

from tests.drivers.libvirt.samples import domain, look, settings
from vmplan.drivers.libvirt.census import Books, Census
from vmplan.drivers.libvirt.mobility import Fleet

STORED = {"a": Fleet(settings(), {}).stored("h1", domain())}


def count(h1, h2, home=None, stored=STORED, exclude=(), **books):
    books = Books(stored=stored, homes={"a": home} if home else {}, **books)
    return Census({"h1": look(*h1), "h2": look(*h2)}, books, settings(exclude=list(exclude)))


def listed(census):
    return [host for host in census.running if census.running[host] or census.off[host]]


def strays(census):
    return {host: [vm.id for vm in vms] for host, vms in census.unmanaged.items() if vms}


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
    census = count([], [domain(phase="paused")], "out of sight")
    assert (listed(census), strays(census)) == ([], {"h2": ["a"]})


def test_a_parked_vm_is_back_when_the_host_that_it_was_off_on_is():
    copies = [domain(phase="off")], [domain(phase="off")]
    assert listed(count(*copies, parked={"a"})) == ["h1"]
    assert listed(count(*copies, parked={"a"}, fenced={"h1"})) == []


def test_of_two_new_copies_that_are_off_the_one_with_saved_memory_is_the_vm():
    saved = domain(phase="off", extras=("managed save",))
    assert listed(count([domain(phase="off")], [saved], stored={})) == ["h2"]


@pytest.mark.parametrize("home", ["h1", None])
def test_a_namesake_never_passes_for_the_vm(home):
    census = count([domain(phase="off")], [domain(owner="b")], home)
    assert (listed(census), strays(census)) == (["h1"] if home else [], {"h2": ["a"]})


def test_a_domain_that_cannot_be_a_vm_takes_room_and_hides_no_other():
    census = count([domain("x\ty", owner="x"), domain("b", resources={}), domain()], [], stored={})
    assert [vm.id for vm in census.running["h1"]] == ["a"]
    assert [name.split()[0] for name in strays(census)["h1"]] == ["x?y", "b"]


def test_an_excluded_domain_takes_room_only_while_it_runs():
    census = count([domain("r1"), domain("r2", "off")], [], exclude=["r?"])
    assert (listed(census), strays(census)) == ([], {"h1": ["r1", "r2"]})
    found = [(vm.excluded, vm.resources) for vm in census.unmanaged["h1"]]
    assert found == [(True, {"cpu": 1}), (True, {})]


@pytest.mark.parametrize(
    ("h1", "h2", "home", "vms"),
    [("b", "a", "h1", ["b"]), ("a", "b", "h1", ["a"]), ("b", "b", "out of sight", [])],
)
def test_one_uuid_is_one_vm_whatever_its_copies_are_called(h1, h2, home, vms):
    census = count([domain(h1, "off", owner="a")], [domain(h2, "off", owner="a")], home)
    assert list(census.found) == vms
    assert "with the same UUID" in census.unmanaged["h2"][0].reason


def test_a_running_copy_under_another_name_does_not_take_the_place_of_the_vm():
    census = count([domain(phase="off")], [domain("b", owner="a")], "h1")
    assert (list(census.found), strays(census)) == (["a"], {"h2": ["b"]})


def test_a_decommissioned_host_is_left_out():
    census = count([domain()], [domain("b")], stored={}, decommissioned={"h1"})
    assert (list(census.running), list(census.found)) == (["h2"], ["b"])
