"""What `place` and `optimize` do, and say, about a record that is set aside."""

import pytest

from tests.drivers.opennebula.sample_requests import (
    GPU,
    auto,
    datastore,
    devices,
    group,
    host,
    network,
    render,
    request,
    role,
    vm,
)
from vmplan import InputError
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import read_request
from vmplan.drivers.opennebula.plugin.optimize import optimize
from vmplan.drivers.opennebula.plugin.place import place

BY_CPU = {"CPU_WEIGHT": 1}


def outcome(answer):
    return {d.vm: d.host for d in answer.decisions}, "\n".join(map(str, answer.messages))


def placed(*records, **pools):
    return outcome(place(read_request(request(*records, **pools)), RankConf(max_host=0)))


def optimized(*records, drs=BY_CPU, **pools):
    return outcome(optimize(read_request(request(*records, drs=drs, **pools)), 0))


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        ({"HOST_AFFINED": "node1"}, "HOST_AFFINED must list host IDs, not 'node1'"),
        ({"HOST_AFFINED": "0, node1"}, "HOST_AFFINED must list host IDs, not 'node1'"),
        ({"HOST_AFFINED": "0-1"}, "HOST_AFFINED must list host IDs, not '0-1'"),
        ({"HOST_ANTI_AFFINED": "5,0-3"}, "HOST_ANTI_AFFINED must list host IDs, not '0-3'"),
        ({"POLICY": "APART"}, "POLICY must be AFFINED, ANTI_AFFINED or NONE, not 'APART'"),
    ],
)
def test_a_rule_that_cannot_be_read_holds_only_the_vms_of_its_role(rule, why):
    groups = [group(3, role("web", [1], **rule), role("db", [2], "None"))]
    hosts, said = placed([host(0)], [vm(1), vm(2)], groups=groups)
    assert hosts == {2: 0}
    assert said == f"ERROR: 1 Cannot dispatch VM: in role 'web' of VM group 3, {why}"
    running = [host(0, used=4, vms=[1, 2]), host(1)], [vm(1, 2, on=0), vm(2, 2, on=0)]
    moves, said = optimized(*running, groups=groups)
    assert moves == {2: 1}
    assert f"WARN: 1 It stays: in role 'web' of VM group 3, {why}" in said


def test_half_a_host_affinity_takes_no_vm_off_a_host_that_its_owner_listed():
    groups = [group(3, role("web", [1], HOST_AFFINED="1 0"))]
    assert optimized([host(0, used=1, vms=[1]), host(1)], [vm(1, on=0)], groups=groups)[0] == {}


def test_a_bad_group_holds_the_vms_that_it_lists_and_those_that_name_it():
    groups = [group(3, role("web", [1]), ANTI_AFFINED="web,dv")]
    hosts, said = placed([host(0)], [vm(1), vm(2, VMGROUP={"VMGROUP_ID": 3}), vm(4)], groups=groups)
    assert hosts == {4: 0}
    assert "ERROR: 2 Cannot dispatch VM: VM group 3 is set aside: ANTI_AFFINED names 'dv'" in said


def test_a_vm_that_two_groups_list_is_in_the_one_that_it_names():
    groups = [group(n, role("a", [1], HOST_AFFINED=n)) for n in range(3)]
    vms = [vm(1, VMGROUP={"VMGROUP_ID": 1})]
    assert placed([host(n) for n in range(3)], vms, groups=groups)[0] == {1: 1}


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"RESCHED": "?"}, "it must be with its affined group, on a host that it cannot go to"),
        ({"HISTORY_RECORDS": {"HISTORY": {"HID": "?"}}}, "it must be with VM 1, whose record"),
    ],
)
def test_an_unreadable_member_on_a_host_that_is_left_out_holds_its_affined_group(fault, why):
    text = request([host(0)], [vm(1, on=9), vm(2)], groups=[group(0, role("a", [1, 2], "AFFINED"))])
    good, bad = (render("VM", one) for one in (vm(1, on=9), vm(1, on=9) | fault))
    hosts, said = outcome(place(read_request(text.replace(good, bad)), RankConf()))
    assert hosts == {}
    assert f"ERROR: 2 Cannot dispatch VM: {why}" in said
    assert "WARN: 1 VM 1 is set aside: " in said


