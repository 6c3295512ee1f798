"""A production sequence with its group rules, judged by the benchmark's own checker."""

from pathlib import Path

import pytest

from benchmarks import huawei
from benchmarks.workload import read_csv

ROOT = Path(__file__).parents[2]
HUAWEI = ROOT.parent / "shared" / "data" / "huawei"


@pytest.mark.skipif(not HUAWEI.is_dir(), reason="the Huawei data set is not beside the project")
@pytest.mark.parametrize(("sequence", "policy"), [("C4", "spread"), ("C1", "pack")])
async def test_the_start_of_a_sequence_is_placed_without_a_breach(sequence, policy):
    hosts = dict(list(huawei.read_hosts(HUAWEI).items())[:400])
    vms = read_csv(HUAWEI / f"VM_data_{sequence}.csv")[:500]
    homes = await huawei.place(hosts, vms, policy)
    assert (len(homes), list(huawei.breaches(hosts, vms, homes))) == (500, [])


@pytest.mark.parametrize(
    ("strategy", "size", "second", "breach"),
    [
        ("affinity", 1, "b", "affinity group 0 is broken"),
        ("anti-affinity", 1, "a", "anti-affinity group 0 is broken"),
        ("fault_domain", 1, "a2", "fault_domain group 0 is broken"),
        ("", 5, "a", "a has too little RAM"),
    ],
)
def test_the_checker_finds_each_kind_of_breach(strategy, size, second, breach):
    room = dict.fromkeys(["CPU1", "CPU2", "RAM1", "RAM2"], 4)
    hosts = {name: {**room, "rack_id": name[0]} for name in ("a", "a2", "b")}
    row = {"flavor_vcpus": 1, "flavor_ram": size, "strategy": strategy, "group": 0}
    vms = [{**row, "domain": domain} for domain in "01"]
    assert list(huawei.breaches(hosts, vms, {0: "a", 1: second})) == [breach]
