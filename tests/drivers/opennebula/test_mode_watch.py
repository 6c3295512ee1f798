import asyncio
import contextlib
import logging

import pytest

from tests.drivers.opennebula.loopback_oned import DISABLED, MONITORED, SESSION, LoopbackOned
from vmplan import Controller, Window
from vmplan.drivers.opennebula import mode_driver, mode_watch
from vmplan.drivers.opennebula.backend import open_driver

pytestmark = pytest.mark.real_time


@pytest.fixture
def oned(tmp_path, monkeypatch):
    monkeypatch.setenv("ONE_LOCATION", str(tmp_path))
    monkeypatch.setattr(mode_watch, "_GLANCE", 0.02)
    monkeypatch.setattr(mode_driver, "_QUICK_LOOKS", (0, 0, 0))
    monkeypatch.setattr(mode_driver, "SLOWEST_START", 600)
    return LoopbackOned(tmp_path)


@contextlib.asynccontextmanager
async def controlling(oned, interval=0.05):
    folder = oned.spool.parent
    window = Window(count=1, retry=0.1)
    async with (
        oned.serving() as settings,
        open_driver(settings | {"interval": interval}, folder) as driver,
        Controller.open(folder / "state.db", driver, window=window, tick=0.05) as controller,
    ):
        watch = asyncio.create_task(driver.watch(controller))
        try:
            yield controller
        finally:
            watch.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watch


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.02)


async def looks(oned, count=2):
    """Wait for a whole look that began after this call, and for what it found to be taken in."""
    before = len(oned.sent("hostpool.info"))
    await until(lambda: len(oned.sent("hostpool.info")) >= before + count)


def runs(controller, *vms):
    return all(
        controller.vm(str(vm.id)) and controller.explain(str(vm.id)).state == "running"
        for vm in vms
    )


def alerts(controller):
    return str(controller.status().alerts)


async def test_vms_start_on_their_own_lists_while_another_boots_slowly(oned):
    slow = oned.create(held=True, allowed=[0])
    oned.schedule()
    async with controlling(oned, interval=600) as controller:
        await until(lambda: slow.state == "PROLOG")
        later = [oned.create(allowed=[2]) for _ in range(3)]
        oned.schedule()
        await until(lambda: runs(controller, *later))
        assert (slow.state, [vm.host for vm in later]) == ("PROLOG", [2, 2, 2])
        slow.held = False
        await until(lambda: runs(controller, slow))
    assert len(oned.sent("vm.deploy")) == 4
    assert len(oned.sent("hostpool.info")) == 1


async def test_the_inventory_is_read_in_pages_and_follows_oned(oned, monkeypatch):
    monkeypatch.setattr(mode_watch, "PAGE", 2)
    vms = [oned.create(on=0, cpu=0.5) for _ in range(5)]
    oned.create(on=1, state="POWEROFF")
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, *vms))
        assert controller.host("0").free["cpu"] == 5.5
        assert controller.explain("5").state == "off"
        vms[0].state, vms[1].cpu = "DONE", 2
        await until(lambda: controller.host("0").allocated["cpu"] == 3.5)
    assert [listed for listed, _ in oned.sent("vmpool.infoset")[:3]] == ["0,1", "2,3", "4,5"]


async def test_a_vm_that_cannot_be_seen_or_read_keeps_its_room_and_holds_up_no_other(oned):
    oned.hidden = {oned.create(on=0, cpu=3).id}
    oned.create(on=0, cpu=2, template="<PCI><VENDOR>nvidia</VENDOR></PCI>")
    new = oned.create(user={"SCHED_RANK": "((", "USER_PRIORITY": "nan"})
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, new))
        assert controller.host("0").occupied["cpu"] == 5
        await until(
            lambda: "does not show it to this account (also held up: 1)" in alerts(controller)
        )


async def test_rank_and_vm_groups_hold(oned):
    oned.policies = {"db": "ANTI_AFFINED"}
    oned.create(on=2, role="db")
    ranked = {"user": {"SCHED_RANK": "RUNNING_VMS"}}
    members = [oned.create(role="db", **ranked) for _ in range(3)]
    oned.create(on=2)
    free = oned.create(**ranked)
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, *members[:2], free))
        await controller.idle()
    assert ({vm.host for vm in members}, free.host) == ({0, 1, None}, 2)


@pytest.mark.parametrize(
    ("facts", "why"),
    [({"nics": 1}, "a lease"), ({"cpu": 64}, "cpu")],
)
async def test_the_owner_of_a_vm_that_cannot_start_is_told_why(oned, facts, why):
    oned.leases = {4: 0}
    vm = oned.create(**facts)
    oned.schedule()
    async with controlling(oned) as controller:
        await until((oned.spool / "messages").exists)
        assert (why in alerts(controller)) == ("nics" in facts)
        oned.schedule()
        assert oned.stderr.startswith("ERROR: 0 Cannot dispatch VM: ")
        assert why in oned.stderr
        oned.leases, oned.cpu = {4: 1}, 64
        oned.schedule()
        await until(lambda: runs(controller, vm))