def test_a_vm_is_told_of_the_record_that_it_needed():
    networks = [network(7) | {"USED_LEASES": "some"}]
    hosts, said = placed([host(0)], [vm(1, NIC=auto()), vm(2)], networks=networks)
    assert hosts == {2: 0}
    assert said.endswith("; network 7 is set aside: USED_LEASES must be a whole number, not 'some'")


def test_a_bad_device_is_given_to_no_vm_and_its_host_takes_others():
    share = devices(GPU | {"VENDOR": "?"}, GPU)
    vms = [vm(n, PCI={"CLASS": "0302"}) for n in (1, 2)]
    assert placed([host(0, share=share)], vms)[0] == {1: 0}


def test_figures_may_fill_64_bits():
    most = 2**63 - 1
    hosts = [
        host(0, share={"MAX_MEM": most, "MAX_CPU": most, "DATASTORES": {"FREE_DISK": most}}),
        host(1, vms=[2], used=1, share={"MEM_USAGE": most}),
    ]
    stores = [datastore(100, SHARED="NO"), datastore(1, most - 500, kind=0)]
    assert placed(hosts, [vm(1)], datastores=stores) == ({1: 0}, "")
    assert "WARN" not in optimized(hosts, [vm(2, on=1)], datastores=stores)[1]


def test_a_requirement_on_neighbours_that_cannot_be_read_is_not_broken_by_the_plan():
    shy = vm(2, user={"SCHED_REQUIREMENTS": "CURRENT_VMS != 1 & /HOST/ID > -1", "RANK": "ID"})
    assert placed([host(0), host(1)], [vm(1), shy])[0] == {1: 1, 2: 0}


def test_an_unreadable_vm_is_taken_to_use_its_cpu():
    busy = [vm(n, on=0) | {"MONITORING": {"CPU": 100}} for n in range(4)]
    hosts = [host(0, used=4, vms=range(4)), host(1, used=4, vms=[9])]
    assert optimized(hosts, [*busy, vm(9, "?", on=1)], drs={})[0] == {}
    assert len(optimized([hosts[0], host(1)], busy, drs={})[0]) == 2


def test_optimize_brings_no_vm_that_an_unreadable_one_rules_out():
    shy = vm(9, "?", on=1, user={"SCHED_REQUIREMENTS": "CURRENT_VMS != 1"})
    hosts = [host(0, used=4, vms=[1, 2]), host(1, vms=[9])]
    assert optimized(hosts, [vm(1, 2, on=0), vm(2, 2, on=0), shy])[0] == {2: 1}


def test_an_affined_group_with_a_member_on_a_bad_host_stays():
    hosts = [host(0, used=4, vms=[1, 2]), host(1), host(2, vms=[3]) | {"STATE": "?"}]
    vms = [vm(1, 2, on=0), vm(2, 2, on=0), vm(3, on=2)]
    moves, said = optimized(hosts, vms, groups=[group(0, role("a", [1, 3], "AFFINED"))])
    assert moves == {2: 1}
    assert "WARN: host 2 is set aside: STATE must be a whole number, not '?'" in said


def test_optimize_goes_on_past_its_limit_of_local_datastores():
    vms = [vm(n, 0.1, 64, on=0) for n in range(70)]
    for one in vms:
        one["HISTORY_RECORDS"]["HISTORY"]["DS_ID"] = one["ID"]
    stores = [datastore(n, SHARED="NO") for n in range(70)]
    moves, said = optimized([host(0, used=7, vms=range(70)), host(1)], vms, datastores=stores)
    assert max(moves) < 50
    assert "WARN: VMs on datastores 50, 51, 52 and 17 more stay: the limit is 50" in said


def test_optimize_names_the_fault_of_its_cluster():
    text = request([host(0)], [], drs={}).replace("<ONE_DRS>", "<ONE_DRS>&")
    with pytest.raises(InputError, match="cluster 0 is set aside: not valid XML"):
        optimize(read_request(text), 0)
