"""The driver under a controller, on libvirt's test hypervisor, which runs nothing."""

import asyncio
import contextlib
from pathlib import Path

import anyio
import attrs
import pytest

from tests.drivers.agents import agent
from tests.drivers.libvirt.guests import file_disk
from vmplan import VM, Action, ActionFailed, Application, Controller, Host, Plan, Queue
from vmplan.drivers.libvirt import open_driver
from vmplan.drivers.libvirt.old_copies import OldCopy

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time]

TPM = "<tpm><backend type='emulator'/></tpm>"


def xml(name, memory=64, devices="", more=""):
    size = f"<memory unit='MiB'>{memory}</memory><vcpu>1</vcpu><os><type>hvm</type></os>"
    return (
        f"<domain type='test'><name>{name}</name>{size}{more}<devices>{devices}</devices></domain>"
    )


async def until(condition):
    with anyio.fail_after(90):
        while not condition():
            await asyncio.sleep(0.02)


@attrs.frozen
class Trial:
    controller: Controller
    driver: object

    def connection(self, host):
        """The driver's own, since each connection to a test hypervisor has a host to itself."""
        return self.driver._context.clients[host]._connect()

    def names(self, host):
        return sorted(domain.name() for domain in self.connection(host).listAllDomains())

    async def last(self, vm):
        await until(lambda: self.controller.explain(vm).last)
        return self.controller.explain(vm).last


@pytest.fixture
def trial(tmp_path):
    @contextlib.asynccontextmanager
    async def opened(*domains, h2=(), queues=None, each_host=(), **more):
        (tmp_path / "domains").mkdir(exist_ok=True)
        hosts = []
        for host, given in ("h1", domains), ("h2", h2):
            (node := tmp_path / f"{host}.node").write_text(f"<node>{''.join(given)}</node>")
            hosts.append({"id": host, "uri": f"test://{node}", "resources": {"memory": 2048}})
            hosts[-1].update(each_host)
        async with (
            open_driver({"hosts": hosts, "interval": 0.05, **more}, tmp_path) as driver,
            Controller.open(tmp_path / "state.db", driver, tick=0.02, queues=queues) as controller,
            asyncio.TaskGroup() as tasks,
        ):
            watch = tasks.create_task(driver.watch(controller))
            await until(lambda: controller.status().counts["hosts"])
            yield Trial(controller, driver)
            watch.cancel()

    return opened


async def test_guests_that_are_larger_than_their_requests_say_do_not_overfill_a_host(trial):
    async with trial() as t:
        vms = [VM(name, {"cpu": 1}, data={"xml": xml(name, 1500)}) for name in "abc"]
        await t.controller.request(vms)
        await until(lambda: t.controller.status().counts["vms_running"] == 2)
        await t.controller.idle()
        assert [len(t.names(host)) for host in ("h1", "h2")] == [1, 1]
        assert t.controller.host("h1").allocated == {"cpu": 1, "memory": 1500}


async def test_bad_definitions_are_no_fault_of_the_host_and_hold_up_no_other(trial):
    async with trial() as t:
        texts = {"torn": "<domain", "odd": xml("odd", devices="<disk/>"), "good": xml("good")}
        await t.controller.request(VM(k, {"cpu": 1}, data={"xml": v}) for k, v in texts.items())
        ends = {name: await t.last(name) for name in texts}
        assert [end.state for end in ends.values()] == ["error", "error", "done"]
        assert {status.vm.id for status in t.controller.find(state="parked")} == {"torn", "odd"}
        assert ends["torn"].blame == ends["odd"].blame == "hopeless"


async def test_a_domain_that_cannot_be_read_blocks_only_itself(trial):
    deep = "<metadata><x:a xmlns:x='urn:x'>" + "<b>" * 40 + "</b>" * 40 + "</x:a></metadata>"
    async with trial(xml("deep", more=deep), xml("plain")) as t:
        for domain in t.connection("h1").listAllDomains():
            domain.destroy()
        await until(lambda: t.controller.status().counts["vms_off"] == 2)
        await t.controller.drain("h1")
        await until(lambda: t.controller.drain_status("h1").progress == "blocked")
        [blocker] = t.controller.drain_status("h1").blockers
        assert "nested more than 32 deep" in blocker.reason
        assert (t.names("h1"), t.names("h2")) == (["deep"], ["plain"])


