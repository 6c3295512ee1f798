"""`optimize`. The independent check lets no departure free anything, which is how oned must go."""

import random
from collections import Counter

import pytest

from tests.drivers.opennebula.plugin.plan_check import cpu_after, faults
from tests.drivers.opennebula.sample_requests import (
    GPU,
    datastore,
    devices,
    group,
    host,
    nodes,
    pinned,
    request,
    role,
    scratch,
    vm,
)
from vmplan import InputError
from vmplan.drivers.opennebula.model.request import read_request
from vmplan.drivers.opennebula.plugin.optimize import optimize
from vmplan.drivers.opennebula.plugin.plan_xml import plan_xml

BY_CPU = {"POLICY": "balance", "CPU_WEIGHT": 1}
PACK = {"POLICY": "pack"}


def home(one):
    return one["HISTORY_RECORDS"]["HISTORY"]["HID"]


class Optimized:
    """Hosts count what is on them. A `locked` VM is on its host's list and nowhere else."""

    def __init__(self, count, vms, drs=BY_CPU, *, locked=(), shares=None, **pools):
        hosts = []
        for number in range(count):
            here = [one for one in [*vms, *locked] if home(one) == number]
            share = {"MEM_USAGE": 1024 * sum(one["TEMPLATE"]["MEMORY"] for one in here)}
            share |= (shares or {}).get(number, {})
            used = sum(one["TEMPLATE"]["CPU"] for one in here)
            hosts.append(host(number, used=used, vms=[one["ID"] for one in here], share=share))
        text = request(hosts, vms, drs=drs, **pools)
        self.decisions, messages = optimize(read_request(text), 0)
        plan = plan_xml(self.decisions, 0)
        assert faults(text, plan, plan_id=0) == []
        self.moves = {decision.vm: decision.host for decision in self.decisions}
        self.cpu = cpu_after(text, plan)
        self.messages = [str(message) for message in messages]


def crowd(count, on=0, **more):
    return [vm(number, on=on, **more) for number in range(count)]


def off(one):
    return {**one, "STATE": 8, "LCM_STATE": 0}


def test_balance_evens_the_hosts_and_logs_each_move():
    result = Optimized(3, crowd(6))
    assert (result.cpu, len(result.moves)) == ([2, 2, 2], 4)
    assert result.messages[0] == "INFO: 0 Moves from host 0 to host 1: evens the load"


def test_pack_empties_hosts_but_not_one_with_a_locked_vm():
    vms = [vm(0, 3, on=0), vm(1, 2, on=1), vm(2, 1, on=2)]
    assert Optimized(3, vms, PACK).cpu == [6, 0, 0]
    assert Optimized(3, vms, PACK, locked=[vm(3, 1, on=2)]).cpu == [5, 0, 2]


