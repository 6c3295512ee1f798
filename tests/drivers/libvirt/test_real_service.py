"""`vmplan run` against two real daemons, with the faults that an operator meets."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from tests.drivers.libvirt.daemons import GUEST, settings
from tests.service.process import Service, until
from vmplan import VM, Controller
from vmplan.drivers.libvirt import open_driver

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time, pytest.mark.timeout(300)]


def deploy(service, vm, host, memory=32):
    """On that host, and free to move."""
    other = "h2" if host == "h1" else "h1"
    until(lambda: service.ask("status")["counts"]["hosts"] == 2)
    service.host("cordon", other)
    service.tell("request", vm, "--cpu", 1, "--memory", memory)
    until(lambda: service.where(vm) == ("running", host))
    service.host("undrain", other)


def ends(service, operation):
    history = service.ask("history")
    return [(r["state"], r["sends"]) for r in history if r["action"]["operation"] == operation]


async def test_a_drain_moves_found_and_deployed_guests_without_stopping_them(hosts, tmp_path):
    h1, h2 = hosts
    h1.ready().defineXML(GUEST.format("<name>found</name>", "")).create()
    async with (
        open_driver(settings(hosts), tmp_path) as driver,
        Controller.open(tmp_path / "state.db", driver, tick=0.05) as controller,
        asyncio.TaskGroup() as tasks,
    ):
        watch = tasks.create_task(driver.watch(controller))
        while controller.status().counts["hosts"] < 2 or controller.vm("found") is None:
            await asyncio.sleep(0.05)
        assert controller.host("h1").allocated == {"cpu": 1, "memory": 32}
        assert controller.host("h1").capacity["memory"] == h1.ready().getInfo()[1]
        await controller.cordon("h2")
        await controller.request([VM("a", {"cpu": 1, "memory": 32})])
        await controller.idle()
        assert h1.domains() == {"found": "running", "a": "running"}
        await controller.undrain("h2")
        await controller.drain("h1")
        await controller.idle()
        assert [record.state for record in await controller.history()] == ["done"] * 3
        watch.cancel()
    assert (h1.domains(), h2.domains()) == ({}, {"found": "running", "a": "running"})
    moved = h2.ready().lookupByName("a")
    assert (moved.state()[1], moved.isPersistent()) == (2, True)  # VIR_DOMAIN_RUNNING_MIGRATED
    before = h2.ticks("a")
    until(lambda: h2.ticks("a") != before)


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_migration_outlives_the_controller_and_is_adopted(hosts, service, how):
    h1, h2 = hosts
    with service(migration_bandwidth=1) as running:
        deploy(running, "heavy", "h1", memory=128)
        running.host("drain", "h1")
        until(lambda: h1.migrating("heavy"))
        assert getattr(running, how)() in (0, None)
        running.start()
        assert "actions in flight: 1" in running.log()
        until(lambda: running.log().count("connected to") >= 4)
        assert h1.migrating("heavy")
        h1.hurry("heavy")
        until(lambda: running.where("heavy") == ("running", "h2"))
        assert ends(running, "migrate") == [("done", 1)]
    until(lambda: (h1.domains(), h2.domains()) == ({}, {"heavy": "running"}))


def test_a_daemon_killed_mid_call_shows_and_its_guest_ends_up_on_one_host(hosts, service):
    h1, h2 = hosts
    with service(migration_bandwidth=1) as running:
        deploy(running, "heavy", "h1", memory=128)
        guest = h1.guests()
        running.host("drain", "h1")
        until(lambda: h1.migrating("heavy"))
        running.host("undrain", "h1")
        running.tell("pause")
        h1.kill()
        until(lambda: running.shows("cannot reach h1") and "is unknown" in running.log())
        assert running.where("heavy")[1] == "h1"
        assert ends(running, "migrate") == []
        h1.ready()
        until(lambda: not running.ask("status")["counts"]["actions_applying"])
        until(lambda: not running.shows("cannot reach h1"))
        assert h1.guests() == guest
        until(lambda: (h1.domains(), h2.domains()) == ({"heavy": "running"}, {}))
        running.host("drain", "h1")
        running.tell("resume")
        until(lambda: h1.migrating("heavy"))
        h1.hurry("heavy")
        until(lambda: running.where("heavy") == ("running", "h2"))
    until(lambda: (h1.domains(), h2.domains()) == ({}, {"heavy": "running"}))


def test_a_hung_host_holds_up_neither_another_nor_the_stop(hosts, service):
    h1, h2 = hosts
    with service(timeout=10_000) as running:
        deploy(running, "a", "h1")
        h1.freeze()
        running.tell("release", "a")
        running.tell("request", "b", "--cpu", 1, "--memory", 32, "--pin", "h2")
        until(lambda: running.where("b") == ("running", "h2"))
        assert running.where("a") == ("running", "h1")
        assert running.stop() == 0
        h1.ready()
        running.start()
        # If the hang outlasts the connection's pings, a first try fails.
        until(lambda: "done" in dict(ends(running, "terminate")))
    assert (h1.domains(), h2.domains()) == ({}, {"b": "running"})


def test_a_lost_hosts_guest_starts_elsewhere_only_once_it_is_fenced(hosts, service):
    h1, h2 = hosts
    with service() as running:
        deploy(running, "a", "h1")
        h1.power_cut()
        until(lambda: running.shows("cannot reach h1"))
        assert (running.where("a"), h2.domains()) == (("running", "h1"), {})
        running.host("fence", "h1")
        until(lambda: running.where("a") == ("running", "h2"))
        # A daemon that starts takes a moment to find that a guest is dead.
        until(lambda: h1.domains() == {})
        until(lambda: not running.shows("cannot reach h1"))
        assert running.where("a") == ("running", "h2")
        running.tell("release", "a")
        until(lambda: ends(running, "terminate"))
        assert (h1.domains(), h2.domains()) == ({}, {})


def test_the_copy_on_a_host_that_was_fenced_in_error_is_paused_and_shown(hosts, service):
    h1, h2 = hosts
    with service() as running:
        deploy(running, "a", "h1")
        h1.kill()
        until(lambda: running.shows("cannot reach h1"))
        running.host("fence", "h1")
        until(lambda: running.where("a") == ("running", "h2"))
        h1.ready()
        until(lambda: running.shows("a runs on h2, so its copy on h1 is paused"))
        assert (h1.domains(), h2.domains()) == ({"a": "paused"}, {"a": "running"})
        assert running.where("a") == ("running", "h2")
        h1.clear()
        until(lambda: not running.shows("its copy on h1"))


def test_the_example_domain_runs_on_a_real_host_and_on_the_test_hypervisor(hosts, tmp_path):
    tiny = (Path(__file__).parents[3] / "plans/service/domains/tiny.xml").read_text()
    (tmp_path / "domains/tiny.xml").write_text(tiny)
    trial = tiny.replace('type="qemu"', 'type="test"').replace("tiny", "trial")
    (tmp_path / "domains/trial.xml").write_text(trial)
    both = [
        hosts[0].settings(),
        {"id": "t", "uri": "test:///default", "resources": {"memory": 16384}},
    ]
    with Service(tmp_path, {"name": "libvirt", "hosts": both}) as running:
        for vm, host in ("tiny", "h1"), ("trial", "t"):
            running.tell("request", vm, "--cpu", 1, "--memory", 32, "--pin", host)
        until(lambda: [running.where(vm)[0] for vm in ("tiny", "trial")] == ["running"] * 2)
        running.tell("release", "trial")
        until(lambda: ends(running, "terminate") == [("done", 1)])
    assert hosts[0].domains() == {"tiny": "running"}


def test_changes_made_by_hand_are_followed_and_a_request_too_small_is_told(hosts, service):
    h1, _ = hosts
    with service() as running:
        deploy(running, "a", "h1")
        os.kill(h1.guests()["a"], signal.SIGKILL)
        until(lambda: running.where("a") == ("off", "h1"))
        h1.clear()
        until(lambda: not running.ask("status")["counts"]["vms_off"])
        running.tell("request", "b", "--memory", 16)
        until(lambda: running.shows("b.xml has memory 32, but the request 16"))


def test_a_pin_moves_a_found_guest_and_outlasts_a_restart_and_its_inventory(hosts, service):
    h1, h2 = hosts
    h1.ready().defineXML(GUEST.format("<name>found</name>", "")).create()
    with service() as running:
        until(lambda: len(running.ask("hosts")) == 2 and running.ask("vms"))
        running.tell("set", "found", "--pin", "h2")
        until(lambda: running.where("found") == ("running", "h2"))
        running.stop()
        h2.ready().lookupByName("found").destroy()
        running.start()
        until(lambda: running.where("found") == ("off", "h2"))
        assert running.ask("vms", "found")[0]["rules"] == {"pin": "h2"}
        running.tell("start", "found")
        until(lambda: h2.domains() == {"found": "running"})


def test_a_request_that_is_too_small_for_its_xml_is_corrected_by_a_resize(hosts, service):
    with service() as running:
        running.tell("request", "a", "--cpu", 1, "--memory", "32MB")
        until(lambda: running.where("a")[0] == "parked")
        assert running.shows("the request with `vmplan resize`")
        assert running.ask("resize", "a", "--memory", "32M", "--wait", 90)["message"] == (
            "a is recorded with 1 cpu, 32 MiB memory; "
            "a domain is deployed at the size that its XML gives; it is parked until `vmplan retry`"
        )
        running.tell("retry", "a")
        until(lambda: running.where("a")[0] == "running")


def test_a_size_in_decimal_units_matches_the_same_size_in_the_xml(hosts, service, tmp_path):
    guest = GUEST.format("", "").replace("'MiB'", "'MB'").replace("<vcpu>1", "<vcpu current='1'>2")
    (tmp_path / "domains/a.xml").write_text(guest)
    with service() as running:
        deploy(running, "a", "h1", memory="32MB")
        assert running.ask("hosts", "h1")["allocated"] == {"cpu": 1, "memory": 31}
        running.tell("resize", "a", "--cpu", 2, "--memory", "32MB")
        assert until(lambda: ends(running, "resize")) == [("done", 1)]
        until(lambda: running.ask("hosts", "h1")["allocated"] == {"cpu": 2, "memory": 31})
