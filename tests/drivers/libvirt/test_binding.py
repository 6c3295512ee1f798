"""The XML that a domain is given for the cells of its allocation."""

import pytest

from vmplan import VM, Action, ActionFailed, InputError
from vmplan.drivers.libvirt import definitions, sizing
from vmplan.drivers.libvirt.binding import Binding, same_but_for_binding
from vmplan.drivers.libvirt.cells import HostNode, cells_of, cells_used, may_rebind

CELLS = cells_of([HostNode(n, frozenset({n, n + 1}), 2**30) for n in (0, 8, 16)], None)
SLOTS = "<maxMemory slots='4' unit='MiB'>8192</maxMemory>"
OWN_PINS = (
    "<vcpu cpuset='40'>2</vcpu><numatune><memory mode='preferred' nodeset='5'/></numatune>"
    "<cputune><shares>9</shares><vcpupin vcpu='0' cpuset='41'/><emulatorpin cpuset='42'/></cputune>"
)


def defined(body="<vcpu placement='static'>4</vcpu>", memory=1024):
    return definitions.complete(f"<domain><memory unit='MiB'>{memory}</memory>{body}</domain>", "a")


def on(*cells, asks=True):
    spec = VM("a", {"cpu": 1}, cells=len(cells) if asks and cells else None)
    return Binding.of(Action("deploy", "a", "h1", spec=spec, allocation={"cells": cells}), CELLS)


def shown(definition, path, *keys):
    return [tuple(map(each.get, keys)) for each in definition.tree().iterfind(path)]


def numa(*cells):
    each = (f"<cell cpus='{cpus}' memory='{memory}' unit='MiB'/>" for cpus, memory in cells)
    return f"<cpu><numa>{''.join(each)}</numa></cpu>"


def module(size, node, slot):
    target = f"<target><size unit='MiB'>{size}</size><node>{node}</node></target>"
    return f"<memory model='dimm'>{target}<address type='dimm' slot='{slot}'/></memory>"


def test_one_cell_replaces_a_domains_pins_with_that_cells_cpus_and_node():
    bound = on(1).apply(defined(OWN_PINS))
    assert shown(bound, "vcpu", "cpuset") == [("8-9",)]
    assert shown(bound, "numatune/*", "mode", "nodeset") == [("strict", "8")]
    assert [each.tag for each in bound.tree().find("cputune")] == ["shares"]
    assert shown(bound, "cpu/numa") == []


def test_a_vm_without_cells_keeps_its_text_even_if_its_own_pins_are_booked():
    definition = defined(OWN_PINS)
    assert on(1, asks=False).apply(definition).xml == definition.xml


def test_each_of_several_cells_is_a_node_of_the_guest():
    bound = on(2, 0).apply(defined(memory=1025))
    assert bound.resources == {"cpu": 4, "memory": 1025}
    assert shown(bound, "cpu/numa/cell", "cpus", "memory") == [("0,2", "513"), ("1,3", "512")]
    assert shown(bound, "numatune/memnode", "cellid", "nodeset") == [("0", "0"), ("1", "16")]
    pins = dict(shown(bound, "cputune/vcpupin", "vcpu", "cpuset"))
    assert pins == {"0": "0-1", "2": "0-1", "1": "16-17", "3": "16-17"}
    assert (cells_used(bound.pins, CELLS), may_rebind(bound.pins, CELLS)) == ((0, 2), True)


def topology(sockets, cores, threads):
    shape = f"<topology sockets='{sockets}' cores='{cores}' threads='{threads}'/>"
    return f"<vcpu>{sockets * cores * threads}</vcpu><cpu>{shape}</cpu>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<vcpu current='2'>6</vcpu>", [("0,2,4", "512"), ("1,3,5", "512")]),
        (topology(2, 2, 2), [("0-3", "512"), ("4-7", "512")]),
        (topology(1, 3, 2), [("0-1,4-5", "512"), ("2-3", "512")]),
        (topology(1, 1, 2), [("0", "512"), ("1", "512")]),
        (f"<vcpu>4</vcpu>{numa(('0-1', 256), ('2-3', 256))}", [("0-1", "256"), ("2-3", "256")]),
        (
            f"<vcpu>2</vcpu>{numa(('0-1', 768))}<devices>{module(256, 0, 0)}</devices>",
            [("0", "256"), ("1", "512")],
        ),
        (
            f"<vcpu>2</vcpu>{numa(('0-1', 3072))}<memoryBacking><hugepages>"
            "<page size='1' unit='G' nodeset='0'/></hugepages></memoryBacking>",
            [("0", "2048"), ("1", "1024")],
        ),
    ],
)
def test_a_split_is_even_and_keeps_sockets_cores_and_pages_whole(body, expected):
    bound = on(0, 1).apply(definition := defined(body))
    assert shown(bound, "cpu/numa/cell", "cpus", "memory") == expected
    assert bound.resources == definition.resources
    assert shown(bound, "memoryBacking/hugepages/page[@nodeset]") == []


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("<vcpu>1</vcpu>", "asks for 2 cells, but has only 1 vCPUs"),
        (f"<vcpu>3</vcpu>{numa(('0', 1), ('1', 1), ('2', 1))}", "its <numa> has 3"),
        (f"<vcpu>2</vcpu>{numa(('0', 768), ('1', 256))}", "differ in size"),
        (f"<vcpu current='2'>4</vcpu>{numa(('0-1', 256), ('2-3', 256))}", "differ in size"),
        (f"<vcpu>2</vcpu>{numa(('0-1', 8))}<devices>{module(64, 0, 0)}</devices>", "be split"),
    ],
)
def test_a_guest_that_cannot_match_its_allocation_is_refused(body, why):
    with pytest.raises(InputError, match=why):
        on(0, 1).apply(defined(body))


