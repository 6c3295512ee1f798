"""The rows that run only when named, since they need public data or a solver, or take long."""

import importlib.util
import shutil
from collections.abc import Iterator

from benchmarks import console, hardware, hspace, huawei, waits
from benchmarks.crowded import drains
from benchmarks.never_started import Verdict
from benchmarks.report import Line
from benchmarks.trial import Bench, deferred, require
from vmplan.console.steps_view import TITLES
from vmplan.simulation.steps import Step

_PACKING_BOUNDS = {"C1": 696, "C2": 664, "C3": 761, "C4": 727, "C5": 987}
"""Lower bounds on the hosts that each whole sequence needs, from a linear relaxation."""
_SEQUENCE_FILES = [f"VM_data_{name}.csv" for name in huawei.SEQUENCES]


def farm(bench: Bench) -> Iterator[Line]:
    """simulated time lost on the demo's farm, from OpenNebula 7's rules to announced images"""
    return _steps(bench, "farm")


def bursts(bench: Bench) -> Iterator[Line]:
    """the same, with jobs that come 40 at a time"""
    return _steps(bench, "bursts")


def cold(bench: Bench) -> Iterator[Line]:
    """the same, from empty hosts with no images"""
    return _steps(bench, "cold")


def quiet(bench: Bench) -> Iterator[Line]:
    """the same, with a quarter of the jobs"""
    return _steps(bench, "quiet")


def _steps(bench: Bench, case: str) -> Iterator[Line]:
    runs = bench.by_seed(*(("waits.farm", case, step) for step in Step))
    for title, run in zip(TITLES.values(), runs, strict=True):
        yield Line(f"{title}: simulated time lost, mean", "s", run["mean"])
        yield Line(f"{title}: 95th percentile", "s", run["p95"])
        yield Line(f"{title}: 99th percentile", "s", run["p99"])
        yield Line(f"{title}: downloads", "", run["downloads"])
        yield Line(f"{title}: backlog", "", run["backlog"])


def wait(bench: Bench) -> Iterator[Line]:
    """simulated waits, from OpenNebula 7's rules to no caps (Huawei data)"""
    data = bench.data_with("PM_res.csv", "VM_data_C1.csv")
    runs = bench.by_seed(*(("waits.play", data, step) for step in range(len(waits.STEPS))))
    for (title, *_), run in zip(waits.STEPS, runs, strict=True):
        for rank, words in waits.RANKS.items():
            yield Line(f"{title}: simulated wait, {words}", "s", run[rank])


def rules(bench: Bench) -> Iterator[Line]:
    """placing five sequences with their group rules (Huawei data)"""
    data = bench.data_with("PM_res.csv", "topology_provider.csv", *_SEQUENCE_FILES)
    for policy in "spread", "pack":
        for name in huawei.SEQUENCES:
            (run,) = bench.interleave(
                deferred("huawei.with_rules", data, name, policy, bench.shrink)
            )
            yield Line(f"{name}, {policy}: placed", "VMs", run["placed"], "requested", run["vms"])
            yield Line(f"{name}, {policy}: hosts in use", "", run["hosts"])
            yield Line(f"{name}, {policy}: CPU time", "s", run["seconds"])


def packing(bench: Bench) -> Iterator[Line]:
    """the hosts that `pack` uses for those sequences without rules (Huawei data)"""
    data = bench.data_with("PM_res.csv", *_SEQUENCE_FILES)
    for name, bound in _PACKING_BOUNDS.items():
        for batch, words in (None, "in one request"), (100, "in requests of 100"):
            (run,) = bench.interleave(deferred("huawei.packed", data, name, batch, bench.shrink))
            beside = ("the lower bound", [bound] * bench.runs) if bench.shrink == 1 else ()
            yield Line(f"{name}, {words}: hosts in use", "", run["hosts"], *beside)
            yield Line(f"{name}, {words}: CPU time", "s", run["seconds"])


def alibaba(bench: Bench) -> Iterator[Line]:
    """a month of tenants through `vmplan simulate` (Alibaba data)"""
    data = bench.data_with("disaggregated_DLRM_trace.csv")
    (run,) = bench.interleave(deferred("alibaba.replay", data, bench.shrink, folder=bench.output))
    yield Line("The trace: started", "VMs", run["started"], "requested", run["vms"])
    for verdict in Verdict:
        most = None if verdict is Verdict.COULD_NOT_HAVE else 0
        yield Line(f"Never started, simulated: {verdict}", "VMs", run[verdict], most=most)
    for rank in "p50", "p95":
        if rank in run:
            yield Line(f"Simulated wait, {rank}", "s", run[rank])
    for queue in (key.removeprefix("peak ") for key in run if key.startswith("peak ")):
        peak, maximum = run[f"peak {queue}"], run[f"maximum {queue}"]
        yield Line(f"Peak use of {queue}", "cores", peak, "its maximum", maximum)
    yield Line("The replay", "s", run["seconds"])
    yield Line("Peak memory meanwhile", "MiB", run["memory"])


