import re
from xml.etree.ElementTree import fromstring

import pytest

from vmplan import InputError
from vmplan.drivers.libvirt.definitions import Definitions

BODY = "<memory unit='GiB'>2</memory><vcpu>4</vcpu>"


def read(folder, text, vm="web", encoding="utf-8"):
    (folder / f"{vm}.xml").write_text(text, encoding=encoding)
    return Definitions(folder).read(vm)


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
    assert (found.uuid, found.resources) == ("abababab-abab-abab-abab-abababababab", {"memory": 1})


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("<domain><name>db</name></domain>", "its <name> must be 'web', not 'db'"),
        ("<domain><uuid>7</uuid></domain>", "its <uuid> is not one"),
        ("<domain><uuid/><uuid/></domain>", "it has <uuid> twice"),
        ("<domain><memory>lots</memory></domain>", "memory must be a whole number"),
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
        Definitions(tmp_path / "domains").read("../web")