def test_a_vm_that_is_found_on_more_cells_than_it_asked_for_still_starts_as_it_was():
    spec = VM("a", {"cpu": 1}, cells=1)
    action = Action("resume", "a", "h1", spec=spec, allocation={"cells": (0, 1)})
    bound = Binding.of(action, CELLS).apply(defined("<vcpu>1</vcpu>"))
    assert (cells_used(bound.pins, CELLS), shown(bound, "cpu/numa")) == ((0, 1), [])


def test_a_cell_that_the_host_lacks_fails_the_action():
    with pytest.raises(ActionFailed, match="h1 has no cell 3"):
        on(3)


@pytest.mark.parametrize("first", [(0,), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("second", [(), (2,), (1, 2)])
def test_no_binding_outlasts_the_next(first, second):
    again, fresh = on(*second).apply(on(*first).apply(defined())), on(*second).apply(defined())
    assert again.xml == fresh.xml
    assert same_but_for_binding(on(*first).apply(defined()).xml, fresh.xml)
    assert not same_but_for_binding(on(*first).apply(defined(memory=512)).xml, fresh.xml)


def test_a_guests_one_cell_comes_back_with_its_attributes():
    cell = "<cell cpus='0-1' memory='1048576' unit='KiB' memAccess='shared'/>"
    bound = on(0, 1).apply(defined(f"<vcpu>2</vcpu><cpu><numa>{cell}</numa></cpu>"))
    assert shown(bound, "cpu/numa/cell", "memAccess") == [("shared",)] * 2
    found = shown(on().apply(bound), "cpu/numa/cell", "cpus", "memory", "memAccess")
    assert found == [("0-1", "1048576", "shared")]


@pytest.mark.parametrize(
    ("before", "after", "tuned"),
    [
        ((0,), (2,), [("strict", "16")]),
        ((0, 1), (1, 2), [("strict", "8,16"), ("strict", "8"), ("strict", "16")]),
        ((), (1, 2), [("interleave", "8,16")]),
        ((0, 1), (2,), [("strict", "16")]),
        ((0, 1), (), []),
    ],
)
def test_a_live_migration_rebinds_and_changes_nothing_that_the_guest_sees(before, after, tuned):
    moved = on(*after).apply_live(running := on(*before).apply(defined()))
    assert shown(moved, "numatune/*", "mode", "nodeset") == tuned
    assert cells_used(moved.pins, CELLS) == after
    assert moved.pins.cpus == {cpu for cell in after for cpu in CELLS[cell].cpus}
    seen = "cpu/numa/cell", "cpus", "memory"
    assert shown(moved, *seen) == shown(running, *seen)


def test_a_running_guest_gains_and_loses_the_same_memory_in_each_cell():
    plugged = module(128, 0, 0) + module(128, 0, 1)
    live = on(0, 1).apply(
        defined(f"<vcpu>2</vcpu>{SLOTS}{numa(('0-1', 768))}<devices>{plugged}</devices>")
    )
    for memory, grows, slots in (1280, True, ["2", "3"]), (768, False, ["0", "1"]):
        steps = sizing.live_steps(live, {"cpu": 2, "memory": memory})
        assert [(step.grows, step.slot) for step in steps] == [(grows, slot) for slot in slots]
        for node, step in enumerate(steps):
            assert f">128</size><node>{node}</node>" in step.xml
    for memory, why in (1025, "the same in each of its 2 cells"), (896, "64 MiB .* its cell 0"):
        with pytest.raises(InputError, match=why):
            sizing.live_steps(live, {"cpu": 2, "memory": memory})
