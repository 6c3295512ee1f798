"""The default rows: which trials each runs, at what size, and its targets."""

import functools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.fleet_wide import DATABASE
from benchmarks.report import Line
from benchmarks.trial import Bench, Figures, deferred, python, require, trial
from benchmarks.workload import VMS_PER_HOST

_VMS = 50_000
_FLAT = 0.1
"""By how much the end of a long run may be worse than its start."""
_PEERS = (
    ("huey", "1 worker", 1),
    ("huey", "30 workers", 30),
    ("DBOS", "queued", True),
    ("DBOS", "called from threads", False),
    ("procrastinate", "4 connections", 4),
    ("procrastinate", "30 connections", 30),
)
"""Each peer's two settings. Which is faster depends on the machine, so the better one counts."""


def limit(bench: Bench) -> Iterator[Line]:
    """durable no-op actions, beside a bare aiosqlite loop"""
    count = 30_000 // bench.shrink
    ours, bare = bench.interleave(
        deferred("durable.executor", count), deferred("durable.bare", count)
    )
    work, beside = f"{count:,} durable no-op actions", "a bare aiosqlite loop"
    yield Line(work, "a second", ours["rate"], beside, bare["rate"], least=0.25)


def peers(bench: Bench) -> Iterator[Line]:
    """the same, beside huey, DBOS and procrastinate"""
    count = 2_000 // bench.shrink
    ours, *others = bench.interleave(
        deferred("durable.executor", count),
        *(
            deferred(f"peers.{peer.lower()}", count, setting, postgres=peer != "huey")
            for peer, _, setting in _PEERS
        ),
    )
    tried = defaultdict(dict)
    for (peer, words, _), other in zip(_PEERS, others, strict=True):
        tried[peer][f"{peer}, {words}"] = other["rate"]
    for rates in tried.values():
        best, rate = max(rates.items(), key=lambda entry: statistics.median(entry[1]))
        yield Line(
            f"{count:,} durable no-op actions", "a second", ours["rate"], best, rate, least=5
        )


def dispatch(bench: Bench) -> Iterator[Line]:
    """a dispatch pass with 100,000 actions waiting, beside 1,000"""
    many, count = 100_000 // bench.shrink, 1_000 // bench.shrink
    sizes = (1_000, 100), (many, 100), (many, many // 10)
    few, *crowds = bench.interleave(*(deferred("dispatch.passes", *size, count) for size in sizes))
    for (_, hosts), crowd in zip(sizes[1:], crowds, strict=True):
        work = f"A dispatch pass, {many:,} waiting on {hosts:,} hosts"
        yield Line(work, "µs", crowd["cost"], "1,000 on 100", few["cost"], most=2)


def placing(bench: Bench) -> Iterator[Line]:
    """placing 50,000 VMs on 5,000 hosts, beside a bare numpy loop"""
    count = _VMS // bench.shrink
    shapes, bare, groups, distinct, bare_distinct = bench.interleave(
        deferred("placing.planner", count, "shapes"),
        deferred("placing.bare", count, "shapes"),
        deferred("placing.planner", count, "groups"),
        deferred("placing.planner", count, "distinct"),
        deferred("placing.bare", count, "distinct"),
    )
    for mix, ours, other, least in (
        ("20 shapes", shapes, bare, 0.5),
        ("all distinct", distinct, bare_distinct, 0.5),
        ("a fifth in groups", groups, bare, 0.25),
    ):
        work = f"Placing {count:,} VMs on {count // VMS_PER_HOST:,} hosts, {mix}"
        yield Line(work, "a second", ours["rate"], "a bare numpy loop", other["rate"], least=least)


def running(bench: Bench) -> Iterator[Line]:
    """request to running for those VMs: time, memory and the event loop's longest stall"""
    count = _VMS // bench.shrink
    whole, tenth = bench.interleave(
        deferred("fleet_wide.to_running", count), deferred("fleet_wide.to_running", count // 10)
    )
    work, beside = f"Request to running, {count:,} VMs", "a tenth of the VMs and hosts"
    yield Line(work, "s", whole["seconds"], beside, tenth["seconds"], most=15)
    yield Line("Peak memory meanwhile", "MiB", whole["memory"], most=500)
    yield Line("The event loop's longest stall meanwhile", "ms", whole["stall"], most=100)


def backlog(bench: Bench) -> Iterator[Line]:
    """a fresh request behind 20,000 VMs that fit nowhere, beside 2,000"""
    count = 20_000 // bench.shrink
    for obstacle, words in ("label", "need a label that no host has"), ("room", "find no room"):
        many, few = bench.interleave(
            deferred("backlog.fresh_request", count, obstacle),
            deferred("backlog.fresh_request", count // 10, obstacle),
        )
        work = f"A fresh request behind {count:,} VMs that {words}"
        yield Line(work, "ms", many["cost"], f"behind {count // 10:,}", few["cost"], most=2)


def restart(bench: Bench) -> Iterator[Line]:
    """a restart and `vmplan status` with 50,000 VMs, as whole processes"""
    count = _VMS // bench.shrink
    for words, fill in ("running", "to_running"), ("with unsent deploys", "to_backlog"):
        with tempfile.TemporaryDirectory(prefix="vmplan-bench.") as folder:
            trial(f"fleet_wide.{fill}", count, folder=folder)
            # This also leaves the console's bytecode cached.
            counts = json.loads(_status(folder, "--json"))["counts"]
            seen = counts["vms_running"] + counts["vms_starting"]
            require(seen == count, f"the status shows {seen} of {count} VMs")
            started, shown = bench.interleave(
                functools.partial(_time_restart, count, folder),
                functools.partial(_time_status, folder),
            )
        yield Line(f"Restart, {count:,} VMs {words}", "s", started["seconds"], most=3)
        yield Line(f"`vmplan status`, {count:,} VMs {words}", "s", shown["seconds"], most=1)


def _status(folder: str, *options: str) -> str:
    return python("-m", "vmplan", "status", "--db", DATABASE, *options, folder=folder)


def _time_restart(count: int, folder: str) -> Figures:
    return trial("fleet_wide.restart", count, time.time(), folder=folder)


def _time_status(folder: str) -> Figures:
    began = time.perf_counter()
    _status(folder)
    return {"seconds": time.perf_counter() - began}


def million(bench: Bench) -> Iterator[Line]:
    """a million actions through one executor, beside its first 100,000"""
    count = 1_000_000 // bench.shrink
    (run,) = bench.interleave(deferred("durable.endurance", count))
    for name, unit, bound in (
        ("memory", "MiB", {"most": 1 + _FLAT}),
        ("database", "MiB", {"most": 1 + _FLAT}),
        ("events", "stored", {"most": 1 + _FLAT}),
        ("rate", "a second", {"least": 1 - _FLAT}),
    ):
        work, beside = f"{name.title()} after {count:,} actions", f"after {count // 10:,}"
        yield Line(work, unit, run[f"{name} 10"], beside, run[f"{name} 1"], **bound)


ROWS = {
    row.__name__: row
    for row in (limit, peers, dispatch, placing, running, backlog, restart, million)
}
