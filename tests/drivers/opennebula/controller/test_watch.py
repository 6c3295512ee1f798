import asyncio
import logging

import pytest

from tests.drivers.opennebula.controller.controlled import (
    alerts,
    controlling,
    polls,
    quick_oned,
    runs,
    until,
)
from tests.drivers.opennebula.controller.loopback_oned import (
    DISABLED,
    MONITORED,
    SESSION,
    Refusal,
    answer,
)
from vmplan import Action, Host, Plan, Tuning
from vmplan.drivers.opennebula.controller import queries, resched, watch

pytestmark = pytest.mark.real_time


@pytest.fixture
def oned(tmp_path, monkeypatch):
    return quick_oned(tmp_path, monkeypatch)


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


async def test_a_queued_deploy_goes_to_the_first_listed_host_that_is_free_and_is_sent_once(oned):
    oned.datastores = {100: 1500}  # Its disk fits once.
    slow = [oned.create(held=True, allowed=[host]) for host in (0, 1)]
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: all(vm.state == "PROLOG" for vm in slow))
        queued = oned.create(allowed=[0, 1], disk=1000)
        oned.schedule()
        await until(lambda: controller.vm("2") and controller.explain("2").actions)
        other = 1 - int(controller.explain("2").actions[0].action.host)
        slow[other].held = False
        await until(lambda: runs(controller, queued))
    assert (queued.host, queued.user) == (other, {})
    assert sorted(vm for vm, *_ in oned.sent("vm.deploy")) == [0, 1, 2]


async def test_the_inventory_is_read_in_pages_and_follows_oned(oned, monkeypatch):
    monkeypatch.setattr(queries, "PAGE", 2)
    vms = [oned.create(on=0, cpu=0.5) for _ in range(5)]
    oned.create(on=1, state="POWEROFF")
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, *vms))
        assert controller.host("0").free["cpu"] == 5.5
        assert controller.explain("5").state == "off"
        vms[0].state, vms[1].cpu = "DONE", 2
        await until(lambda: controller.host("0").allocated["cpu"] == 3.5)
    assert [listed for listed, _ in oned.sent("vmpool.infoset")[:3]] == ["0,1", "2,3", "4,5"]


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
    vm = oned.create(**facts, user={"LABELS": "mine"})
    oned.schedule()
    async with controlling(oned) as controller:
        await until((oned.spool / "messages").exists)
        assert (why in alerts(controller)) == ("nics" in facts)
        oned.schedule()
        assert oned.stderr.startswith("ERROR: 0 Cannot dispatch VM: ")
        assert why in oned.stderr
        assert why in controller.explain("0").summary
        oned.leases, oned.cpu = {4: 1}, 64
        oned.schedule()
        await until(lambda: runs(controller, vm) and not vm.user["SCHED_MESSAGE"])
    assert vm.user["LABELS"] == "mine"


async def test_only_an_outdated_message_about_placement_is_cleared(oned):
    old = "Mon: Cannot dispatch VM: no room"
    vms = [
        oned.create(on=0, user={"SCHED_MESSAGE": old}),
        oned.create(on=0, user={"SCHED_MESSAGE": "Mon: Optimize: no host"}),
        oned.create(on=0, user={"SCHED_MESSAGE": old}, resched=True),
        oned.create(on=0, user={"SCHED_MESSAGE": old}, locked=True),
    ]
    async with controlling(oned):
        await polls(oned, 3)
    assert [bool(vm.user["SCHED_MESSAGE"]) for vm in vms] == [False, True, True, True]
    assert len(oned.sent("vm.update")) == 1


@pytest.mark.parametrize(
    "refusal", [Refusal("limit of 1 reached for VMS quota", 512), Refusal("election mode", 8192)]
)
async def test_a_passing_refusal_parks_nothing_and_blames_no_host(oned, refusal):
    vm = oned.create()
    oned.refusals["vm.deploy"] = refusal
    oned.schedule()
    async with controlling(oned, tuning=Tuning(attempts=1, strikes=1)) as controller:
        await until(lambda: len(oned.sent("vm.deploy")) >= 3)
        oned.refusals.clear()
        await until(lambda: runs(controller, vm))
        assert controller.status().draining == []