def balance(bench: Bench) -> Iterator[Line]:
    """rebalancing beside an exact solver, and its time on 1,000 hosts (scipy)"""
    require(importlib.util.find_spec("scipy"), "it needs scipy: .venv/bin/pip install scipy")
    count = max(1, 40 // bench.shrink)
    for goal, tolerance, result in (
        ("spread", 0.1, "points of range over the tolerance of 10"),
        ("spread", 0, "points of range with no tolerance"),
        ("pack", 0.1, "hosts in use"),
    ):
        (run,) = bench.interleave(deferred("balance.small", count, goal, tolerance))
        for key, work in ("result", f"`{goal}`: {result}"), ("moves", "Its moves"):
            yield Line(f"{work}, mean", "", run[key], "the optimum", run[f"{key} optimum"])
            yield Line(f"{work}, worst gap", "", run[f"{key} gap"])
            yield Line(f"{work}, optimal in", f"of {count} clusters", run[f"{key} optimal"])
    hosts = 1_000 // bench.shrink
    for goal, unit in ("spread", "points of range"), ("pack", "hosts in use"):
        for with_rules, words in (False, "no rules"), (True, "every VM with a conflict rule"):
            (run,) = bench.interleave(deferred("balance.large", hosts, goal, with_rules))
            work = f"`{goal}` on {hosts:,} hosts, {words}"
            yield Line(work, unit, run["after"], "before", run["before"])
            yield Line(f"{work}: moves", "", run["moves"])
            yield Line(f"{work}: CPU time", "s", run["seconds"])


def hbal(bench: Bench) -> Iterator[Line]:
    """`spread` beside Ganeti's hbal with as many moves, on 20 and 100 hosts (hbal, scipy)"""
    require(shutil.which("hbal"), "it needs hbal: apt install ganeti-htools")
    require(importlib.util.find_spec("scipy"), "it needs scipy: .venv/bin/pip install scipy")
    # hbal takes seconds for each move on 100 hosts.
    sizes = [(10, 20, None), (10, 20, 10), (1, 100, None)] if bench.shrink == 1 else [(1, 8, None)]
    for count, hosts, budget in sizes:
        for large, words in (False, "small VMs"), (True, "large VMs"):
            (run,) = bench.interleave(deferred("hbal.compare", count, hosts, large, budget))
            work = f"{hosts} hosts, {words}" + (f", a budget of {budget}" if budget else "")
            most = 1.05 if large or budget else 1
            for key, title, unit, target in (
                ("deviation", "deviations of CPU and memory", "points", {"most": most}),
                ("moves", "moves", "", {}),
                ("memory", "memory moved", "GiB", {}),
            ):
                ours, theirs = run[f"vmplan {key}"], run[f"hbal {key}"]
                yield Line(f"{work}: {title}", unit, ours, "hbal", theirs, **target)
            title, theirs = "deviations on a budget of hbal's moves", run["hbal deviation"]
            yield Line(f"{work}: {title}", "points", run["vmplan cut"], "hbal", theirs, most=most)
            unit = f"of {count} clusters"
            yield Line(f"{work}: N+1 lost in", unit, run["vmplan lost"], most=0)
            yield Line(f"{work}: N+1 lost by hbal in", unit, run["hbal lost"])


def opennebula(bench: Bench) -> Iterator[Line]:
    """`vmplan opennebula place` as a whole process, on generated requests"""
    for size in (100, 1_000), (1_000, 5_000):
        hosts, vms = (number // bench.shrink for number in size)
        for kind in "plain", "mixed":
            (run,) = bench.interleave(deferred("opennebula.place", hosts, vms, kind == "mixed"))
            work = f"A {kind} request, {vms:,} VMs on {hosts:,} hosts, {run['MB'][0]:.1f} MB"
            yield Line(work, "s", run["seconds"])
            yield Line("Placed", "VMs", run["placed"])
            yield Line("Peak memory meanwhile", "MiB", run["memory"])


def failover(bench: Bench) -> Iterator[Line]:
    """a standby's takeover after a kill, and PostgreSQL beside SQLite as the store"""
    for lease in 10, 2:
        (run,) = bench.interleave(deferred("failover.takeover", lease, postgres=True))
        yield Line(f"From a kill to the standby's first send, lease {lease} s", "s", run["seconds"])
    count = 20_000 // bench.shrink
    postgres, sqlite = bench.interleave(
        deferred("failover.on_postgres", count, postgres=True), deferred("durable.executor", count)
    )
    work = f"{count:,} durable no-op actions on PostgreSQL"
    yield Line(work, "a second", postgres["rate"], "on SQLite", sqlite["rate"])


SUITES = {
    row.__name__: row
    for row in (
        farm,
        bursts,
        cold,
        quiet,
        wait,
        rules,
        packing,
        hardware.cells,
        hardware.gpus,
        alibaba,
        balance,
        hbal,
        drains,
        hspace.headroom,
        opennebula,
        failover,
        console.top,
    )
}
