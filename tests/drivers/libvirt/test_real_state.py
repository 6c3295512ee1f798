"""Guests with every kind of state go through `vmplan run`, and keep it or stay where they are."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.console.cloud import vmplan
from tests.drivers.libvirt.guests import file_disk
from tests.service.process import until
from tests.test_docs import blocks, page, section

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time, pytest.mark.timeout(600)]

KINDS = "local", "copied", "network", "uefi", "tpm", "saved", "snapshot"
LOCAL_STATE = {
    "local": "its disk hda",
    "copied": "its disk hda",
    "uefi": "its NVRAM",
    "tpm": "its TPM",
    "snapshot": "its snapshots",
}
BLOCKERS = {
    "running": {"local": "its disk hda", "snapshot": "its snapshots"},
    "off": {**LOCAL_STATE, "saved": "its managed save"},
}


@pytest.fixture(params=["running", "off"])
def state(request):
    return request.param


@pytest.fixture
def mobility(guests, service, state):
    """A service that has adopted one guest of each kind on h1. `network` has autostart."""
    for kind in KINDS:
        getattr(guests, kind)().setAutostart(kind == "network")
        if state == "running":
            guests.boot(kind)
    running = service(copy_disks=["cop*"], shared=[str(guests.folder)], interval=1)
    settings = json.loads(running.config.read_text())
    # With this much else on h1, a rebalancing wants every guest on h2.
    settings["driver"]["hosts"][0] |= {"resources": {"cpu": 32}, "occupied": {"cpu": 25}}
    settings["driver"]["hosts"][1] |= {"resources": {"cpu": 32}}
    running.config.write_text(json.dumps(settings))
    with running:
        adopted(running, state, *KINDS)
        yield running


def adopted(service, state, *names):
    until(lambda: service.ask("status")["counts"]["hosts"] == 2)
    until(lambda: all(service.where(name) == (state, "h1") for name in names))


def assert_named(blockers, expected):
    reasons = {blocker["vm"]: blocker["reason"] for blocker in blockers}
    assert reasons.keys() == expected.keys()
    for name, cause in expected.items():
        assert cause in reasons[name]


def preview(service):
    return service.ask("drain", "h1", "--dry-run")


def assert_homes(guests, service, state, moved):
    h1, h2 = guests.hosts
    until(lambda: all(service.where(name) == (state, "h2") for name in moved), 240)
    assert h1.domains() == dict.fromkeys(set(KINDS) - moved, state)
    assert h2.domains() == dict.fromkeys(moved, state)
    assert {record["state"] for record in service.ask("history")} <= {"done"}
    assert guests.host_of("network").ready().lookupByName("network").autostart()


def test_a_drain_moves_each_guest_whole_or_names_it_in_the_preview(guests, mobility, state):
    assert_named(preview(mobility)["blockers"], BLOCKERS[state])
    mobility.host("drain", "h1")
    assert_homes(guests, mobility, state, set(KINDS) - BLOCKERS[state].keys())
    until(lambda: mobility.ask("hosts", "h1")["drain"]["progress"] == "blocked")
    assert_named(mobility.ask("hosts", "h1")["drain"]["blockers"], BLOCKERS[state])
    mobility.stop()
    guests.assert_whole()


def test_a_rebalancing_moves_only_whole_guests_and_copies_no_disk(guests, mobility, state):
    planned = mobility.ask("rebalance", "default", "--wait", 90)["accepted"]
    moved = {"network", "uefi", "tpm", "saved"} if state == "running" else set()
    assert len(planned) == len(moved)
    assert_homes(guests, mobility, state, moved)
    guests.assert_whole()


def test_after_a_fence_a_guest_starts_with_its_state_or_waits_for_it(guests, mobility, state):
    h1, h2 = guests.hosts
    waiting = LOCAL_STATE if state == "running" else BLOCKERS["off"]
    restarted = set(KINDS) - waiting.keys()
    h1.power_cut()
    until(lambda: mobility.shows("cannot reach h1"))
    mobility.host("fence", "h1")
    if state == "off":
        until(lambda: all(mobility.where(name)[0] == "parked" for name in KINDS))
        mobility.tell("retry", *KINDS)
    else:
        del guests.expected["saved"]["memory"]
    until(lambda: all(mobility.where(name) == ("running", "h2") for name in restarted))
    assert h2.domains() == dict.fromkeys(restarted, "running")
    assert h2.ready().lookupByName("network").autostart()
    for name, cause in waiting.items():
        assert mobility.where(name) == ("waiting", None)
        assert cause in json.dumps(mobility.ask("explain", name))

    until(lambda: h1.domains() == dict.fromkeys(waiting, "off"))
    mobility.host("undrain", "h1")
    until(lambda: all(mobility.where(name) == ("running", "h1") for name in waiting), 240)
    guests.assert_whole()


def test_a_released_guest_can_be_defined_again_with_all_its_state(guests, mobility, state):
    [(steps, _)] = blocks(section(page("libvirt.md"), "Getting a released domain back"), "sh")
    h1, _ = guests.hosts
    mobility.tell("release", *KINDS)
    if state == "off":
        until(lambda: "its managed save would be lost" in json.dumps(mobility.ask("history")), 240)
        h1.ready().lookupByName("saved").managedSaveRemove()
        mobility.tell("retry", "saved")

    def done():
        return [record for record in mobility.ask("history") if record["state"] == "done"]

    until(lambda: len(done()) == len(KINDS), 240)
    mobility.stop()
    assert h1.domains() == {}
    for record in done():
        name, detail = record["action"]["vm"], record["detail"]
        assert ("forced off" in detail) == (state == "running")
        folder = Path(re.search(r"its definition is kept in (.*)", detail)[1])
        script = f"URI='{h1.uri}'\n{steps.replace(' web', f' {name}')}"
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
        assert h1.ready().lookupByName(name).autostart() == (name == "network")
    assert h1.ready().lookupByName("snapshot").snapshotCurrent().getName() == "monday"
    del guests.expected["saved"]["memory"]
    guests.assert_whole()


def test_a_restart_has_the_disk_and_password_that_were_added_by_hand(guests, service):
    import libvirt

    h1, h2 = guests.hosts
    domain = guests.filed()
    guests.boot("filed")
    (guests.folder / "late.img").write_bytes(bytes(2**20))
    with service(shared=[str(guests.folder)]) as running:
        adopted(running, "running", "filed")
        (running.folder / "domains/filed.xml").write_text(domain.XMLDesc())
        guests.attach(domain, guests.network_disk(guests.folder / "late.img", "hdb"))
        text = domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
        vnc = "<graphics type='vnc' passwd='hunter2'><listen type='socket'/></graphics></devices>"
        h1.ready().defineXML(text.replace("</devices>", vnc).replace("32768", "49152"))
        until(lambda: running.ask("hosts", "h1")["allocated"]["memory"] == 48)
        running.kill()
        h1.power_cut()
        running.start()
        running.host("fence", "h1")
        until(lambda: running.where("filed") == ("running", "h2"))
        shown = running.log() + json.dumps([running.ask(c) for c in ("status", "history")])
    text = h2.ready().lookupByName("filed").XMLDesc(libvirt.VIR_DOMAIN_XML_SECURE)
    assert ("late.sock" in text, "hunter2" in text, "hunter2" in shown) == (True, True, False)
    guests.assert_whole()


def test_a_stopped_guest_does_not_follow_a_path_that_is_wrongly_called_shared(guests, service):
    h1, h2 = guests.hosts
    guests.local("missing")
    guests.local("resized")
    (h2.folder / "local/missing.img").unlink()
    (h2.folder / "local/resized.img").write_bytes(bytes(2**21))
    guests.filed()
    with service(shared=["/"]) as running:
        adopted(running, "off", *guests.expected)
        running.host("drain", "h1")
        until(lambda: len({r["action"]["vm"] for r in running.ask("history")}) == 3)
        running.host("undrain", "h1")
        until(lambda: not running.ask("status")["counts"]["actions_applying"])
        assert "has another size on h2" in json.dumps(running.ask("history"))
    assert (h1.domains().keys(), h2.domains().keys()) == ({"missing", "resized"}, {"filed"})
    guests.assert_whole()


@pytest.mark.parametrize(
    ("state", "listed"), [("running", True), ("running", False), ("off", True)]
)
def test_a_shared_tpm_outlasts_a_migration_however_it_ends(guests, service, state, listed):
    """Before 0.8, swtpm locks its folder and the live migration fails. That is the harder case."""
    guests.tpm(shared=True)
    if state == "running":
        guests.boot("tpm")
    with service(shared=["/var/lib/libvirt/swtpm"] if listed else []) as running:
        adopted(running, state, "tpm")
        running.host("drain", "h1")
        until(lambda: running.ask("history"), 240)
        running.host("undrain", "h1")
        until(lambda: not running.ask("status")["counts"]["actions_applying"], 240)
        assert state == "running" or running.where("tpm") == ("off", "h2")
    assert sum(len(host.domains()) for host in guests.hosts) == 1
    guests.assert_whole()


def test_a_guest_that_returns_replaces_the_tpm_state_that_it_left(guests, service):
    guests.tpm()
    guests.boot("tpm")
    with service() as running:
        adopted(running, "running", "tpm")
        running.tell("move", "tpm")
        until(lambda: running.where("tpm") == ("running", "h2"), 240)
        guests.replace_tpm(guests.hosts[0])
        until(lambda: running.ask("drain", "h2", "--dry-run")["blockers"] == [])
        running.tell("move", "tpm")
        until(lambda: running.where("tpm") == ("running", "h1"), 240)
    assert guests.hosts[1].domains() == {}
    guests.assert_whole()


def test_a_start_that_fails_leaves_the_tpm_of_a_released_guest(guests, service):
    h1, _ = guests.hosts
    text = guests.tpm().XMLDesc()
    broken = text.replace("</devices>", file_disk("/nonexistent/disk.img") + "</devices>")
    with service() as running:
        adopted(running, "off", "tpm")
        running.tell("release", "tpm")
        until(lambda: running.ask("history"))
        (running.folder / "domains/tpm.xml").write_text(broken)
        running.tell("request", "tpm", "--cpu", 1, "--memory", 32, "--pin", "h1")
        until(lambda: running.ask("history")[0]["state"] == "error")
        running.tell("pause")
        until(lambda: not running.ask("status")["counts"]["actions_applying"])
    assert h1.domains() == {}
    h1.ready().defineXML(text)
    guests.assert_whole()


def test_a_drain_that_is_followed_fails_while_an_excluded_guest_runs(guests, service):
    guests.network("router").create()
    with service(exclude=["rout*"]) as running:
        until(lambda: vmplan("hosts", "h1", "--db", running.database).exit_code == 0)
        assert running.ask("hosts", "h1")["occupied"]["memory"] == 32
        result = vmplan("drain", "h1", "--follow", "--db", running.database)
        assert (result.exit_code, "the settings exclude it" in result.output) == (1, True)
