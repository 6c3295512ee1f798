"""Real guests that are bound to cells, as the kernel sees them.

So that one NUMA node is enough, each host has two cells of one CPU on it, and h2 has them in the
other order. libvirt's mock host supplies a second node.
"""

import asyncio
import contextlib
import os
import re
from pathlib import Path

import attrs
import pytest

from tests.drivers.libvirt.daemons import GUEST, settings
from tests.drivers.libvirt.test_real_life import eventually, succeeds
from vmplan import VM, Action, ActionFailed, Controller
from vmplan.drivers.libvirt import definitions, open_driver
from vmplan.drivers.libvirt.pins import read_set

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time, pytest.mark.timeout(300)]

SLOTS = "<maxMemory slots='4' unit='MiB'>1024</maxMemory>"


@pytest.fixture
def cpus():
    """By host, the CPU of each cell."""
    node = read_set(Path("/sys/devices/system/node/node0/cpulist").read_text())
    if len(usable := sorted(os.sched_getaffinity(0) & node)) < 2:
        pytest.skip("this needs two CPUs on NUMA node 0")
    return {"h1": usable[:2], "h2": usable[1::-1]}


@contextlib.asynccontextmanager
async def controlling(given, folder, database="state.db"):
    async with (
        open_driver(given, folder) as driver,
        Controller.open(folder / database, driver, tick=0.05) as controller,
        asyncio.TaskGroup() as tasks,
    ):
        watch = tasks.create_task(driver.watch(controller))
        await eventually(lambda: len(controller.hosts()) == len(given["hosts"]))
        yield controller
        watch.cancel()


@pytest.fixture
def given(hosts, cpus):
    made = settings(hosts)
    for host in made["hosts"]:
        host["cells"] = [{"node": 0, "cpus": str(cpu)} for cpu in cpus[host["id"]]]
        host["resources"] = {"cpu": 8 * os.cpu_count()}
    return made


def guest(vcpus="<vcpu>1</vcpu>", name=""):
    return GUEST.format(name, "").replace("<vcpu>1</vcpu>", vcpus)


def pins(host, name, flags=0):
    return definitions.parse(host.ready().lookupByName(name).XMLDesc(flags)).pins


def check(controller, host, name, cpus, cells):
    """The allocation, the definition, the running domain and the kernel all agree."""
    usage, wanted = controller.host(host.id), {cpus[host.id][cell] for cell in cells}
    full = [each["cpu"] for each in usage.host.cells]
    assert [n for n, free in enumerate(usage.free_cells) if free["cpu"] < full[n]] == cells
    assert pins(host, name).cpus == pins(host, name, 2).cpus == wanted
    if pid := host.guests().get(name):
        threads = [int(path.name) for path in Path(f"/proc/{pid}/task").iterdir()]
        assert set().union(*map(os.sched_getaffinity, threads)) == wanted
        assert re.search(r" bind:0\b", Path(f"/proc/{pid}/numa_maps").read_text())


async def start(controller, vm):
    await controller.cordon("h2")
    await controller.request([vm])
    await controller.idle()
    assert controller.explain(vm.id).state == "running", controller.explain(vm.id).last
    await controller.undrain("h2")


async def test_a_binding_follows_the_allocation_through_a_vms_life(hosts, given, cpus, tmp_path):
    h1, h2 = hosts
    async with controlling(given, tmp_path) as controller:
        await start(controller, VM("a", {"cpu": 1, "memory": 32}, cells=1, data={"xml": guest()}))
        check(controller, h1, "a", cpus, [0])
        await succeeds(controller, controller.move("a", to="h2"))
        assert h2.ready().lookupByName("a").state()[1] == 2  # VIR_DOMAIN_RUNNING_MIGRATED
        check(controller, h2, "a", cpus, [0])
        await controller.wait(await controller.stop(["a"]))
        await succeeds(controller, controller.resize("a", {"cpu": 2, "memory": 64}))
        check(controller, h2, "a", cpus, [0])
        await succeeds(controller, controller.move("a", to="h1"))
        check(controller, h1, "a", cpus, [0])
        await succeeds(controller, controller.start(["a"]))
        check(controller, h1, "a", cpus, [0])
        h1.power_cut()
        await eventually(lambda: controller.host("h1").state != "active")
        await controller.fence("h1")
        await eventually(lambda: controller.explain("a").state == "running" and h2.guests())
        check(controller, h2, "a", cpus, [0])
        h1.ready()
        await eventually(lambda: not h1.domains())
        assert not list(tmp_path.glob("archive/alerts/*"))


async def test_a_guest_of_two_cells_sees_them_grows_evenly_and_moves(hosts, given, cpus, tmp_path):
    h1, h2 = hosts
    cell = "<cpu><numa><cell cpus='0-3' memory='32' unit='MiB'/></numa></cpu>"
    xml = guest(f"<vcpu current='2'>4</vcpu>{SLOTS}{cell}<features><acpi/></features>")

    def check_guest(host, sizes):
        import libvirt_qemu

        check(controller, host, "a", cpus, [0, 1])
        domain = host.ready().lookupByName("a")
        seen = libvirt_qemu.qemuMonitorCommand(domain, "info numa", 1)
        assert re.findall(r"size: (\d+) MB", seen) == sizes
        assert re.findall(r"cpus: ([\d ]+)", seen) == ["0 2", "1 3"]
        allowed = [mask.index(True) for mask in domain.vcpuPinInfo()]
        assert allowed == cpus[host.id] * 2

    async with controlling(given, tmp_path) as controller:
        await start(controller, VM("a", {"cpu": 2, "memory": 32}, cells=2, data={"xml": xml}))
        await succeeds(controller, controller.resize("a", {"cpu": 4, "memory": 288}))
        check_guest(h1, ["144", "144"])
        await succeeds(controller, controller.move("a", to="h2"))
        check_guest(h2, ["144", "144"])
        await controller.wait(await controller.stop(["a"]))
        await succeeds(controller, controller.start(["a"]))
        check_guest(h2, ["144", "144"])
    async with controlling(given, tmp_path, "new.db") as controller:
        assert controller.vm("a").cells == 2
        check(controller, h2, "a", cpus, [0, 1])