def test_arrivals_take_turns_so_that_a_busy_host_holds_up_no_other():
    vms = [vm(0, 6, on=0), vm(1, 6, on=1), *(vm(n, on=n) for n in range(2, 6))]
    assert [d.host for d in Optimized(6, vms, PACK).decisions] in ([0, 1, 0, 1], [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("thresholds", "moves"),
    [
        ({"MIGRATION_THRESHOLD": -1}, 4),
        ({"MIGRATION_THRESHOLD": ""}, 4),
        ({"MIGRATION_THRESHOLD": 0}, 0),
        ({"MIGRATION_THRESHOLD": "2.5"}, 2),
        ({"MIGRATION_THRESHOLD": 3, "HOST_MIGRATION_THRESHOLD": 1}, 1),
    ],
)
def test_the_lower_threshold_is_the_budget(thresholds, moves):
    assert len(Optimized(3, crowd(6), BY_CPU | thresholds).moves) == moves


def test_weights_say_what_is_evened():
    vms = [vm(0, 1, 6000, on=0), vm(1, 1, 6000, on=0), vm(2, 2, 64, on=1)]
    assert Optimized(2, vms).moves == {}
    assert Optimized(2, vms, {"MEMORY_WEIGHT": "0.4", "CPU_WEIGHT": 0}).moves == {0: 1}


@pytest.mark.parametrize(
    ("drs", "gauge"),
    [
        ({}, "CPU"),
        ({"CPU_USAGE_WEIGHT": 1}, "CPU"),
        ({"NET_WEIGHT": 1}, "NETTX_BW"),
        ({"DISK_WEIGHT": 1}, "DISKRDBYTES_BW"),
    ],
)
def test_usage_is_evened_as_monitored_or_as_forecast(drs, gauge):
    def parted(monitoring, **more):
        busy = [{**one, "MONITORING": monitoring} for one in crowd(2)]
        return len(Optimized(2, [*busy, vm(2, 2, on=1)], drs | more).moves)

    assert parted({gauge: 100}) == 1
    assert parted({gauge: "nan"}) == 0
    assert parted({gauge: 0, f"{gauge}_FORECAST": 200}) == 0
    assert parted({gauge: 0, f"{gauge}_FORECAST": 200}, PREDICTIVE="0.5") == 1


def test_traffic_is_evened_among_many_hosts():
    vms = [{**vm(n, on=max(n, 1)), "MONITORING": {"NETRX_BW": 10**9}} for n in range(30)]
    assert list(Optimized(30, vms, {"NET_WEIGHT": 1}).moves.values()) == [0]


def test_no_move_counts_on_the_room_that_another_leaves():
    vms = [vm(0, 4, on=0), vm(1, 4, on=0), vm(2, 5, on=1)]
    chain = {0: [0, 1], 1: [0], 2: [2]}
    assert Optimized(3, vms, only=chain).moves == {2: 2}
    vms[2] = vm(2, 5, on=2)
    assert Optimized(3, vms, only=chain).moves == {0: 1}


def test_no_move_counts_on_an_anti_affined_vm_having_left():
    vms = [vm(0, on=0), vm(1, on=0), vm(2, on=1)]
    apart = [group(0, role("db", [0, 2], "ANTI_AFFINED"))]
    assert Optimized(3, vms, only={0: [0, 1], 1: [0], 2: [2]}, groups=apart).moves == {2: 2}


def test_groups_are_kept_and_repaired():
    pair = [group(0, role("pair", [0, 1], "AFFINED"))]
    vms = [*crowd(2), vm(2, 2, on=0)]
    assert Optimized(2, vms, groups=pair, only={2: [0]}).moves == {0: 1, 1: 1}
    apart = [group(0, role("db", [0, 1, 9], "ANTI_AFFINED"))]
    assert Optimized(3, crowd(2), PACK, groups=apart, locked=[vm(9, on=1)]).moves == {0: 2}
    barred = [group(0, role("web", [0], HOST_ANTI_AFFINED="0,1"))]
    assert Optimized(3, crowd(1), groups=barred).moves == {0: 2}


@pytest.mark.parametrize(
    "fixed",
    [
        vm(0, 2, on=0, user={"ONEDRS_BLOCKED": "yes"}),
        vm(0, 2, on=0, resched=True),
        vm(0, 2, on=0, PCI=GPU),
        vm(0, 2, on=0, user={"SCHED_REQUIREMENTS": "CURRENT_VMS != 7"}),
        {**vm(0, 2, on=0), "LCM_STATE": 16},
        {**vm(0, 2, on=0), "STATE": 5, "LCM_STATE": 0},
    ],
    ids=["blocked", "resched", "pci", "current_vms", "unknown", "suspended"],
)
def test_some_vms_stay(fixed):
    common = {"only": {1: [0]}, "shares": {1: devices(GPU)}}
    assert Optimized(2, [vm(0, 2, on=0), vm(1, 2, on=0)], **common).moves == {0: 1}
    assert Optimized(2, [fixed, vm(1, 2, on=0)], **common).moves == {}


def test_a_vm_that_a_requirement_names_stays():
    vms = [vm(0, 2, on=0, user={"SCHED_REQUIREMENTS": 'CURRENT_VMS = "1"'}), vm(1, 2, on=0)]
    assert Optimized(2, vms).moves == {}


def test_an_unreadable_vm_stays_and_holds_up_no_other():
    result = Optimized(2, [vm(0, 2, on=0, PCI={"VENDOR": "xyz"}), vm(1, 2, on=0)])
    assert result.moves == {1: 1}
    assert result.messages[0] == "WARN: 0 It stays: PCI VENDOR must be hexadecimal, not 'xyz'"


def test_arrivals_share_the_space_of_a_local_datastore():
    vms = crowd(6, DISK=scratch(4000))
    assert Optimized(2, vms).cpu == [3, 3]
    assert Optimized(2, vms, datastores=[datastore(100, SHARED="NO")]).cpu == [4, 2]
    assert Optimized(2, vms, datastores=[datastore(100, clusters=[5])]).moves == {}


def test_devices_and_numa_nodes_must_be_free():
    vms = [off(one) for one in crowd(6, PCI=GPU)]
    assert list(Optimized(3, vms, shares={2: devices(GPU)}).moves.values()) == [2]
    paged = [pinned(n, 1, policy="NONE", HUGEPAGE_SIZE=2) for n in range(4)]
    vms = [vm(n, on=0, **{**one["TEMPLATE"], "CPU": 2}) for n, one in enumerate(paged)]
    shares = {1: nodes(pages=100), 2: nodes(count=1)}
    assert list(Optimized(3, vms, shares=shares).moves.values()) == [2]


def test_settings_that_are_not_followed_get_a_warning():
    assert Optimized(1, crowd(1), {"DS_MIGRATION_THRESHOLD": -1, "CPU_WIEGHT": 1}).messages == [
        "WARN: In ONE_DRS, 'CPU_WIEGHT' is not a setting",
        "WARN: In ONE_DRS, DS_MIGRATION_THRESHOLD is ignored, since every VM keeps its datastore",
    ]


@pytest.mark.parametrize("name", ["POLICY", "NET_WEIGHT", "PREDICTIVE", "MIGRATION_THRESHOLD"])
def test_a_setting_that_cannot_be_read_is_named(name):
    with pytest.raises(InputError, match=f"^ONE_DRS of cluster 0: {name} must be .*, not '-2'$"):
        Optimized(1, crowd(1), {name: -2})


def test_a_cluster_that_the_request_lacks_is_refused():
    with pytest.raises(InputError, match="no cluster 7; it has 0"):
        optimize(read_request(request([host(0)], [], drs={})), 7)


def random_case(seed):
    draw = random.Random(seed)
    count = draw.randint(2, 6)
    vms = [
        vm(
            number,
            draw.choice([0.5, 1, 2, 3]),
            draw.choice([512, 2048, 6000]),
            on=min(draw.randrange(count), draw.randrange(count)),
            DISK=scratch(draw.choice([0, 3000, 6000])),
        )
        for number in range(draw.randint(6, 3 * count + 2))
    ]
    roles = role("a", [0, 1], "ANTI_AFFINED"), role("b", [2, 3], "AFFINED"), role("c", [4, 5])
    return Optimized(
        count,
        vms,
        draw.choice([BY_CPU, PACK, {"CPU_WEIGHT": 1, "MEMORY_WEIGHT": 1}]),
        groups=[group(0, *roles, ANTI_AFFINED="a,c")],
        only={number: draw.sample(range(count), 2) for number in draw.sample(range(6), 2)},
        datastores=[datastore(100, SHARED=draw.choice(["YES", "NO"]))],
    )


def test_random_clusters_get_plans_that_are_safe_in_any_order():
    sizes = Counter(min(len(random_case(seed).moves), 3) for seed in range(40))
    assert sizes[3] > 10
