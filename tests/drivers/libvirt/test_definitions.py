import re
from xml.etree.ElementTree import fromstring

import pytest

from vmplan import VM, Action, InputError, Operation
from vmplan.drivers.libvirt.definitions import complete, find, with_persistent_tpm

BODY = "<memory unit='GiB'>2</memory><vcpu>4</vcpu>"


def read(folder, text, vm="web", encoding="utf-8"):
    (folder / f"{vm}.xml").write_text(text, encoding=encoding)
    return find(folder, Action.deploy(vm, host="h1"))[0]


def test_a_missing_name_and_uuid_come_from_the_id_and_stay_text(tmp_path):
    found = read(tmp_path, f"<domain>{BODY}</domain>", vm="a<b>&'")
    domain = fromstring(found.xml)
    assert (domain.findtext("name"), domain.findtext("uuid")) == ("a<b>&'", found.uuid)
    assert found.resources == {"cpu": 4, "memory": 2048}
    assert found.uuid != read(tmp_path, "<domain/>").uuid


def test_the_uuid_of_an_id_never_changes(tmp_path):
    assert read(tmp_path, "<domain/>").uuid == "9be1efe9-456b-50e5-8cef-41748ceecdd2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding):
    text = f"\r\n<?xml version='1.0' encoding='utf-16'?>\r\n<domain><uuid> {'AB' * 16} </uuid>"
    found = read(tmp_path, text + "<memory>1024</memory></domain>", encoding=encoding)
    assert (found.uuid, found.resources["memory"]) == ("abababab-abab-abab-abab-abababababab", 1)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("<domain><name>db</name></domain>", "its <name> must be 'web', not 'db'"),
        ("<domain><uuid>7</uuid></domain>", "its <uuid> is not one"),
        ("<domain><uuid/><uuid/></domain>", "it has <uuid> twice"),
        ("<domain><memory>lots</memory></domain>", "memory must be a whole number"),
        ("<domain><memory unit='x'>1</memory></domain>", "its <memory> has an unknown unit"),
        ("<domain><vcpu current='-1'>2</vcpu></domain>", "vcpu's current must be a whole"),
        ("<network/>", "the root element must be domain"),
        ("<domain>", "line 1, column 9: not valid XML"),
        ("<!DOCTYPE d [<!ENTITY e 'x'>]><domain/>", "line 1: a DOCTYPE"),
        pytest.param(f"<domain>{' ' * 2**20}</domain>", "it is larger than", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, text, why):
    with pytest.raises(InputError, match=re.escape(f"web.xml: {why}")):
        read(tmp_path, text)


def test_an_id_names_no_file_outside_the_folder(tmp_path):
    (tmp_path / "domains").mkdir()
    (tmp_path / "web.xml").write_text("<domain/>")
    with pytest.raises(InputError, match="cannot hold '/'"):
        find(tmp_path / "domains", Action.deploy("../web", host="h1"))


CELLS = "<cpu><numa><cell memory='1' unit='GiB'/><cell memory='524288'/></numa></cpu>"
DIMM = "<devices><memory model='dimm'><target><size unit='M'>256</size></target></memory></devices>"
VCPUS = "<vcpus><vcpu enabled='yes'/><vcpu enabled='no'/><vcpu enabled='yes'/></vcpus>"


@pytest.mark.parametrize(
    ("body", "cpu", "memory"),
    [
        ("<memory>2049</memory>", 1, 3),
        ("<memory unit='GB'>1</memory><vcpu current='4'>16</vcpu>", 4, 954),
        ("<memory unit='g'>2</memory><currentMemory>1024</currentMemory>", 1, 2048),
        (f"<maxMemory unit='T'>1</maxMemory><memory unit='G'>2</memory>{DIMM}", 1, 2048),
        (f"<vcpu>3</vcpu>{VCPUS}{CELLS}", 2, 1536),
        (f"<memory>1</memory>{CELLS}{DIMM}", 1, 1792),
    ],
)
def test_the_size_is_read_in_each_of_its_forms(body, cpu, memory):
    assert complete(f"<domain>{body}</domain>", "a").resources == {"cpu": cpu, "memory": memory}


def test_each_interface_has_one_mac_on_every_attempt():
    def macs(vm):
        given = "<interface><mac address='52:54:00:00:00:01'/></interface>"
        text = (
            f"<domain><devices><interface/>{given}<interface><mac/></interface></devices></domain>"
        )
        return [mac.get("address") for mac in fromstring(complete(text, vm).xml).iter("mac")]

    assert macs("a") == macs("a")
    assert macs("a")[1] == "52:54:00:00:00:01"
    assert len({*macs("a"), *macs("b")}) == 5
    assert all(re.fullmatch(r"52(:[0-9a-f]{2}){5}", mac) for mac in macs("a"))


def test_an_actions_data_goes_before_the_vms_and_that_before_the_file(tmp_path):
    def cpus(spec=None, data=None):
        vm = VM("web", {"cpu": 9}, data=spec)
        action = Action(Operation.DEPLOY, "web", "h1", spec=vm, data=data)
        return find(tmp_path, action)[0].resources["cpu"]

    one, two, three = (f"<domain><vcpu>{n}</vcpu></domain>" for n in (1, 2, 3))
    (tmp_path / "web.xml").write_text(one)
    assert cpus({"owner": "ci"}) == 1
    assert cpus({"xml": two}) == 2
    assert cpus({"xml": two}, {"xml": three}) == 3
    with pytest.raises(InputError, match="the VM's data: its xml must be a string"):
        cpus({"xml": 7})


def test_a_password_stays_in_the_definition_and_out_of_messages():
    found = complete("<domain><devices><graphics passwd='hunter2'/></devices></domain>", "a")
    assert "hunter2" in found.xml
    assert "hunter2" not in repr(found) + found.blanked("QEMU did not like hunter2")


def test_an_older_libvirt_is_asked_in_the_definition_to_keep_the_tpm():
    text = "<domain><devices><tpm><backend type='emulator'/></tpm></devices></domain>"
    assert fromstring(with_persistent_tpm(text)).find(".//backend").get("persistent_state") == "yes"
    assert with_persistent_tpm("<domain  />") == "<domain  />"


QEMU = "<commandline xmlns='urn:qemu'><arg value='-device'/><arg value='{}'/></commandline>"
PCI = "<devices><hostdev type='pci'><source><address {}/></source></hostdev></devices>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (PCI.format("bus='0xaf' slot='10' function='1'"), ("pci_0000_af_0a_1",)),
        (PCI.format("bus='010'"), ("",)),
        ("<devices><hostdev type='mdev'/><hostdev type='usb'/></devices>", ("",)),
        ("<devices><graphics type='spice'><gl enable='yes'/></graphics></devices>", ("",)),
        ("<devices><graphics type='vnc'/><video/><interface type='hostdev'/></devices>", ()),
        (QEMU.format("vfio-pci,host=01:00.0"), ("",)),
        (QEMU.format("e1000"), ()),
    ],
)
def test_each_way_to_give_a_guest_a_gpu_counts(body, expected):
    assert complete(f"<domain>{body}</domain>", "web").gpus == expected