async def test_the_driver_polls_again_just_before_a_move_or_a_restart(trial):
    async with trial(xml("a", devices=TPM)) as t:
        facts = t.controller.facts("a")
        assert facts.hosts is None
        t.connection("h1").lookupByName("a").destroy()
        for action in Action.migrate("a", source="h1", host="h2"), Action.deploy("a", host="h2"):
            with pytest.raises(ActionFailed, match="its TPM is local to h1"):
                await t.driver.apply(attrs.evolve(action, facts=facts))
        assert t.names("h2") == []


async def test_a_move_that_was_cut_off_is_finished_by_its_probe(trial):
    async with trial(xml("a")) as t:
        domain = t.connection("h1").lookupByName("a")
        domain.destroy()
        domain.setAutostart(1)
        await until(lambda: t.controller.facts("a").data["autostart"])
        move = attrs.evolve(
            Action.migrate("a", source="h1", host="h2"), facts=t.controller.facts("a")
        )
        arrived = t.connection("h2").defineXML(domain.XMLDesc())
        assert await t.driver.probe(move) == "absent"
        domain.undefine()
        assert await t.driver.probe(move) == "done"
        assert arrived.autostart()


async def test_only_a_guest_that_did_not_shut_down_is_recorded_as_forced(trial):
    async with trial(xml("willing"), xml("paused")) as t:
        t.connection("h1").lookupByName("paused").suspend()
        await t.controller.submit(Plan([Action.poweroff(n, host="h1") for n in t.names("h1")]))
        assert (await t.last("willing")).detail == ""
        assert (await t.last("paused")).detail.startswith("forced off")


async def test_a_release_changes_nothing_while_the_definition_cannot_be_kept(trial, tmp_path):
    (tmp_path / "archive").touch()
    async with trial(xml("a")) as t:
        await t.controller.release(["a"])
        assert "cannot be kept" in (await t.last("a")).detail
        assert t.connection("h1").lookupByName("a").isActive()
        (tmp_path / "archive").unlink()
        await until(lambda: t.controller.vm("a") is None)
        folder = Path((await t.controller.history())[0].detail.split(" in ")[-1])
        assert "<name>a</name>" in (folder / "domain.xml").read_text()


async def test_the_definition_of_a_vm_that_is_released_without_a_host_is_kept(trial, tmp_path):
    async with trial(xml("a", devices=TPM)) as t:
        await until(lambda: list(tmp_path.glob("archive/a.*/domain.xml")))
        await t.controller.fence("h1")
        await t.controller.release(["a"])
        await until(lambda: t.controller.vm("a") is None)
    [path] = tmp_path.glob("archive/a.*/domain.xml")
    assert "<tpm" in path.read_text()


async def test_a_preempted_vm_starts_again_only_where_its_tpm_is_and_as_it_last_was(trial):
    urgent = Queue("prod", guarantee={"memory": 2048}, preempt=True, preempt_after=0)
    async with trial(queues=[urgent, Queue("batch")]) as t:
        for queue in "prod", "batch":
            await t.controller.add_application(Application(queue, queue=queue))
        await t.controller.cordon("h2")
        size, texts = {"cpu": 1, "memory": 2048}, {"a": xml("a", 2048, TPM), "b": xml("b", 2048)}
        await t.controller.request([VM("a", size, application="batch", data={"xml": texts["a"]})])
        await t.controller.wait_for("a")
        t.connection("h1").lookupByName("a").setAutostart(1)
        await t.controller.request([VM("b", size, application="prod", data={"xml": texts["b"]})])
        await until(lambda: t.controller.explain("b").state == "running")
        await t.controller.undrain("h2")
        await t.controller.idle()
        assert "its TPM is local to h1" in str(t.controller.explain("a"))
        await t.controller.release(["b"])
        await until(lambda: t.controller.explain("a").state == "running")
        assert (t.names("h1"), t.connection("h1").lookupByName("a").autostart()) == (["a"], 1)


