"""Migrations and starts on real hosts are watched and aborted, also after a restart."""

import asyncio
import re

import pytest

from tests.drivers.libvirt.daemons import settings
from tests.drivers.libvirt.test_real_disks import copying
from tests.drivers.libvirt.test_real_driver import do, numbered
from tests.drivers.libvirt.test_real_service import deploy, ends
from tests.service.process import until
from vmplan import Action, ActionFailed, Outcome
from vmplan.drivers.libvirt import open_driver

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time, pytest.mark.timeout(300)]


def in_flight(service, vm):
    [record] = service.ask("explain", vm)["actions"]
    return record


def assert_stayed(hosts, name, process):
    h1, h2 = hosts
    assert (h1.domains(), h2.domains()) == ({name: "running"}, {})
    assert (h1.guests(), h2.guests()) == (process, {})
    before = h1.ticks(name)
    until(lambda: h1.ticks(name) != before)


@pytest.mark.parametrize("restart", [False, True])
def test_a_slow_migration_shows_its_progress_outlasts_its_timeout_and_is_aborted(
    hosts, service, restart
):
    h1, _ = hosts
    running = service(migration_bandwidth=1)
    running.configure(limits={"timeouts": {"migrate": 2}})
    with running:
        deploy(running, "heavy", "h1", memory=128)
        process = h1.guests()
        running.host("drain", "h1")
        until(lambda: h1.migrating("heavy"))
        running.host("undrain", "h1")
        if restart:
            running.kill()
            running.start()
        until(
            lambda: re.match(r"\d+% of 1\d\d MiB copied$", in_flight(running, "heavy")["progress"])
        )
        until(lambda: running.ask("status")["counts"]["overdue"])
        assert in_flight(running, "heavy")["state"] == "applying"
        running.tell("abort", in_flight(running, "heavy")["action"]["id"])
        until(lambda: ends(running, "migrate"))
        assert running.ask("history")[0]["detail"].startswith("aborted")
        assert running.where("heavy") == ("running", "h1")
        assert_stayed(hosts, "heavy", process)


@pytest.mark.parametrize("stage", ["checking", "calling", "arriving", "copying"])
async def test_a_migration_is_aborted_at_any_stage(hosts, tmp_path, stage):
    h1, h2 = hosts
    async with open_driver(settings(hosts, migration_bandwidth=1), tmp_path) as driver:
        await do(driver, Action.deploy("heavy", host="h1"))
        process, move = h1.guests(), numbered(Action.migrate("heavy", source="h1", host="h2"))
        reached = {
            "checking": lambda: True,
            "calling": lambda: driver._context.changes,
            "arriving": h2.guests,
            "copying": lambda: h1.migrating("heavy"),
        }[stage]
        call = asyncio.create_task(driver.apply(move))
        await asyncio.sleep(0)
        while not reached():
            await asyncio.sleep(0.001)
        assert await driver.probe(move) is Outcome.RUNNING
        await driver.abort(move)
        with pytest.raises(ActionFailed, match="was stopped"):
            await call
        assert await driver.probe(move) is Outcome.ABSENT
    assert_stayed(hosts, "heavy", process)


def test_a_disk_copy_that_is_aborted_after_a_restart_can_be_made_again(guests, service):
    h1, h2 = guests.hosts
    with copying(guests, service) as running:
        running.kill()
        running.configure(window={"retry": 1})  # The pause before an aborted move is tried again.
        running.start()
        running.tell("abort", in_flight(running, "copied")["action"]["id"])
        until(lambda: running.ask("history"))
        assert (h1.domains(), h2.domains()) == ({"copied": "running"}, {})
    with service(copy_disks=["copied"]) as running:
        running.host("drain", "h1")
        until(lambda: running.where("copied") == ("running", "h2"))
    guests.assert_whole()


@pytest.mark.parametrize("restart", [False, True])
def test_releasing_a_vm_whose_start_hangs_leaves_nothing(hosts, service, restart):
    h1, _ = hosts
    with service() as running:
        running.tell("request", "stalled", "--cpu", 1, "--memory", 128, "--pin", "h1")
        until(h1.guests)
        if restart:
            running.kill()
            running.start()
        running.tell("release", "stalled")
        until(lambda: ends(running, "deploy"))
        until(lambda: running.where("stalled")[0] == "gone")
        assert (h1.domains(), h1.guests()) == ({}, {})
        assert [record["detail"][:7] for record in running.ask("history")] == ["aborted"]


async def test_a_backup_is_neither_taken_for_the_migration_nor_aborted(guests, tmp_path):
    domain = guests.filed()
    domain.create()
    server = f"<server transport='unix' socket='{guests.folder}/backup'/>"
    disk = f"<disk name='hda' type='file'><scratch file='{guests.folder}/scratch'/></disk>"
    backup = f"<domainbackup mode='pull'>{server}<disks>{disk}</disks></domainbackup>"
    domain.backupBegin(backup, None)
    move = numbered(Action.migrate("filed", source="h1", host="h2"))
    async with open_driver(settings(guests.hosts), tmp_path) as driver:
        assert await driver.probe(move) is Outcome.ABSENT
        with pytest.raises(ActionFailed, match="another job") as raised:
            await driver.apply(move)
        await driver.abort(move)
    assert raised.value.blame == "nobody"
    assert "mode='pull'" in domain.backupGetXMLDesc()
