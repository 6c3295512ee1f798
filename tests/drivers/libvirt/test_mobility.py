"""Which hosts a domain may move to, or restart on."""

import attrs
import pytest

from tests.drivers.libvirt.guests import file_disk
from tests.drivers.libvirt.samples import HOSTS, domain, host_info, settings
from vmplan import InputError
from vmplan.drivers.libvirt.images import Volume
from vmplan.drivers.libvirt.mobility import Mobility
from vmplan.drivers.libvirt.old_copies import OldCopy
from vmplan.drivers.libvirt.storage import read_pool
from vmplan.drivers.libvirt.stored import MigrationRefusal, StoredDomain

RBD = "<disk type='network'><source protocol='rbd' name='p/a'/>{}</disk>"
BACKING = "<backingStore type='file'><source file='/base.img'/></backingStore>"
VOLUME = "<disk type='volume'><source pool='vms' volume='a'/><target dev='vda'/></disk>"
TPM = "<tpm><backend type='emulator'/></tpm>"
QEMU = "<q:commandline xmlns:q='qemu'><q:arg value='-drive'/></q:commandline>"
LUN = "<disk type='block'><source dev='/dev/disk/by-path/ip-san:3260-iscsi-{}-lun-1'/></disk>"


def pool(kind, source="", name="vms", path="/vms"):
    target = f"<target><path>{path}</path></target>"
    return read_pool(
        f"<pool type='{kind}'><name>{name}</name><source>{source}</source>{target}</pool>"
    )


def nfs(server="nas", **more):
    return pool("netfs", f"<host name='{server}'/><dir path='/export'/>", **more)


def mobility_of(guest, pools=None, others=None, **more):
    domains = {"h1": [guest], **(others or {})}
    infos = {h: host_info(*domains.get(h, []), pools=(pools or {}).get(h, [])) for h in HOSTS}
    return Mobility(settings(**more), infos)


def reach(guest, pools=None, others=None, **more):
    """The other hosts that it can move to, and those that it can restart on once h1 is lost."""
    facts = mobility_of(guest, pools, others, **more).facts("h1", guest)
    later = {
        h: host_info(*(others or {}).get(h, []), pools=(pools or {}).get(h, [])) for h in HOSTS[1:]
    }
    restart = Mobility(settings(**more), later).restart_facts("a", StoredDomain.of(facts))
    assert bool(facts.immovable) == (facts.hosts == ("h1",))
    return tuple(" ".join(h for h in each.hosts or HOSTS if h != "h1") for each in (facts, restart))


ANY, NONE, LIVE = ("h2 h3", "h2 h3"), ("", ""), ("h2 h3", "")


@pytest.mark.parametrize(
    ("parts", "running"),
    [
        ({}, ANY),
        ({"devices": RBD.format("")}, ANY),
        ({"devices": "<disk device='cdrom'><target dev='hdc'/><readonly/></disk>"}, ANY),
        ({"body": "<os firmware='efi'><loader stateless='yes'/></os>"}, ANY),
        ({"body": "<os><nvram type='network'><source protocol='iscsi'/></nvram></os>"}, ANY),
        ({"body": "<os firmware='efi'/>"}, LIVE),
        ({"body": "<os><loader type='pflash'>/c.fd</loader><nvram>/v.fd</nvram></os>"}, LIVE),
        ({"devices": TPM}, LIVE),
        ({"devices": file_disk("/a.img")}, NONE),
        ({"devices": VOLUME}, NONE),
        ({"devices": RBD.format(BACKING)}, NONE),
        ({"devices": "<disk type='nvme'><source type='pci'/></disk>"}, NONE),
        ({"devices": "<tpm><backend type='passthrough'/></tpm>"}, NONE),
        ({"devices": "<hostdev><source/></hostdev>"}, NONE),
        ({"devices": "<filesystem><source dir='/srv'/></filesystem>"}, NONE),
        ({"devices": "<memory><source><path>/dev/dax</path></source></memory>"}, NONE),
        ({"body": "<os><kernel>/vmlinuz</kernel></os>"}, NONE),
        ({"body": QEMU}, NONE),
        ({"extras": ("snapshots",)}, NONE),
        ({"definition": None, "fault": "it is too deep"}, NONE),
    ],
)
def test_a_domain_goes_only_where_all_its_state_will_be(parts, running):
    assert reach(domain(**parts)) == running
    for phase in "off", "paused":
        assert reach(domain(phase=phase, **parts)) == (NONE if running == LIVE else running)


@pytest.mark.parametrize(
    ("path", "shared"),
    [("/vms/a.img", True), ("/vms2/a.img", False), ("/vms/../a.img", False), ("vms/a.img", False)],
)
def test_the_setting_shared_covers_what_is_under_its_paths(path, shared):
    assert reach(domain(devices=file_disk(path)), shared=["/vms/"]) == (ANY if shared else NONE)