async def test_a_guest_that_was_started_unbound_is_bound_as_it_moves_to_other_cell_numbers(
    hosts, given, cpus, tmp_path
):
    h1, h2 = hosts
    given["hosts"][1]["cells"][0]["resources"] = {"cpu": 0}
    async with controlling(given, tmp_path) as controller:
        await controller.pause()
        await controller.request([VM("a", {"cpu": 1, "memory": 32}, cells=1)])
        h1.ready().defineXML(guest(name="<name>a</name>")).create()
        await eventually(lambda: controller.explain("a").state == "running")
        await controller.resume()
        assert not pins(h1, "a").cpus
        await succeeds(controller, controller.move("a", to="h2"))
        check(controller, h2, "a", cpus, [1])
        await succeeds(controller, controller.move("a", to="h1"))
        check(controller, h1, "a", cpus, [0])


async def test_a_vm_without_cells_does_not_inherit_a_binding(hosts, given, tmp_path):
    h1, h2 = hosts
    spec = VM("a", {"cpu": 2, "memory": 32}, cells=2, data={"xml": guest("<vcpu>2</vcpu>")})
    async with open_driver(given, tmp_path) as driver:
        await driver.apply(Action("deploy", "a", "h1", spec=spec, allocation={"cells": (0, 1)}))
        spec = attrs.evolve(spec, cells=None)
        assert await driver.apply(Action("migrate", "a", "h2", source="h1", spec=spec)) == "done"
    running, defined = (h2.ready().lookupByName("a").XMLDesc(flags) for flags in (0, 2))
    assert not re.search("numatune|cpuset|urn:vmplan", running + defined)
    assert ("<numa>" in running, "<numa>" in defined, h1.domains()) == (True, False, {})


async def test_a_domain_that_is_pinned_by_hand_is_booked_and_left_as_it_is(
    hosts, given, cpus, tmp_path
):
    h1, h2 = hosts
    pin = f"<vcpu>1</vcpu><cputune><vcpupin vcpu='0' cpuset='{cpus['h1'][1]}'/></cputune>"
    before = h1.ready().defineXML(guest(pin, "<name>a</name>"))
    text = before.XMLDesc(2)
    before.create()
    async with controlling(given, tmp_path) as controller:
        assert (controller.vm("a").cells, controller.facts("a").allocation) == (
            None,
            {"cells": (1,)},
        )
        await succeeds(controller, controller.move("a", to="h2"))
        assert h2.ready().lookupByName("a").XMLDesc(2) == text
        await eventually(lambda: controller.facts("a").allocation == {"cells": (0,)})


async def test_a_running_guest_is_not_resized_onto_other_cells(hosts, given, tmp_path):
    spec = VM(
        "a", {"cpu": 1, "memory": 32}, cells=1, data={"xml": guest("<vcpu current='1'>2</vcpu>")}
    )
    async with open_driver(given, tmp_path) as driver:
        await driver.apply(Action("deploy", "a", "h1", spec=spec, allocation={"cells": (0,)}))
        spec = attrs.evolve(spec, resources={"cpu": 2, "memory": 32})
        with pytest.raises(ActionFailed, match=r"given other cells.*stop it first"):
            await driver.apply(Action("resize", "a", "h1", spec=spec, allocation={"cells": (1,)}))


async def test_on_a_host_with_two_nodes_each_vm_gets_its_own(tmp_path):
    import libvirt

    (tmp_path / "domains").mkdir()
    mock = {"id": "h1", "uri": "test:///default", "resources": {"memory": 6144}}
    xml = "<domain type='test'><memory unit='MiB'>{}</memory><vcpu>6</vcpu>"
    xml += "<os><type>hvm</type></os></domain>"
    async with controlling({"hosts": [mock], "exclude": ["test"]}, tmp_path) as controller:
        connection = libvirt.open(mock["uri"])
        connection.lookupByName("test").destroy()
        await eventually(lambda: not controller.host("h1").occupied["memory"])
        assert controller.host("h1").host.cells == (
            {"cpu": 8, "memory": 2048},
            {"cpu": 8, "memory": 4096},
        )
        for name, memory, node, cpus in (
            ("large", 3000, 1, range(8, 16)),
            ("small", 64, 0, range(8)),
        ):
            size = {"cpu": 6, "memory": memory}
            await controller.request([VM(name, size, cells=1, data={"xml": xml.format(memory)})])
            await controller.idle()
            found = definitions.parse(connection.lookupByName(name).XMLDesc()).pins
            assert (found.nodes, found.cpus) == ({node}, set(cpus))