async def test_an_owner_is_told_of_a_quota_even_when_room_runs_out_too(oned):
    def told():
        messages = oned.spool / "messages"
        return messages.read_text() if messages.exists() else ""

    oned.create(cpu=8, allowed=[1])
    oned.refusals["vm.deploy"] = Refusal("limit of 2 reached for CPU quota.", 512)
    oned.schedule()
    async with controlling(oned, retry=600):
        await until(told)
        failure = "the last try, on host 1, failed: limit of 2 reached for CPU quota. "
        assert told() == f"ERROR: 0 Cannot dispatch VM: {failure}It will be tried again\n"
        oned.create(on=1)
        await until(lambda: f"{failure}Also, no host has room" in told())


async def test_a_rank_or_priority_that_is_ignored_is_logged_once(oned, caplog):
    oned.create(cpu=64, user={"SCHED_RANK": "((", "USER_PRIORITY": "high"})
    async with controlling(oned):
        for _ in range(2):
            oned.schedule()
            await polls(oned)
    for setting in "SCHED_RANK", "USER_PRIORITY":
        assert caplog.text.count(f"VM 0: {setting} is ignored") == 1


async def test_a_priority_is_the_number_that_it_begins_with(oned):
    for priority in "5 please", "2.6", "high", "1e999":
        oned.create(cpu=64, user={"USER_PRIORITY": priority})
    async with controlling(oned) as controller:
        oned.schedule()
        await until(lambda: len(controller.vms()) == 4)
        assert [controller.vm(str(n)).priority for n in range(4)] == [5, 3, 0, 0]


async def test_a_vm_over_its_quota_in_one_cluster_starts_in_another(oned):
    oned.hosts, oned.clusters[2] = dict.fromkeys(range(20), MONITORED), 1
    oned.create(on=2, cpu=6)
    vm, deploy = oned.create(), oned._vm_deploy

    def within_quota(vm_id, host, *rest):
        if oned.clusters[host] == 0:
            raise Refusal("limit of 0 reached for VMS quota in cluster 0", 512)
        return deploy(vm_id, host, *rest)

    oned._vm_deploy = within_quota
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, vm))
    assert vm.host == 2
    assert len(oned.sent("vm.deploy")) < 10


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
        await polls(oned)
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
        await polls(oned)
        assert [controller.host(host).free["cpu"] for host in "012"] == [7, 7, 8]
        await controller.drain("0")
        assert "migrating to host 1" in controller.drain_status("0").blockers[0].reason
        vm.held = False
        await until(lambda: controller.drain_status("0").progress == "done")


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
    async with controlling(oned, retry=600, tuning=Tuning(strikes=1)) as controller:
        await until(lambda: runs(controller, picky))
        await controller.drain("0")
        await until(lambda: controller.explain("1").host == "2")
        await until(lambda: controller.facts("2").hosts == () and not bound.resched)
        assert "No host meets SCHED_REQUIREMENTS" in controller.facts("2").reason
        assert "onevm unlock" in str(controller.drain_status("0").blockers)
        assert controller.host("1").state == "active"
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
    assert len(oned.sent("vm.migrate")) == 1


async def test_rebalancing_leaves_a_blocked_vm_alone_and_a_drain_moves_it(oned):
    blocked = [oned.create(on=0, cpu=2, user={"ONEDRS_BLOCKED": "yes"}) for _ in range(3)]
    free = oned.create(on=0, cpu=2)
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, free))
        await controller.rebalance("0")
        await until(lambda: controller.explain("3").host != "0")
        await controller.idle()
        assert [vm.host for vm in blocked] == [0, 0, 0]
        await controller.drain("0")
        await until(lambda: controller.drain_status("0").progress == "done")


async def test_a_new_vm_is_blocked_before_any_poll_has_seen_it_run(oned):
    vms = [oned.create(cpu=2, allowed=[0], user={"ONEDRS_BLOCKED": "YES"}) for _ in range(3)]
    oned.schedule()
    async with controlling(oned, interval=600) as controller:
        await until(lambda: runs(controller, *vms))
        assert not any(controller.facts(str(vm.id)).rebalance for vm in vms)


