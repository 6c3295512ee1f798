import random

import pytest

from tests.drivers.opennebula.plugin.placing import Placed
from tests.drivers.opennebula.plugin.plan_check import faults
from tests.drivers.opennebula.sample_requests import (
    GPU,
    auto,
    datastore,
    devices,
    group,
    host,
    network,
    nodes,
    pinned,
    request,
    role,
    scratch,
    vm,
)
from vmplan import Operation
from vmplan.drivers.opennebula.model.tracker import Decision
from vmplan.drivers.opennebula.plugin.plan_xml import plan_xml


def test_a_host_is_filled_to_its_last_hundredth_of_a_core_and_no_further():
    placed = Placed([host(0, 1, used=0.42)], [vm(1, 0.29), vm(2, 0.3), vm(3, 0.29), vm(4, 0.01)])
    assert placed.hosts == {1: 0, 3: 0}
    assert placed.errors[4].endswith("no host has room; the nearest, 0, lacks 0.01 cpu")


@pytest.mark.parametrize(("used", "fits"), [(1024, True), (1025, False)])
def test_memory_counts_to_the_kibibyte(used, fits):
    placed = Placed([host(0, memory=1025, share={"MEM_USAGE": used})], [vm(1, memory=1024)])
    assert bool(placed.hosts) == fits


def test_a_vm_goes_only_where_oned_allows_and_to_no_host_that_is_down():
    hosts = [host(0), host(1), host(2) | {"STATE": 4}]
    placed = Placed(hosts, [vm(1), vm(2), vm(3)], only={1: [0, 2, 9], 2: [2]})
    assert (placed.hosts, list(placed.errors)) == ({1: 0, 3: 1}, [2])


def test_without_hosts_every_vm_is_told_so():
    placed = Placed([], [vm(1, NIC=auto())], only={1: [0]}, networks=[network(0)])
    assert placed.errors == {1: "Cannot dispatch VM: there are no hosts"}


def test_max_host_limits_what_one_plan_sends_to_a_host():
    placed = Placed([host(0), host(1)], [vm(n) for n in range(5)], {"max_host": 2})
    assert placed.hosts == {0: 1, 1: 0, 2: 1, 3: 0}
    assert placed.errors[4].endswith("MAX_HOST allows a host 2 in each round (hosts 0, 1)")


@pytest.mark.parametrize(
    ("rank", "expected"),
    [
        ("- RUNNING_VMS", [9, 10, 9, 10]),
        ("RUNNING_VMS", [10, 10, 10, 10]),
        ("FREE_CPU", [9, 9, 10, 9]),
        ("MAX_MEM - MEM_USAGE", [10, 9, 10, 9]),
        ("PRIORITY", [9, 9, 9, 9]),
    ],
)
def test_a_rank_counts_the_vms_placed_so_far_and_a_tie_goes_to_the_higher_id(rank, expected):
    hosts = [host(9, 10, PRIORITY=2), host(10, 8, vms=[50], PRIORITY=1)]
    placed = Placed(hosts, [vm(n) for n in range(4)], {"host_rank": rank})
    assert [placed.hosts[n] for n in range(4)] == expected


def test_a_vms_own_rank_wins_and_one_that_cannot_be_read_gives_way_to_the_default():
    ranks = [{"SCHED_RANK": "- SPEED"}, {"RANK": "- SPEED"}, {"SCHED_RANK": "SPEED +"}]
    vms = [vm(n, user=user) for n, user in enumerate(ranks)]
    placed = Placed([host(0, SPEED=9), host(1, SPEED=1)], vms, {"host_rank": "SPEED"})
    assert placed.hosts == {0: 1, 1: 1, 2: 0}
    assert placed.warnings[0].startswith("WARN: 2 SCHED_RANK is ignored: 'SPEED +' is not a valid")


def test_vms_go_by_user_priority_and_then_by_id():
    priorities = {2: "", 3: "-1", 4: "0.25", 5: "0.5", 6: "urgent", 10: "0"}
    vms = [vm(n, user={"USER_PRIORITY": priority}) for n, priority in priorities.items()]
    placed = Placed([host(0, 5)], vms)
    assert list(placed.hosts) == [5, 4, 2, 6, 10]
    assert placed.warnings == ["WARN: 6 USER_PRIORITY is ignored: 'urgent' is not a number"]


def test_a_requirement_on_current_vms_sees_the_plan():
    shy = {"SCHED_REQUIREMENTS": "CURRENT_VMS != 1"}
    vms = [vm(1), vm(2, user=shy), vm(3, user=shy)]
    placed = Placed([host(0), host(1)], vms, {"host_rank": "RUNNING_VMS"}, only={3: [1]})
    assert placed.hosts == {1: 1, 2: 0}
    assert "SCHED_REQUIREMENTS rules out (host 1)" in placed.errors[3]


def test_a_rescheduled_vm_migrates_on_its_datastore_and_frees_nothing_yet():
    mover = vm(1, 8, on=0, resched=True, DISK=scratch(5000), NIC=auto())
    stores = [datastore(100, free=1), datastore(101)]
    placed = Placed([host(0, used=8, vms=[1]), host(1)], [mover, vm(2)], datastores=stores)
    assert placed.decisions == [Decision(Operation.MIGRATE, 1, 1, 100)]


def test_a_resumed_vm_returns_to_its_datastore_and_needs_no_new_space_or_lease():
    copy = {"SIZE": 900, "CLONE": "YES", "CLONE_TARGET": "SELF", "DATASTORE_ID": 1}
    stopped = vm(1, stopped=100, DISK=[scratch(5000), copy], NIC=auto())
    stores = [datastore(1, free=1, kind=0), datastore(100, free=1), datastore(101)]
    placed = Placed([host(0)], [stopped], datastores=stores, networks=[network(0, free=0)])
    assert placed.decisions == [Decision(Operation.DEPLOY, 1, 0, 100)]