def test_a_hosts_own_shared_paths_join_it_only_to_the_hosts_that_list_them():
    guest = domain(devices=file_disk("/vms/a.img"))
    assert reach(guest, h1=["/vms"], h3=["/vms"]) == ("h3", "h3")
    assert reach(guest, h2=["/vms"], h3=["/vms"]) == NONE


@pytest.mark.parametrize("disk", [file_disk("/vms/a.img"), VOLUME], ids=["file", "volume"])
def test_a_pool_is_shared_by_the_hosts_that_have_it_from_one_server(disk):
    guest = domain(devices=disk)
    assert reach(guest, {"h1": [nfs()], "h2": [nfs()], "h3": [nfs("other")]}) == ("h2", "h2")
    assert reach(guest, {"h1": [nfs()], "h2": [nfs(name="x", path="/x")]}) == NONE
    folders = {host: [pool("dir")] for host in HOSTS}
    assert (reach(guest, folders), reach(guest, folders, shared=["/vms"])) == (NONE, ANY)


def test_an_iscsi_pool_covers_only_its_own_targets_devices():
    san = pool("iscsi", "<host name='san'/><device path='iqn.a'/>", path="/dev/disk/by-path")
    pools = {"h1": [san], "h2": [san]}
    assert reach(domain(devices=LUN.format("iqn.a")), pools) == ("h2", "h2")
    assert reach(domain(devices=LUN.format("iqn.b")), pools) == NONE


def test_what_is_only_plugged_in_or_only_defined_holds_a_migration_back():
    disk, tpm = domain(devices=file_disk("/a.img")), domain(devices=TPM)
    assert reach(domain(live_parts=disk.live_parts)) == ("", "h2 h3")
    assert reach(attrs.evolve(disk, live_parts=()), copy_disks=["a"]) == NONE
    assert reach(attrs.evolve(tpm, live_parts=())) == NONE


def test_a_stopped_domain_is_held_by_its_backing_chain_or_by_not_knowing_it():
    disk = file_disk("/vms/a.img", form="qcow2")
    mobility = Mobility(settings(shared=["/vms"]), {})

    def why(backing, before=None, disk=disk):
        facts = mobility.facts("h1", domain(phase="off", devices=disk, backing=backing), before)
        assert mobility.restart_facts("a", StoredDomain.of(facts)).hosts == facts.hosts
        return facts.immovable

    assert "cannot tell whether /vms/a.img has a backing file" in why({})
    assert "cannot tell whether /vms/b has" in why({"/vms/a.img": "/vms/b"})
    assert "(/c) is local" in why({"/vms/a.img": "/vms/b", "/vms/b": "/c", "/c": ""})
    assert why({"/vms/a.img": "/vms/b", "/vms/b": "/vms/a.img"}) == ""
    assert why({}, disk=disk.replace("</disk>", "<backingStore/></disk>")) == ""

    live = domain(devices=disk.replace("</disk>", f"{BACKING}</disk>"))
    ran = mobility.stored(
        "h1", domain(devices=disk, live_parts=live.live_parts, backing=live.backing)
    )
    assert "/base.img" in why({}, ran)
    assert why({"/vms/a.img": ""}, ran) == why({}, ran, file_disk("/vms/other")) == ""


def test_a_disk_that_is_only_plugged_in_decides_where_a_domain_restarts():
    for path, hosts in ("/a.img", NONE), ("/vms/a.img", ANY):
        disk = file_disk(path)
        guest = domain(live_parts=domain(devices=disk).live_parts, plugged=(disk,))
        assert reach(guest, shared=["/vms"]) == hosts


def test_only_the_local_disks_of_a_chosen_domain_are_copied_and_only_while_it_runs():
    disks = file_disk("/a.img") + file_disk("/vms/b.img", "hdb") + RBD.format("")
    guest, chosen = domain(devices=disks), {"copy_disks": ["a*"], "shared": ["/vms"]}
    mobility = mobility_of(guest, **chosen)
    assert [part.device for part in mobility.copied("h1", guest)] == ["hda"]
    assert not mobility.facts("h1", guest).rebalance
    assert reach(guest, {host: [pool("dir", path="/")] for host in HOSTS}, **chosen) == LIVE
    assert reach(domain(phase="off", devices=disks), **chosen) == NONE
    assert reach(guest, copy_disks=["b"], migration_flags=["non_shared_disk"]) == NONE


