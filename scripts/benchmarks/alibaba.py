"""The Alibaba trace through `vmplan simulate`, on a modelled fleet with queues and quotas."""

import csv
import itertools
import json
import resource
import time
import tomllib
from collections import Counter
from collections.abc import Set
from pathlib import Path

import attrs

from benchmarks.never_started import Finding, Request, Verdict, findings
from benchmarks.trial import Figures, python, require
from benchmarks.workload import read_csv

QUEUES, USERS = 4, 12
HEADROOM = 0.97
"""Each limit is this fraction of the trace's peak demand, so that every limit binds."""

SCENARIO = """
policy = "pack"
limits = { per_host = 2, per_cluster = 200 }
window = { age = 10, retry = 3600 }

[[hosts]]
id = "cpu"
count = 2400
cluster = "CN"
resources = { cpu = 192, memory = 1048576, disk = 4000, rdma = 200 }

[[hosts]]
id = "gpu"
count = 550
cluster = "HN"
resources = { cpu = 128, gpu = 8, memory = 1048576, disk = 6000, rdma = 400 }

[[applications]]
csv = "applications.csv"
id.column = "app_name"
user.column = "user"
queue.column = "queue"

[[vms]]
csv = "vms.csv"
id.column = "instance_sn"
application.column = "app_name"
cluster.column = "role"
at = { column = "creation_time", scale = 1 }
lifetime.column = "lifetime"
groups = [{ name.column = "group", limit.column = "max_instance_per_node" }]
resources.cpu.column = "cpu_request"
resources.gpu.column = "gpu_request"
resources.rdma.column = "rdma_request"
resources.disk.column = "disk_request"
resources.memory = { column = "memory_request", scale = 1024 }
boot = [20, 60]
shutdown = 5
"""


def write_scenario(rows: list[dict[str, str]], folder: Path) -> Path:
    """The trace has no owners, so its applications are dealt out to queues and users in turn."""
    numbers = {name: n for n, name in enumerate(dict.fromkeys(row["app_name"] for row in rows))}
    for row in rows:
        number, limit = numbers[row["app_name"]], row["max_instance_per_node"]
        row["queue"], row["user"] = f"serving.q{number % QUEUES}", f"user-{number % USERS}"
        # An application's roles, and a few of its releases, have limits of their own. -1 is none.
        row["group"] = "" if limit == "-1" else f"{row['app_name']}/{row['role']}/{limit}"
        start, end = float(row["scheduled_time"] or 0), row["deletion_time"]
        row["lifetime"] = str(float(end) - start) if end else ""
    _write_table(folder / "vms.csv", rows)
    _write_table(folder / "applications.csv", list({row["app_name"]: row for row in rows}.values()))

    text = SCENARIO
    for queue in sorted({row["queue"] for row in rows}):
        most = _limit([row for row in rows if row["queue"] == queue], "cpu_request")
        text += (
            f'\n[[queues]]\nname = "{queue}"\nguarantee.cpu = {most // 2}\nmaximum.cpu = {most}\n'
        )
    for user in sorted({row["user"] for row in rows}):
        most = _limit([row for row in rows if row["user"] == user], "gpu_request")
        text += f'\n[[quotas]]\nuser = "{user}"\nresources.gpu = {most}\n'
    (folder / "alibaba.toml").write_text(text, encoding="utf-8")
    return folder / "alibaba.toml"


def _write_table(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(rows)


def _limit(rows: list[dict[str, str]], column: str) -> int:
    steps = [(float(row["creation_time"] or 0), float(row[column])) for row in rows]
    steps += [(float(r["deletion_time"]), -float(r[column])) for r in rows if r["deletion_time"]]
    return round(HEADROOM * max(itertools.accumulate(amount for _, amount in sorted(steps))))


def trace_never_started(scenario: Path, started: Set[str]) -> Counter[Verdict]:
    """Count the VMs of each verdict, and list them in never-started.csv beside the scenario."""
    tenants = tomllib.loads(scenario.read_text(encoding="utf-8"))
    limits = {f"cpu of {queue['name']}": queue["maximum"]["cpu"] for queue in tenants["queues"]}
    limits |= {f"gpu of {quota['user']}": quota["resources"]["gpu"] for quota in tenants["quotas"]}
    requests = [_request(row) for row in read_csv(scenario.with_name("vms.csv"))]
    found = list(findings(requests, limits, started))
    with scenario.with_name("never-started.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(attrs.fields_dict(Finding))
        table.writerows(map(attrs.astuple, found))
    return Counter(finding.verdict for finding in found)


def _request(row: dict[str, str]) -> Request:
    needs = {
        f"cpu of {row['queue']}": float(row["cpu_request"]),
        f"gpu of {row['user']}": float(row["gpu_request"]),
    }
    at = float(row["creation_time"] or 0)
    return Request(row["instance_sn"], at, needs, endless=not row["lifetime"])


def replay(data: str, shrink: int) -> Figures:
    """The simulation fails, and so does this trial, if the fleet sees a limit broken."""
    rows = read_csv(Path(data, "disaggregated_DLRM_trace.csv"), shrink)
    scenario = write_scenario(rows, Path())
    began = time.perf_counter()
    output = python("-m", "vmplan", "simulate", str(scenario), "--json", folder=".")
    seconds = time.perf_counter() - began
    run = json.loads(output)["runs"]["vmplan"]
    require(not run["interruptions"], "a VM was interrupted, which the verdicts do not allow for")
    started = {vm["vm"] for vm in run["vms"] if vm["running_at"] is not None}
    verdicts = trace_never_started(scenario, started)
    figures = {
        "vms": len(rows),
        "started": run["started"],
        **{verdict.value: verdicts[verdict] for verdict in Verdict},
        "seconds": seconds,
        "memory": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
        **{rank: wait for rank, wait in run["wait"].items() if wait is not None},
    }
    for queue in run["queues"]:
        figures[f"peak {queue['queue']}"] = round(max(queue["usage"]["cpu"]))
        figures[f"maximum {queue['queue']}"] = queue["maximum"]["cpu"]
    return figures
