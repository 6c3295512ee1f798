"""The verdicts on the VMs that a replay never starts."""

import csv
import sys

import pytest

from benchmarks import manual, suites
from benchmarks.never_started import Request, findings
from benchmarks.trial import Bench
from benchmarks.workload import read_csv


def request(vm, at, *, endless=True, **needs):
    return Request(vm, at, needs, endless)


def verdicts(running, waiting):
    found = findings([*running, *waiting], {"cpu": 10, "gpu": 1}, {each.vm for each in running})
    return {each.vm: (each.verdict, each.limit) for each in found}


def test_the_verdict_depends_on_who_holds_the_room_for_good():
    running = [request("early", 0, cpu=6), request("late", 2, cpu=2)]
    waiting = [request(f"needs-{cpu}", 1, cpu=cpu) for cpu in (5, 4, 3, 2)]
    assert verdicts(running, waiting) == {
        "needs-5": ("could not have", "cpu"),
        "needs-4": ("passed over", "cpu"),
        "needs-3": ("passed over", "cpu"),
        "needs-2": ("unexplained", None),
    }


@pytest.mark.parametrize("at", [0, 2])
def test_a_vm_that_will_end_explains_nothing(at):
    running = [request("brief", at, cpu=10, endless=False)]
    assert verdicts(running, [request("vm", 1, cpu=1)]) == {"vm": ("unexplained", None)}


def test_an_earlier_vm_that_never_started_holds_no_room():
    assert verdicts([], [request("huge", 0, cpu=11), request("small", 1, cpu=1)]) == {
        "huge": ("could not have", "cpu"),
        "small": ("unexplained", None),
    }


def test_a_vm_is_not_passed_over_by_one_requested_at_the_same_time():
    found = verdicts([request("twin", 1, gpu=1)], [request("vm", 1, gpu=1)])
    assert found == {"vm": ("could not have", "gpu")}


@pytest.mark.parametrize("needs", [{"cpu": 1, "gpu": 1}, {"gpu": 1, "cpu": 1}])
def test_a_vm_that_one_limit_rules_out_is_not_passed_over_under_another(needs):
    running = [request("early", 0, gpu=1), request("late", 2, cpu=10)]
    assert verdicts(running, [request("vm", 1, **needs)]) == {"vm": ("could not have", "gpu")}


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_the_replay_counts_and_lists_the_vms_that_never_start(tmp_path):
    columns = "instance_sn", "app_name", "cpu_request", "creation_time"
    trace = [
        # The maximum of this queue is 194 cores.
        ("first", "a", 120, 0),
        ("second", "a", 80, 100),
        # That of this one is 204, but no host has 200.
        ("hostless", "b", 200, 0),
        ("small", "b", 10, 100),
    ]
    alike = {"role": "CN", "max_instance_per_node": -1, "scheduled_time": "", "deletion_time": ""}
    alike |= {"gpu_request": 0, "rdma_request": 1, "disk_request": 1, "memory_request": 1}
    with (tmp_path / "disaggregated_DLRM_trace.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, [*columns, *alike])
        table.writeheader()
        table.writerows(dict(zip(columns, row, strict=True)) | alike for row in trace)

    lines = list(suites.alibaba(Bench(runs=1, data=tmp_path, output=tmp_path)))

    assert [list(row.values()) for row in read_csv(tmp_path / "never-started.csv")] == [
        ["second", "100.0", "could not have", "cpu of serving.q0", "80.0", "74.0", "0.0"],
        ["hostless", "0.0", "passed over", "cpu of serving.q1", "200.0", "204.0", "10.0"],
    ]
    assert [line.met for line in lines if line.work.startswith("Never")] == [None, False, True]
    assert "| 2 of 4 | 1 | 1 | 0 |" in manual.replay(lines)