def test_a_copy_overwrites_neither_another_domains_disk_nor_shared_storage():
    disk = file_disk("/vms/a")
    guest, pools = domain(devices=disk), {host: [pool("dir")] for host in HOSTS}
    overlay = domain("b", "off", backing={"/b.qcow2": "/vms/a"})
    for user in domain("b", devices=disk), domain("b", devices=VOLUME), overlay:
        assert reach(guest, pools, {"h2": [user]}, copy_disks=["a"])[0] == "h3"
    assert reach(guest, pools | {"h3": [nfs()]}, copy_disks=["a"])[0] == "h2"
    assert reach(guest, pools | {"h3": []}, copy_disks=["a"])[0] == "h2"
    uefi = "<os><nvram>/vars.fd</nvram></os>"
    assert reach(domain(body=uefi), others={"h2": [domain("b", body=uefi)]})[0] == "h3"


OWN = OldCopy(domain().uuid, written="1")
UNTOLD = domain("b", "off", devices=file_disk("/b", form="qcow2"))


@pytest.mark.parametrize(
    ("volume", "old", "others", "harmless"),
    [
        (Volume(exists=False), None, [], True),
        (Volume(blank=True), None, [], True),
        (Volume(written="1"), OWN, [], True),
        (None, OWN, [], False),
        (Volume(written="1"), None, [], False),
        (Volume(written="2"), OWN, [], False),
        (Volume(), attrs.evolve(OWN, written=""), [], False),
        (Volume(written="1"), attrs.evolve(OWN, uuid="another"), [], False),
        (Volume(written="1"), attrs.evolve(OWN, lent=True), [], False),
        (Volume(written="1"), OWN, [UNTOLD], False),
    ],
)
def test_a_copy_goes_only_where_nothing_can_be_lost(volume, old, others, harmless):
    infos = {"h2": host_info(*others, pools=[pool("dir")], volumes={"/vms/a": volume})}
    mobility = Mobility(settings(copy_disks=["a"]), infos, {("h2", "/vms/a"): old} if old else {})
    facts = mobility.facts("h1", domain(devices=file_disk("/vms/a")))
    assert (facts.hosts is None, "/vms/a" in facts.reason) == (harmless, not harmless)


def test_a_host_with_a_namesake_or_a_stopped_copy_is_avoided():
    stale = domain(phase="off", extras=("managed save",))
    assert reach(domain(), others={"h2": [stale], "h3": [domain(phase="off")]}) == ("", "h3")
    assert reach(domain(), others={"h3": [domain(phase="off", owner="b")]}) == ("h2", "h2")


def test_a_refusal_stands_until_the_domain_or_a_host_changes():
    guest = domain()
    mobility = mobility_of(guest)
    refusals = {"h2": MigrationRefusal("no such network", mobility.basis("h1", guest, "h2"))}
    before = attrs.evolve(mobility.stored("h1", guest), refusals=refusals)
    facts = mobility.facts("h1", guest, before)
    assert (facts.hosts, facts.reason) == (("h1", "h3"), "no such network")
    assert mobility_of(guest, {"h3": [nfs()]}).facts("h1", guest, StoredDomain.of(facts)) == facts
    assert mobility_of(guest, {"h2": [nfs()]}).facts("h1", guest, before).hosts is None
    for changed in domain(phase="off"), domain(body="<title>new</title>"):
        assert mobility.facts("h1", changed, before).hosts is None


def test_local_state_is_not_trusted_on_a_host_that_has_lost_the_domain():
    guest = domain(devices=TPM)
    stored, reinstalled = (
        mobility_of(guest).stored("h1", guest),
        Mobility(settings(), {"h1": host_info()}),
    )
    assert mobility_of(guest).restart_facts("a", stored).hosts == ("h1",)
    assert reinstalled.restart_facts("a", stored).hosts == ()
    assert reinstalled.restart_facts("a", attrs.evolve(stored, undefined=True)).hosts == ("h1",)


def test_a_path_that_is_called_shared_after_the_loss_lets_the_domain_restart():
    guest = domain(devices=file_disk("/vms/a.img"))
    stored = mobility_of(guest).stored("h1", guest)
    assert Mobility(settings(shared=["/vms"]), {}).restart_facts("a", stored).hosts is None


def test_a_definition_that_is_too_large_to_store_keeps_the_last_one_and_holds_its_domain():
    small, large = domain(), domain(body="<description>" + "\n" * 600_000 + "</description>")
    mobility = mobility_of(small)
    facts = mobility.facts("h1", large, mobility.stored("h1", small))
    assert "too large" in facts.immovable
    assert StoredDomain.of(facts).xml == small.definition.xml


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"shared": ["vms"]}, r"shared\[0\] must be an absolute path"),
        ({"exclude": ["a["]}, r"exclude\[0\]: 'a\[' is not a valid pattern"),
    ],
)
def test_a_bad_path_or_pattern_is_refused(given, why):
    with pytest.raises(InputError, match=why):
        settings(**given)
