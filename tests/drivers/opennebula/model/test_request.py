import base64
import io

import pytest

from tests.drivers.opennebula.sample_requests import (
    auto,
    datastore,
    host,
    pinned,
    request,
    scratch,
    vm,
)
from vmplan import InputError
from vmplan.drivers.opennebula.model.request import decoded, read_request
from vmplan.formats import xml

SMALL = request([host(0), host(7)], [vm(1), vm(2)]).encode()


def read(data):
    return read_request(decoded(io.BytesIO(data)))


@pytest.mark.parametrize(
    "data",
    [
        base64.b64encode(SMALL),
        base64.encodebytes(SMALL).replace(b"\n", b"\r\n"),
        SMALL,
        SMALL.decode().encode("utf-16"),
    ],
    ids=["base64", "wrapped", "xml", "utf-16"],
)
def test_a_request_reads_the_same_in_base64_or_not(data, monkeypatch):
    monkeypatch.setattr(xml, "PIECE", 101)
    found = read(data)
    assert (list(found.vms), list(found.hosts)) == ([1, 2], [0, 7])
    assert found.candidates[1].hosts == (0, 7)
    assert found.candidates[1].hosts is found.candidates[2].hosts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"what?", "it is neither base64 nor XML"),
        (base64.b64encode(SMALL)[:401], "or it is cut short"),
        (base64.b64encode(SMALL[:300]), "not valid XML"),
        (b"<PLAN/>", "the root element must be SCHEDULER_DRIVER_ACTION"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<ID>7</ID><NAME>", b"<ID>0</ID><NAME>", "host 0 is set aside: two records have its ID"),
        (b">800<", b">many<", "host 0 is set aside: MAX_CPU must be a whole number, not 'many'"),
        (b"<CPU_USAGE>0</CPU_USAGE>", b"", "host 0 is set aside: CPU_USAGE is missing"),
        (b"<VM><ID>1</ID>", b"<VM>", "VM record 1 of its pool is set aside: ID is missing"),
        (b"<TYPE>1</TYPE>", b"<TYPE>", "datastore 100 is set aside: not valid XML: mismatched tag"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(old, new, message):
    found = read(SMALL.replace(old, new, 1))
    assert found.faults() == [message]
    assert 2 in found.vms


def test_a_vm_whose_candidates_cannot_be_read_is_set_aside():
    found = read(SMALL.replace(b"<ID>7</ID></H", b"<ID>x</ID></H", 1))
    assert list(found.candidates) == [2]
    assert "REQUIREMENTS for it cannot be read: HOSTS must be a list of IDs" in found.unreadable[1]


def test_a_vm_that_cannot_be_read_is_set_aside():
    vms = [vm(1, cpu="lots"), vm(2), vm(3, NIC=auto(129)), vm(4, PCI={"VENDOR": "nvidia"})]
    found = read_request(request([host(0)], vms))
    assert list(found.vms) == [2]
    assert found.unreadable == {
        1: "CPU must be a number, not 'lots'",
        3: "it has 129 automatic NICs; the limit is 128",
        4: "PCI VENDOR must be hexadecimal, not 'nvidia'",
    }


def test_each_disk_counts_where_its_copy_goes():
    def image(size, clone, **more):
        targets = {"CLONE_TARGET": "SELF", "LN_TARGET": "NONE", **more}
        return {"SIZE": size, "DATASTORE_ID": 1, "CLONE": clone, **targets}

    disks = [
        scratch(1),
        image(10, "YES", CLONE_TARGET="SYSTEM", DISK_SNAPSHOT_TOTAL_SIZE=20),
        image(100, "NO", LN_TARGET="SYSTEM"),
        image(1000, "YES"),
        image(10000, "NO"),
    ]
    found = read_request(request([], [vm(1, 0.29, DISK=disks)])).vms[1]
    assert (found.cpu, found.system_disk, found.image_disks) == (29, 131, {1: 1000})


def test_of_two_attributes_with_one_name_the_first_in_the_record_counts():
    record = host(0, MAX_CPU=1, PRIORITY=5) | {"CLUSTER_TEMPLATE": {"PRIORITY": 9, "ZONE": "a"}}
    found = read_request(request([record], [])).hosts[0].attributes
    assert [found[k] for k in ("MAX_CPU", "PRIORITY", "ZONE", "FREE_CPU")] == [
        "800",
        "5",
        "a",
        "800",
    ]


def test_a_datastores_limit_can_only_lower_its_free_space():
    limits = {0: 600, 1: 99_999, 2: "none"}
    stores = [datastore(id, 1000, LIMIT_MB=limit) for id, limit in limits.items()]
    found = read_request(request([], [], datastores=stores)).datastores
    assert [store.free for store in found.values()] == [100, 1000, 1000]


def test_an_attribute_may_have_the_name_of_a_section():
    assert read_request(request([host(0, CAPACITY=3)], [])).hosts[0].attributes["CAPACITY"] == "3"


@pytest.mark.parametrize("piece", [101, 137, 2**17])
def test_long_lists_of_ids_are_read_whole_and_an_error_keeps_its_column(piece, monkeypatch):
    monkeypatch.setattr(xml, "PIECE", piece)
    data = request([host(0, vms=range(50))], [vm(1)], only={1: list(range(300))}).encode()
    found = read(base64.b64encode(data))
    assert (found.candidates[1].hosts, found.hosts[0].vms) == (tuple(range(300)), set(range(50)))
    with pytest.raises(InputError, match=f"column {len(data) + 1}:"):
        read(data + b"<")


def test_a_number_that_was_typed_is_the_one_that_its_text_starts_with():
    disks = [scratch("512.0"), scratch("10 GB"), scratch("big")]
    vms = [pinned(1, 2, HUGEPAGE_SIZE="2M", NODE_AFFINITY="any"), vm(2, DISK=disks)]
    found = read_request(request([], vms, datastores=[datastore(0, 1000, LIMIT_MB="600MB")]))
    assert (found.vms[1].topology.page, found.vms[1].topology.affinity) == (2048, -1)
    assert (found.vms[2].system_disk, found.datastores[0].free) == (522, 100)


def test_onedrs_blocked_counts_in_any_letter_case_and_among_others_of_its_name():
    flags = [{"onedrs_blocked": "yes"}, {"ONEDRS_BLOCKED": ["NO", "YES"]}, {"ONEDRS_BLOCKED": "NO"}]
    found = read_request(request([], [vm(n, user=flag) for n, flag in enumerate(flags)]))
    assert [one.blocked for one in found.vms.values()] == [True, True, False]
