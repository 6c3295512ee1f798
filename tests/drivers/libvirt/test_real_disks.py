"""No move or restart on real hosts overwrites a disk, leaves one out, or boots an old copy."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.drivers.libvirt.daemons import GUEST, LOCAL, hand_over
from tests.drivers.libvirt.guests import file_disk
from tests.drivers.libvirt.test_real_state import adopted, assert_named, preview
from tests.service.process import until

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time, pytest.mark.timeout(300)]


def blocked(service, text):
    return text in json.dumps(preview(service)["blockers"])


def test_a_copy_spares_a_file_on_the_target_and_the_preview_says_so(guests, service):
    _, h2 = guests.hosts
    guests.local().create()
    (theirs := h2.folder / "local/local.img").write_bytes(content := b"theirs" * 2**10)
    with service(copy_disks=["local"]) as running:
        adopted(running, "running", "local")
        until(lambda: blocked(running, "h2 has no active storage pool"))
        h2.add_pool()
        until(lambda: blocked(running, f"would overwrite {LOCAL}/local.img on h2"))
        theirs.unlink()
        until(lambda: not preview(running)["blockers"])
        h2.ready().storagePoolLookupByName("local").refresh()
        # The pool does not list this one until it is refreshed again.
        theirs.write_bytes(content)
        hand_over(theirs)
        running.host("drain", "h1")
        until(lambda: blocked(running, "would overwrite"))
        assert theirs.read_bytes() == content
        theirs.unlink()
        until(lambda: running.where("local") == ("running", "h2"))
    guests.assert_whole()


def test_an_old_copy_is_named_and_may_be_overwritten_but_not_deployed_on(guests, service):
    h1, h2 = guests.hosts
    text = guests.copied().XMLDesc().replace("type='raw'", "type='qcow2'", 1)
    raw = (image := h1.folder / "local/copied.img").rename(guests.folder / "raw")
    subprocess.run(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, image], check=True)
    hand_over(image)
    h1.ready().defineXML(text)
    guests.boot("copied")
    with service(copy_disks=["copied"]) as running:
        adopted(running, "running", "copied")
        for source, target in ("h1", "h2"), ("h2", "h1"):
            running.host("drain", source)
            until(lambda target=target: running.where("copied") == ("running", target))
            running.host("undrain", source)
            assert f"stays on {source}: {LOCAL}/copied.img" in running.ask("history")[0]["detail"]
        (running.folder / "domains/copied.xml").write_text(text)
        running.tell("release", "copied")
        until(lambda: not h1.domains() and not running.ask("status")["counts"]["vms_running"])
        running.kill()
        running.start()
        running.tell("request", "copied", "--cpu", 1, "--pin", "h2")
        until(lambda: "is an old copy" in running.ask("history")[0]["detail"])
        assert h2.domains() == {}
        restored = h2.folder / "local/copied.img"
        restored.write_bytes(image.read_bytes())
        running.tell("retry", "copied")
        until(lambda: running.where("copied") == ("running", "h2"))
    guests.assert_whole()


@contextlib.contextmanager
def copying(guests, service):
    """A service that is in the middle of a slow copy of the guest `copied` from h1 to h2."""
    h1, h2 = guests.hosts
    guests.copied()
    with (h1.folder / "local/copied.img").open("ab") as disk:
        disk.write(b"\1" * 2**26)
    guests.boot("copied")
    with service(copy_disks=["copied"], migration_bandwidth=1) as running:
        adopted(running, "running", "copied")
        running.host("drain", "h1")
        partial = h2.folder / "local/copied.img"
        until(lambda: partial.exists() and partial.stat().st_blocks and h1.migrating("copied"))
        running.host("undrain", "h1")
        yield running


def test_a_copy_that_was_aborted_does_not_stand_in_the_way_of_the_next(guests, service):
    h1, _ = guests.hosts
    with copying(guests, service) as running:
        h1.ready().lookupByName("copied").abortJob()
        until(lambda: running.ask("history"))
        running.host("drain", "h1")
        until(lambda: h1.migrating("copied"))
        assert [record["state"] for record in running.ask("history")] == ["error"]


def test_a_guest_that_was_never_seen_running_does_not_leave_its_backing_file(guests, service):
    h1, h2 = guests.hosts
    guests.overlay("tied", LOCAL)
    guests.overlay("free", guests.folder)
    with service(shared=[str(guests.folder)]) as running:
        adopted(running, "off", "tied", "free")
        assert_named(preview(running)["blockers"], dict.fromkeys(guests.expected, "start it once"))
        running.host("drain", "h1")
        h1.add_pool(guests.folder)
        until(lambda: running.where("free") == ("off", "h2"))
        assert_named(preview(running)["blockers"], {"tied": f"({LOCAL}/tied) is local to h1"})
    assert (h1.domains(), h2.domains()) == ({"tied": "off"}, {"free": "off"})
    guests.assert_whole()


def test_a_restart_has_a_disk_that_was_attached_live_or_waits_for_it(guests, service):
    import libvirt

    h1, h2 = guests.hosts
    disks = {"far": guests.folder / "far.data", "near": h1.folder / "local/near.data"}
    for name, path in disks.items():
        path.write_bytes(bytes(2**20))
        hand_over(path)
        text = guests.network(name).XMLDesc().replace("</os>", "</os><features><acpi/></features>")
        (domain := h1.ready().defineXML(text)).create()
        domain.attachDeviceFlags(file_disk(path, "vdb"), libvirt.VIR_DOMAIN_AFFECT_LIVE)
    with service(shared=[str(guests.folder)]) as running:
        adopted(running, "running", *disks)
        h1.power_cut()
        until(lambda: running.shows("cannot reach h1"))
        running.host("fence", "h1")
        until(lambda: running.where("far") == ("running", "h2"))
        assert "near.data) is local to h1" in json.dumps(running.ask("explain", "near"))
        until(lambda: h1.domains() == {"near": "off"})
        running.host("undrain", "h1")
        until(lambda: running.where("near") == ("running", "h1"))
        until(lambda: running.ask("status")["alerts"] == {})
        assert "Domain not found" not in running.log()
    for name, host in ("far", h2), ("near", h1):
        domain = host.ready().lookupByName(name)
        assert f"{name}.data" in domain.XMLDesc()
        assert f"{name}.data" not in domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)


def test_a_change_that_a_restart_missed_is_archived_and_shown(guests, service):
    h1, _ = guests.hosts
    domain = h1.ready().defineXML(GUEST.format("<name>a</name>", ""))
    domain.create()
    with service() as running:
        adopted(running, "running", "a")
        running.kill()
        guests.attach(domain, file_disk("/late.img", "vdb"))
        h1.power_cut()
        running.start()
        running.host("fence", "h1")
        until(lambda: running.where("a") == ("running", "h2"))
        until(lambda: h1.domains() == {})
        alert = until(lambda: running.ask("status")["alerts"].get("libvirt leftovers"))
        kept, note = re.search(r"compare (.*); then delete (.*)", alert).groups()
        assert "/late.img" in Path(kept).read_text()
        Path(note).unlink()
        until(lambda: not running.shows("libvirt leftovers"))


def test_a_move_that_libvirt_refuses_for_good_is_tried_once_and_then_a_blocker(guests, service):
    domain = guests.filed()
    domain.create()
    with service(shared=[str(guests.folder)]) as running:
        adopted(running, "running", "filed")
        running.host("drain", "h1")
        until(lambda: running.ask("history"))
        assert_named(preview(running)["blockers"], {"filed": "Unsafe migration"})
        domain.destroy()
        until(lambda: running.where("filed") == ("off", "h2"))
        assert [record["state"] for record in running.ask("history")] == ["done", "error"]
