import pytest

from tests.drivers.opennebula.controller.controlled import (
    alerts,
    controlling,
    polls,
    quick_oned,
    runs,
    until,
)
from tests.drivers.opennebula.controller.loopback_vm import FILESYSTEM, GPU, PINNED
from vmplan import InputError, Limits

pytestmark = pytest.mark.real_time


@pytest.fixture
def oned(tmp_path, monkeypatch):
    return quick_oned(tmp_path, monkeypatch)


def host_error_hook(oned, host):
    for vm in oned.kill(host):
        vm.resched = True
    oned.schedule()


def recovered(controller, *vms):
    return runs(controller, *vms) and all(controller.explain(str(vm.id)).host != "0" for vm in vms)


async def test_only_resched_takes_a_vm_off_a_host_that_is_out_of_touch(oned):
    vm = oned.create(on=0)
    oned.kill(0)
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0"))
        await controller.drain("0")
        await controller.idle()
        assert await controller.history() == []
        assert "`onevm resched`" in controller.drain_status("0").blockers[0].reason
        await until(lambda: "VM 0 on host 0" in alerts(controller))
        assert "make sure that it is powered off and then run `onevm resched`" in alerts(controller)
        vm.resched = True
        oned.schedule()
        await until(lambda: recovered(controller, vm) and not controller.status().alerts)


async def test_vms_that_cannot_move_live_are_recovered_cold(oned):
    vms = [oned.create(on=0, template=part) for part in ("", PINNED, FILESYSTEM, GPU)]
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, *vms))
        host_error_hook(oned, 0)
        await until(lambda: recovered(controller, *vms))
    ways = {vm: (live, mode) for vm, _, live, _, _, mode in oned.sent("vm.migrate")}
    assert ways == {0: (False, 0), 1: (False, 0), 2: (False, 0), 3: (False, 1)}


@pytest.mark.parametrize(("policy", "hosts"), [("AFFINED", 1), ("ANTI_AFFINED", 2)])
async def test_a_recovery_keeps_to_vm_groups(oned, policy, hosts):
    oned.policies = {"db": policy}
    vms = [oned.create(on=0, role="db"), oned.create(on=hosts - 1, role="db")]
    host_error_hook(oned, 0)
    async with controlling(oned) as controller:
        await until(lambda: recovered(controller, *vms))
    assert len({vm.host for vm in vms}) == hosts


async def test_a_vm_is_recovered_in_another_cluster_if_oned_lists_only_that(oned):
    oned.clusters[0] = 1
    vm = oned.create(on=0)
    host_error_hook(oned, 0)
    async with controlling(oned) as controller:
        await until(lambda: recovered(controller, vm))


async def test_a_vm_that_requires_the_dead_host_waits_until_its_owner_allows_another(oned):
    bound, free = oned.create(on=0, allowed=[0], requirement="ID = 0"), oned.create(on=0)
    host_error_hook(oned, 0)
    async with controlling(oned) as controller:
        await until(lambda: recovered(controller, free))
        await until(lambda: "No host meets SCHED_REQUIREMENTS" in alerts(controller))
        assert (bound.host, bound.resched, bool(bound.user["SCHED_MESSAGE"])) == (0, True, True)
        bound.allowed, bound.requirement = None, ""
        oned.schedule()
        await until(lambda: recovered(controller, bound) and not controller.status().alerts)
        await until(lambda: not bound.user["SCHED_MESSAGE"])


async def test_a_vm_is_not_parted_from_its_files_on_the_dead_host(oned):
    oned.shared = False
    oned.create(on=0)
    host_error_hook(oned, 0)
    async with controlling(oned) as controller:
        await until(lambda: "local datastore 100 of host 0" in alerts(controller))
        await controller.idle()
    assert oned.sent("vm.migrate") == []


async def test_a_drain_takes_a_stopped_vms_local_files_only_from_a_host_that_is_up(oned):
    oned.shared = False
    stranded, sound = oned.create(on=0, state="POWEROFF"), oned.create(on=1, state="POWEROFF")
    oned.kill(0)
    async with controlling(oned) as controller:
        await until(lambda: len(controller.vms()) == 2)
        assert "local datastore" in controller.facts("0").immovable
        await controller.drain("0")
        await controller.drain("1")
        await until(lambda: sound.host == 2)
        await until(lambda: "local datastore" in str(controller.drain_status("0").blockers))
    assert stranded.host == 0


async def test_a_fence_is_refused_with_what_to_do_and_hides_nothing(oned):
    vm = oned.create(on=0)
    oned.kill(0)
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0"))
        with pytest.raises(InputError, match="onevm resched"):
            await controller.fence("0")
        with pytest.raises(InputError, match="onevm resched"):
            await controller.decommission("0", fenced=True)
        vm.resched = True
        oned.schedule()
        await until(lambda: recovered(controller, vm))


async def test_a_vm_that_the_hook_recreates_is_placed_at_once(oned):
    vm = oned.create(on=0)
    async with controlling(oned, interval=600) as controller:
        await until(lambda: runs(controller, vm))
        del oned.hosts[2]  # It cannot be hiding there.
        oned.kill(0)
        vm.state = "PENDING"
        oned.schedule()
        await until(lambda: recovered(controller, vm))


async def test_a_dead_host_that_was_emptied_and_deleted_unseen_can_be_decommissioned(oned):
    ended, recreated = oned.create(on=0), oned.create(on=0)
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, ended, recreated))
    ended.state, recreated.state = "DONE", "PENDING"
    del oned.hosts[0]
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: recovered(controller, recreated))
        await controller.decommission("0")
        await polls(oned)
        assert (controller.vms(), len(controller.hosts())) == (["1"], 2)


async def test_a_boot_on_a_host_that_dies_gives_up_its_clusters_slot_at_the_timeout(oned):
    stuck = oned.create(held=True, allowed=[0])
    oned.schedule()
    async with controlling(oned, limits=Limits(per_cluster=1, timeout=0.3)) as controller:
        await until(lambda: controller.status().counts["overdue"])
        later = oned.create()
        oned.kill(0)
        oned.schedule()
        await until(lambda: runs(controller, later))
        assert (stuck.state, controller.explain("0").actions[0].state) == ("PROLOG", "timeout")


async def test_a_long_recovery_keeps_its_slots_although_its_source_is_dead(oned):
    vm = oned.create(on=0, held=True)
    host_error_hook(oned, 0)
    async with controlling(oned, limits=Limits(timeout=0.3)) as controller:
        await until(lambda: vm.steps)
        vm.state = vm.steps.pop(0)
        await until(lambda: controller.status().counts["overdue"])
        await polls(oned)
        assert controller.explain("0").actions[0].state == "applying"
        vm.held = False
        await until(lambda: recovered(controller, vm))


async def test_a_recovery_that_is_queued_when_oned_goes_away_goes_on_when_it_is_back(oned):
    vms = [oned.create(on=0, held=True) for _ in range(3)]
    host_error_hook(oned, 0)
    async with controlling(oned) as controller:
        await until(lambda: oned.sent("vm.migrate"))
        oned.down = True
        await until(lambda: "oned cannot be asked" in controller.host("0").reason)
        oned.down = False
        for vm in vms:
            vm.held = False
        await until(lambda: recovered(controller, *vms))
    assert len(oned.sent("vm.migrate")) == 3