async def test_a_vm_that_stopped_waiting_while_the_service_was_down_is_withdrawn(oned):
    vm = oned.create(cpu=64)
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0"))
    vm.state = "HOLD"
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0") is None)
    assert oned.sent("vm.deploy") == oned.sent("vm.action") == []


async def test_a_restart_adopts_a_boot_and_a_migration_in_flight(oned):
    vms = [oned.create(held=True, allowed=[2]), oned.create(on=0, allowed=[0, 1], resched=True)]
    vms[1].held = True
    oned.schedule()
    async with controlling(oned):
        await until(lambda: oned.sent("vm.deploy") and oned.sent("vm.migrate"))
    async with controlling(oned) as controller:
        await looks(oned)
        assert [controller.host(host).free["cpu"] for host in "012"] == [7, 7, 7]
        for vm in vms:
            vm.held = False
        await controller.idle()
        assert len(await controller.history(state="done")) == 2
    assert len(oned.sent("vm.deploy")) == len(oned.sent("vm.migrate")) == 1


async def test_a_migration_by_someone_else_counts_on_both_hosts(oned):
    vm = oned.create(on=0, held=True)
    oned._vm_migrate(vm.id, 1, True, True, 100, 0)
    async with controlling(oned) as controller:
        await looks(oned)
        assert [controller.host(host).free["cpu"] for host in "012"] == [7, 7, 8]


async def test_a_vm_that_fails_to_boot_keeps_its_host_until_it_is_recovered(oned):
    vm = oned.create(broken=True, allowed=[1])
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0") and controller.explain("0").state == "off")
        assert "no such image" in (await controller.history(state="error"))[-1].detail
        assert controller.host("1").free["cpu"] == 7
        vm.state, vm.broken = "PENDING", False
        oned.schedule()
        await until(lambda: runs(controller, vm))
    assert len(oned.sent("vm.deploy")) == 2


async def test_a_drain_moves_each_vm_only_to_where_oned_allows(oned):
    oned.create(on=2, cpu=4)
    picky, bound, locked = (
        oned.create(on=0, allowed=[0, 2]),
        oned.create(on=0, allowed=[0]),
        oned.create(on=0, locked=True),
    )
    oned.hosts[0] = DISABLED
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, picky))
        await controller.drain("0")
        await until(lambda: controller.explain("1").host == "2")
        await until(lambda: controller.vm("2").hosts == ("0",))
        locked.state = "DONE"
        await until(lambda: controller.host("0").vms == ["2"])
    assert [call[:2] for call in oned.sent("vm.migrate")] == [(picky.id, 2)]
    assert not bound.resched
    assert ("resched", locked.id) not in oned.sent("vm.action")


@pytest.mark.parametrize("broken", [False, True])
async def test_a_resched_ends_with_its_migration(oned, broken):
    vm = oned.create(on=0, allowed=[0, 2], resched=True, broken=broken)
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: oned.sent("vm.migrate") and not vm.steps)
        await until(lambda: controller.vm("0").hosts is None)
        await controller.idle()
        assert controller.explain("0").host == str(vm.host) == ("0" if broken else "2")
    # A failed one may be tried again until a look has seen that its flag is down.
    assert broken or len(oned.sent("vm.migrate")) == 1


async def test_only_resched_takes_a_vm_off_a_host_that_is_out_of_touch(oned):
    vm = oned.create(on=0, state="UNKNOWN")
    oned.hosts[0] = 3
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0"))
        await controller.drain("0")
        await controller.idle()
        assert await controller.history() == []
        vm.resched = True
        oned.schedule()
        await until(lambda: controller.explain("0").host != "0")


async def test_a_disabled_host_takes_no_vms_until_it_is_enabled(oned):
    vm = oned.create(allowed=[1])
    oned.schedule()
    oned.hosts[1] = DISABLED
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0"))
        await controller.idle()
        assert "disabled in OpenNebula" in str(controller.explain("0"))
        oned.hosts[1] = MONITORED
        await until(lambda: runs(controller, vm))


@pytest.mark.parametrize("outage", ["down", "refusing"])
async def test_an_outage_shows_and_loses_nothing(oned, outage, caplog):
    caplog.set_level(logging.DEBUG)
    vms = [oned.create(held=True, allowed=[1]), oned.create(allowed=[1])]
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: vms[0].state == "PROLOG")
        oned.down = outage == "down"
        if outage == "refusing":
            oned.auth.write_text("someone:open-sesame")
        words = "did not answer" if oned.down else "does not accept the credentials"
        await until(lambda: words in alerts(controller))
        assert controller.explain("1").state == "waiting"
        shown = str(controller.status())
        oned.down = vms[0].held = False
        oned.auth.write_text(SESSION)
        await until(lambda: runs(controller, *vms) and not controller.status().alerts)
        assert await controller.history(state="error") == []
    assert len(oned.sent("vm.deploy")) == 2
    assert "sesame" not in shown + caplog.text
    assert not any(b"sesame" in f.read_bytes() for f in oned.spool.parent.glob("state.db*"))


async def test_a_missing_spool_shows(oned):
    oned.spool.rmdir()
    async with controlling(oned) as controller:
        await until(lambda: f"cannot read {oned.spool}" in alerts(controller))
        oned.spool.mkdir()
        await until(lambda: not controller.status().alerts)