async def test_a_decommissioned_host_stays_out_over_a_restart_until_it_is_added(trial):
    async with trial() as t:
        await t.controller.decommission("h2")
    async with trial(xml("a"), h2=[xml("b")]) as t:
        await until(lambda: t.controller.vm("a"))
        assert (t.controller.status().counts["hosts"], t.controller.vms()) == (1, ["a"])
        await t.controller.add_hosts([Host("h2", {"cpu": 1})])
        await until(lambda: t.controller.vm("b"))


async def test_a_vm_that_is_excluded_later_is_let_go_but_keeps_its_room(trial):
    async with trial(xml("a")) as t:
        assert t.controller.vms() == ["a"]
    async with trial(xml("a"), exclude=["a"]) as t:
        await until(lambda: list(t.controller.host("h1").unmanaged) == ["a"])
        assert (t.controller.vms(), t.controller.host("h1").occupied["memory"]) == ([], 64)
        assert t.names("h1") == ["a"]


async def test_a_change_that_libvirt_announces_is_followed_without_waiting_for_a_poll(trial):
    async with trial(xml("a"), interval=10_000) as t:
        t.connection("h1").defineXML(xml("b", 128))
        await until(lambda: t.controller.host("h1").allocated["memory"] == 192)


UUID = "<uuid>11111111-2222-3333-4444-555555555555</uuid>"


async def test_a_new_vm_cannot_have_the_uuid_of_one_that_is_off(trial):
    async with trial(xml("a", more=UUID)) as t:
        t.connection("h1").lookupByName("a").destroy()
        clone = VM("clone", {"cpu": 1}, pin="h2", data={"xml": xml("clone", more=UUID)})
        await t.controller.request([clone])
        assert "has the UUID of the VM a" in (await t.last("clone")).detail
        assert t.names("h2") == []


async def test_a_stopped_copy_is_shown_until_it_is_certain_which_is_the_vm(trial):
    async with trial(xml("a", more=UUID)) as t:
        own = t.connection("h1").lookupByName("a")
        own.destroy()
        t.connection("h2").defineXML(own.XMLDesc())
        await until(lambda: "h2 has a stopped copy" in str(t.controller.status().alerts))
        assert t.names("h2") == ["a"]
        own.create()
        await until(lambda: t.names("h2") == [])


async def test_a_leftover_that_has_snapshots_stays_and_cannot_autostart(trial):
    async with trial(xml("a", more=UUID)) as t:
        copy = t.connection("h2").defineXML(xml("a", more=UUID))
        copy.snapshotCreateXML("<domainsnapshot/>")
        copy.setAutostart(1)
        await until(lambda: "stays for its snapshots" in str(t.controller.status().alerts))
        await until(lambda: not copy.autostart())


async def test_a_renamed_guest_is_one_vm_though_a_copy_has_its_old_name(trial):
    async with trial(xml("a", more=UUID)) as t:
        own = t.connection("h1").lookupByName("a")
        own.destroy()
        t.connection("h2").defineXML(own.XMLDesc())
        own.rename("b")
        await until(lambda: t.controller.vms() == ["b"])
        await until(lambda: "a stopped copy of b" in str(t.controller.status().alerts))


async def test_an_old_copy_that_another_guest_has_used_is_no_longer_a_spare(trial):
    async with trial() as t:
        old_copies = t.driver._context.old_copies
        await old_copies.change({("h2", "/a.img"): OldCopy("its UUID", written="1")})
        t.connection("h2").defineXML(xml("b", devices=file_disk("/a.img")))
        await until(lambda: old_copies.known["h2", "/a.img"].lent)


async def test_an_excluded_domain_that_is_off_blocks_a_drain_and_takes_no_room(trial):
    async with trial(xml("a"), exclude=["a"]) as t:
        t.connection("h1").lookupByName("a").destroy()
        await until(lambda: not t.controller.host("h1").occupied.get("memory"))
        await t.controller.drain("h1")
        [blocker] = t.controller.drain_status("h1").blockers
        assert "it is off there" in blocker.reason


