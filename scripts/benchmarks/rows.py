"""The default rows: which trials each runs, at what size, and its targets."""

import contextlib
import functools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from benchmarks.fleet_wide import DATABASE
from benchmarks.report import Line
from benchmarks.trial import Bench, Figures, Results, deferred, python, require, trial
from benchmarks.workload import VMS_PER_HOST

_VMS = 50_000
_STALL = 100
_GROWTH = 13
"""How many times as long ten times the work may take."""
_FEATURES = (
    ("Rules: {:,} VMs in small groups", "feature_scale.rules", 1_000, True),
    ("Rules: one large rule among {:,} VMs", "feature_scale.big_rule", 1_000, True),
    ("Rules: {:,} VMs with expressions", "feature_scale.expressions", 1_000, True),
    ("Cells: {:,} VMs", "feature_scale.cells", 1_000, False),
    ("Devices: {:,} VMs", "feature_scale.devices", 1_000, False),
    ("Images: {:,} VMs", "feature_scale.images", 1_000, False),
    ("Queues: {:,}, with their applications", "tenant_scale.queues", 30, True),
    ("Backlog: working off {:,} VMs", "backlog.work_off", 1_000, True),
    ("Backlog: working off {:,} VMs under quotas", "tenant_scale.backlog", 1_000, True),
    ("Events of {:,} VMs, followed and replayed", "event_scale.events", 3_000, False),
)
"""Each one's words, its trial, its usual size, and whether the last release has it."""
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
    run = deferred("durable.executor", count)
    ours, bare, old = bench.interleave(
        run, deferred("durable.bare", count), bench.released(run, own=True)
    )
    work, beside = f"{count:,} durable no-op actions", "a bare aiosqlite loop"
    yield Line(
        work, "a second", ours["rate"], beside, bare["rate"], least=0.35, released=old["rate"]
    )


def peers(bench: Bench) -> Iterator[Line]:
    """the same, beside huey, DBOS and procrastinate"""
    count = 2_000 // bench.shrink
    ours, old, *others = bench.interleave(
        run := deferred("durable.executor", count),
        bench.released(run, own=True),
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
        work = f"{count:,} durable no-op actions"
        yield Line(work, "a second", ours["rate"], best, rate, least=7, released=old["rate"])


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
    for mix, words, least in (
        ("shapes", "20 shapes", 2),
        ("distinct", "all distinct", 0.5),
        ("groups", "a fifth in groups", 0.25),
    ):
        run = deferred("placing.planner", count, mix)
        ours, bare, old = bench.interleave(
            run,
            deferred("placing.bare", count, "shapes" if mix == "groups" else mix),
            bench.released(run, own=True),
        )
        work = f"Placing {count:,} VMs on {count // VMS_PER_HOST:,} hosts, {words}"
        rates = ours["rate"], "a bare numpy loop", bare["rate"]
        yield Line(work, "a second", *rates, least=least, released=old["rate"])


def _grown(bench: Bench, name: str, count: int, *, old: bool = True) -> list[Results]:
    """A trial at some size and at a tenth of it; then the same for the last release."""
    runs = deferred(name, count), deferred(name, count // 10)
    return bench.interleave(*runs, *(bench.released(run) if old else dict for run in runs))


def _growth(work: str, beside: str, results: list[Results]) -> Line:
    whole, tenth, old, old_tenth = (each["seconds"] for each in results)
    return Line(
        work, "s", whole, beside, tenth, most=_GROWTH, released=old, released_others=old_tenth
    )


def _to_running(bench: Bench, count: int, memory: int) -> Generator[Line, None, list[Results]]:
    whole, _, old, _ = results = _grown(bench, "fleet_wide.to_running", count)
    yield _growth(f"Request to running, {count:,} VMs", "a tenth of the VMs and hosts", results)
    yield Line("Peak memory meanwhile", "MiB", whole["memory"], most=memory, released=old["memory"])
    return results


def running(bench: Bench) -> Iterator[Line]:
    """request to running for those VMs: time, memory and the event loop's longest stall"""
    whole, _, old, _ = yield from _to_running(bench, _VMS // bench.shrink, 500)
    work = "The event loop's longest stall meanwhile"
    yield Line(work, "ms", whole["stall"], most=_STALL, released=old["stall"])


def tenfold(bench: Bench) -> Iterator[Line]:
    """request to running for 500,000 VMs on 50,000 hosts"""
    yield from _to_running(bench, 10 * _VMS // bench.shrink, 2048)


def readers(bench: Bench) -> Iterator[Line]:
    """the longest stall in a request, a sync and a release of 50,000 VMs, beside a reader"""
    count = _VMS // bench.shrink
    for words, rules, postgres in (
        ("", False, False),
        (", on PostgreSQL", False, True),
        (", most with rules, cells or GPUs", True, False),
    ):
        run = deferred("fleet_wide.with_readers", count, rules, postgres=postgres)
        ours, old = bench.interleave(run, dict if rules else bench.released(run))
        for call, stalls in ours.items():
            work = f"The longest stall beside a reader: `{call}` of {count:,} VMs{words}"
            yield Line(work, "ms", stalls, most=_STALL, released=old[call])


def features(bench: Bench) -> Iterator[Line]:
    """each feature at ten times its usual size"""
    for words, name, usual, released in _FEATURES:
        count = 10 * usual // bench.shrink
        results = _grown(bench, name, count, old=released)
        yield _growth(words.format(count), "a tenth of that", results)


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
        with contextlib.ExitStack() as stack:
            folder, old_folder = (
                stack.enter_context(tempfile.TemporaryDirectory(prefix="vmplan-bench."))
                for _ in range(2)
            )
            _fill(fill, count, folder)
            bench.released(functools.partial(_fill, fill, count, old_folder))()
            started, shown, old_started, old_shown = (
                each["seconds"]
                for each in bench.interleave(
                    functools.partial(_time_restart, count, folder),
                    functools.partial(_time_status, folder),
                    bench.released(functools.partial(_time_restart, count, old_folder)),
                    bench.released(functools.partial(_time_status, old_folder)),
                )
            )
        yield Line(f"Restart, {count:,} VMs {words}", "s", started, most=3, released=old_started)
        work, old = (
            "`vmplan status` on that database",
            {"released": old_shown, "released_others": old_started},
        )
        yield Line(work, "s", shown, "the restart", started, most=0.5, **old)


def _fill(name: str, count: int, folder: str, path: Sequence[Path] = ()) -> Figures:
    figures = trial(f"fleet_wide.{name}", count, folder=folder, path=path)
    # This also leaves the console's bytecode cached.
    counts = json.loads(_status(folder, path, "--json"))["counts"]
    seen = counts["vms_running"] + counts["vms_starting"]
    require(seen == count, f"the status shows {seen} of {count} VMs")
    return figures


def _status(folder: str, path: Sequence[Path], *options: str) -> str:
    return python("-m", "vmplan", "status", "--db", DATABASE, *options, folder=folder, path=path)


def _time_restart(count: int, folder: str, path: Sequence[Path] = ()) -> Figures:
    return trial("fleet_wide.restart", count, time.time(), folder=folder, path=path)


def _time_status(folder: str, path: Sequence[Path] = ()) -> Figures:
    began = time.perf_counter()
    _status(folder, path)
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
    for row in (
        limit,
        peers,
        dispatch,
        placing,
        running,
        readers,
        tenfold,
        features,
        backlog,
        restart,
        million,
    )
}