def test_a_vm_that_cannot_be_read_or_asks_for_nothing_holds_up_no_other():
    placed = Placed([host(0)], [vm(1, memory="lots"), vm(2, 0, 0), vm(3)])
    assert placed.hosts == {3: 0}
    assert placed.errors == {
        1: "Cannot dispatch VM: MEMORY must be a number, not 'lots'",
        2: "Cannot dispatch VM: it asks for no resources",
    }


def test_oneds_own_reason_for_refusing_a_vm_is_not_overwritten():
    placed = Placed([host(0)], [vm(1, NIC=auto())], networks=[])
    assert (placed.hosts, placed.errors) == ({}, {})


def crowded_cloud(seed):
    draw = random.Random(seed)
    hardware = [{}, devices(GPU, GPU), nodes(), nodes() | devices(GPU)]
    hosts = [
        host(n, draw.choice([4, 8]), used=1, cluster=n % 2, share=draw.choice(hardware))
        for n in range(5)
    ]
    kinds = [
        lambda n: vm(n, draw.choice([0.5, 1, 3]), draw.choice([512, 8192])),
        lambda n: vm(n, DISK=scratch(draw.choice([1000, 6000])), NIC=auto(draw.randrange(3))),
        lambda n: vm(n, PCI={"CLASS": "0302"}, user={"USER_PRIORITY": draw.randrange(3)}),
        lambda n: pinned(n, 2, 2, policy=draw.choice(["CORE", "THREAD"]), HUGEPAGE_SIZE=2),
        lambda n: vm(n, on=draw.randrange(5), resched=draw.random() < 0.5),
    ]
    vms = [draw.choice(kinds)(n) for n in range(30)]
    groups = [
        group(
            g,
            role("a", [6 * g, 6 * g + 1], draw.choice(["AFFINED", "ANTI_AFFINED", ""])),
            role("b", [6 * g + 2, 6 * g + 3], HOST_ANTI_AFFINED=draw.randrange(5)),
            role("c", [6 * g + 4]),
            **draw.choice([{"ANTI_AFFINED": "a,b"}, {"AFFINED": "b,c", "ANTI_AFFINED": "a,c"}]),
        )
        for g in range(3)
    ]
    pools = {
        "datastores": [
            datastore(100, 9000, clusters=[0, 1]),
            datastore(101, clusters=[1], SHARED="NO"),
        ],
        "networks": [network(0, 2, clusters=[0, 1]), network(1, 3), network(2, 2, clusters=[1])],
        "only": {n: draw.sample(range(5), 3) for n in range(0, 30, 4) if vms[n]["STATE"] == 1},
    }
    conf = {"max_host": draw.choice([0, 0, 1, 3]), "different_vnets": draw.random() < 0.5}
    return hosts, vms, conf, pools | {"groups": groups}


@pytest.mark.parametrize("seed", range(30))
def test_in_a_crowded_cloud_the_plan_is_valid_and_every_other_vm_has_a_reason(seed):
    hosts, vms, conf, pools = crowded_cloud(seed)
    placed = Placed(hosts, vms, conf, **pools)
    offered = {one["ID"] for one in vms if one["STATE"] == 1 or one["RESCHED"]}
    assert placed.hosts
    assert placed.hosts.keys() | placed.errors.keys() == offered


@pytest.mark.parametrize(
    ("vms", "pools", "fault"),
    [
        ([vm(1, 5), vm(2, 4)], {}, "out of CPU"),
        ([vm(1, 1, 9000), vm(2, 1, 9000)], {}, "out of MEM"),
        ([vm(1), vm(2)], {"only": {2: [1]}}, "host not offered"),
        ([vm(1), vm(2, DISK=scratch(200_000))], {}, "out of space"),
        ([vm(1), vm(2)], {"datastores": [datastore(100, clusters=[1])]}, "another cluster"),
        ([vm(1), vm(2, NIC=auto())], {"networks": [network(0)]}, "wrong NICs"),
        ([vm(1, PCI=GPU), vm(2, PCI=GPU)], {}, "out of PCI devices"),
        ([pinned(1, 4), pinned(2, 4, 1)], {}, "out of cores"),
        ([pinned(1, 1), pinned(2, 1, HUGEPAGE_SIZE=1024)], {}, "out of huge pages"),
        ([vm(1), vm(2)], {"groups": [group(0, role("a", [1, 2], "ANTI_AFFINED"))]}, "rival"),
        ([vm(1), vm(3, on=1)], {"groups": [group(0, role("a", [1, 3], "AFFINED"))]}, "together"),
        ([vm(1), vm(2)], {"groups": [group(0, role("a", [1], HOST_AFFINED=1))]}, "barred"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_independent_check_catches_a_plan_that_puts_all_on_one_host(vms, pools, fault):
    text = request([host(0, share=nodes() | devices(GPU)), host(1)], vms, **pools)
    plan = plan_xml(Decision(Operation.DEPLOY, v["ID"], 0, 100) for v in vms if v["STATE"] == 1)
    found = faults(text, plan)
    assert found
    assert all(fault in text for text in found)


def test_hosts_take_turns_within_a_priority_so_that_a_busy_one_holds_up_no_other():
    vms = [vm(n, user={"USER_PRIORITY": int(n < 2)}) for n in range(6)]
    only = {n: [n // 4] for n in range(6)}
    assert list(Placed([host(0), host(1)], vms, only=only).hosts) == [0, 1, 2, 4, 3, 5]