async def test_a_domain_that_is_gone_when_its_host_answers_again_restarts(trial, tmp_path):
    async with trial(xml("a"), fence={"h1": agent(tmp_path, "power")}) as t:
        await t.controller.configure(fence_after=600)
        await until(lambda: t.controller.facts("a"))
        (tmp_path / "h1.node").unlink()
        t.driver._context.clients["h1"].close()
        await until(lambda: "unreachable" in t.controller.host("h1").reason)
        (tmp_path / "h1.node").write_text("<node/>")
        assert ((last := await t.last("a")).action.cause, last.state) == ("restart", "done")


GPUS = {"resources": {"memory": 2048, "gpu": 2}}


def hostdev(bus):
    address = f"<address domain='0x0000' bus='{bus:#x}' slot='0x00' function='0x0'/>"
    return f"<hostdev mode='subsystem' type='pci'><source>{address}</source></hostdev>"


def pci_device(bus, pci_class):
    address = f"<domain>0</domain><bus>{bus}</bus><slot>0</slot><function>0</function>"
    facts = f"<class>{pci_class}</class>{address}<product id='0x1'/><vendor id='0x1'/>"
    name = f"<name>pci_0000_{bus:02x}_00_0</name>"
    return f"<device>{name}<capability type='pci'>{facts}</capability></device>"


@pytest.mark.parametrize(
    ("amount", "devices", "why"),
    [
        (1, "", "it needs 1 of the host's GPUs, but its XML gives it 0; add a <hostdev>"),
        (2, hostdev(26), "it needs 2 of the host's GPUs, but its XML gives it 1"),
        (1, hostdev(27), "pci_0000_1b_00_0 is no GPU on h1"),
        (1, hostdev(26) + hostdev(27), ""),
        (0.5, hostdev(28), ""),
    ],
    ids=["none", "too few", "a network card", "a GPU", "unknown to the host"],
)
async def test_a_vm_that_asks_for_a_gpu_starts_only_with_one(trial, amount, devices, why):
    async with trial(pci_device(26, "0x030200"), pci_device(27, "0x020000"), each_host=GPUS) as t:
        data = {"xml": xml("a", devices=devices)}
        await t.controller.request([VM("a", {"cpu": 1, "gpu": amount}, pin="h1", data=data)])
        last = await t.last("a")
        assert (last.state, t.names("h1")) == (("error", []) if why else ("done", ["a"]))
        assert why in last.detail


async def test_where_gpu_is_no_device_it_is_only_counted(trial):
    async with trial(each_host=GPUS | {"devices": []}) as t:
        await t.controller.request([VM("a", {"cpu": 1, "gpu": 1}, data={"xml": xml("a")})])
        assert (await t.last("a")).state == "done"


async def test_a_resize_books_a_gpu_only_for_a_domain_that_has_one(trial):
    async with trial(xml("bare"), xml("fitted", devices=hostdev(26)), each_host=GPUS) as t:
        for name in "bare", "fitted":
            await t.controller.resize(name, {"gpu": 1})
        assert "its XML gives it 0; attach them first" in (await t.last("bare")).detail
        assert (await t.last("fitted")).state == "done"
        assert t.controller.host("h1").allocated["gpu"] == 1


async def test_a_fenced_host_that_would_autostart_a_second_copy_raises_an_alert(trial, tmp_path):
    def alerts():
        return str(t.controller.status().alerts)

    async with trial(xml("a"), xml("b")) as t:
        t.connection("h1").lookupByName("a").setAutostart(1)
        await until(lambda: t.controller.facts("a").data["autostart"])
        (tmp_path / "h1.node").unlink()
        t.driver._context.clients["h1"].close()
        await until(lambda: "unreachable" in t.controller.host("h1").reason)
        await t.controller.fence("h1")
        await until(lambda: t.names("h2") == ["a", "b"])
        await until(lambda: "when h1 boots, its autostart runs a second copy of a;" in alerts())
        (tmp_path / "h1.node").write_text("<node/>")
        await until(lambda: "when h1 boots" not in alerts())