async def test_a_flag_that_a_killed_service_left_up_is_not_taken_for_a_wish(oned, monkeypatch):
    vm = oned.create(on=0, allowed=[0, 2])
    schedule, oned.schedule = oned.schedule, lambda: None
    with monkeypatch.context() as killed:
        killed.setattr(resched.ReschedFlags, "clear", lambda flags, vm: asyncio.sleep(0))
        async with controlling(oned) as controller:
            await until(lambda: runs(controller, vm))
            await controller.submit(Plan([Action.migrate("0", source="0", host="1")]))
            await until(lambda: vm.resched)
    schedule()
    async with controlling(oned) as controller:
        await until(lambda: not vm.resched)
        await polls(oned)
        await controller.idle()
    assert oned.sent("vm.migrate") == []


async def test_a_flag_that_could_not_be_lowered_at_once_is_lowered_later(oned):
    vm = oned.create(on=0, allowed=[0, 2])
    oned.faults["vm.action"] = [None, answer(False, "election mode", 8192)]
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, vm))
        await controller.submit(Plan([Action.migrate("0", source="0", host="1")]))
        await until(lambda: ("unresched", 0) in oned.sent("vm.action"))
        await polls(oned)
        await controller.idle()
    assert (oned.sent("vm.migrate"), vm.resched) == ([], False)


async def test_a_decommissioned_host_stays_out_until_it_is_added(oned):
    async with controlling(oned) as controller:
        await until(controller.hosts)
        await controller.decommission("1")
        await polls(oned)
        assert [usage.host.id for usage in controller.hosts()] == ["0", "2"]
        await until(lambda: "healthy in oned: host 1" in alerts(controller))
        await controller.add_hosts([Host("1", {"cpu": 1})])
        await until(lambda: not controller.status().alerts)
        await until(lambda: controller.host("1").capacity["cpu"] == 8)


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


async def test_a_vm_that_oned_has_resized_is_booked_even_past_its_hosts_capacity(oned):
    vm = oned.create(on=0)
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, vm))
        for cpu in (controller.host("0").capacity["cpu"] + 2, 1):
            vm.cpu = cpu
            await polls(oned, 3)
            assert controller.host("0").allocated["cpu"] == cpu
            assert controller.vm("0").resources["cpu"] == cpu
        assert "0" not in alerts(controller)


async def test_a_suspended_or_unknown_vm_is_paused_and_no_call_only_seems_to_succeed(oned):
    asleep, unknown = (str(oned.create(0, state=state).id) for state in ("SUSPENDED", "UNKNOWN"))
    async with controlling(oned) as controller:
        await until(lambda: len(controller.find(state="paused")) == 2)
        assert "UNKNOWN in oned" in controller.explain(unknown).summary
        [stop] = await controller.wait(await controller.stop([asleep]))
        assert (stop.state, stop.detail) == ("error", "it is suspended in oned: start it first")
        [start] = await controller.wait(await controller.start([unknown]))
        assert (start.state, oned.sent("vm.action")) == ("error", [])
        await controller.wait(await controller.start([asleep]))
        assert controller.explain(asleep).state == oned.vms[int(asleep)].state.lower() == "running"


async def test_settings_of_oned_that_work_against_vmplan_raise_an_alert(oned, monkeypatch):
    monkeypatch.setattr(watch, "_SETUP_INTERVAL", 0)
    oned.automation = {0: "manual", 100: "full", 101: "partial"}
    oned.placer, oned.retry_time = "rank", 180
    async with controlling(oned) as controller:
        await until(lambda: "OpenNebula setup" in alerts(controller))
        assert "places VMs with rank" in alerts(controller)
        assert "every 180s, but a list lasts 180s: lower SCHED_RETRY_TIME" in alerts(controller)
        assert "to manual or partial in cluster 100" in alerts(controller)
        assert "101" not in alerts(controller)
        oned.placer, oned.retry_time, oned.automation[100] = "rank-relay", 60, "manual"
        await until(lambda: not controller.status().alerts)


async def test_a_configuration_that_may_not_be_read_holds_up_no_vm_and_no_other_check(oned):
    oned.refusals["system.config"] = Refusal("Not authorized", 512)
    oned.automation = {0: "full"}
    vm = oned.create()
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, vm) and "AUTOMATION" in alerts(controller))
        await polls(oned)
    assert len(oned.sent("system.config")) == 1
