"""Simulated waits under OpenNebula 7's rules and vmplan's: the Huawei workload, and the farm."""

import functools
import json
from pathlib import Path

import attrs

from benchmarks.trial import Figures, require
from vmplan import Limits
from vmplan.console.simulate import DEMO
from vmplan.formats.scenario_file import read_scenario
from vmplan.simulation.baseline import baseline
from vmplan.simulation.controlled import controlled
from vmplan.simulation.figures import figures_of
from vmplan.simulation.run import simulate
from vmplan.simulation.steps import Step, set_up

NO_CAPS = {"limits": Limits(per_host=None, per_cluster=None)}
STEPS = [
    ("OpenNebula 7's rules", baseline, {}),
    ("Merging alone", functools.partial(baseline, merges=True), {}),
    ("vmplan", controlled, {}),
    ("vmplan with no caps", controlled, NO_CAPS),
]
RANKS = {"p50": "median", "p95": "95th percentile"}

FARMS = {
    "farm": {},
    "bursts": {"burst = 1": "burst = 40"},
    "cold": {'images = "*"': "", "count = 336": "count = 0"},
    "quiet": {"count = 384": "count = 96", "count = 336": "count = 84"},
}
"""Each case with its edits of the farm's scenario file."""

SCENARIO = """
[limits]
per_cluster = 60

[window]
count = 7
age = 10

[[hosts]]
csv = {hosts}
resources.cpu = {{ column = ["CPU1", "CPU2"] }}
resources.memory = {{ column = ["RAM1", "RAM2"], scale = 1024 }}

[[vms]]
csv = {vms}
resources.cpu = {{ column = "flavor_vcpus" }}
resources.memory = {{ column = "flavor_ram", scale = 1024 }}
rate = 2
boot = 10
download = 240
download_share = 0.02
"""


def scenario(data: Path) -> str:
    hosts, vms = (
        json.dumps(str(data.resolve() / name), ensure_ascii=False)
        for name in ("PM_res.csv", "VM_data_C1.csv")
    )
    return SCENARIO.format(hosts=hosts, vms=vms)


def play(data: str, step: int, seed: int, shrink: int) -> Figures:
    """The percentiles of the wait under one of `STEPS`."""
    (path := Path("huawei.toml")).write_text(scenario(Path(data)), encoding="utf-8")
    case = read_scenario(path)
    guests = case.guests[: len(case.guests) // shrink]
    title, scheduler, changes = STEPS[step]
    run = figures_of(simulate(attrs.evolve(case, seed=seed, guests=guests, **changes), scheduler))
    require(not run.never_started, f"{title}: some VMs never started")
    return {rank: float(getattr(run.wait, rank)) for rank in RANKS}


def farm(case: str, step: str, seed: int, shrink: int) -> Figures:
    """The time lost on one of `FARMS`, in one step of the comparison."""
    text = DEMO.read_text(encoding="utf-8")
    for old, new in FARMS[case].items():
        require(old in text, f"the farm's scenario has no {old!r}")
        text = text.replace(old, new)
    (path := Path("farm.toml")).write_text(text, encoding="utf-8")
    whole = read_scenario(path)
    part = attrs.evolve(whole, seed=seed, guests=whole.guests[::shrink])
    run = figures_of(simulate(*set_up(part, Step(step))))
    require(not run.never_started, f"{case}, {step}: some VMs never started")
    last = max(vm.requested_at for vm in run.vms)
    return {
        "p95": run.time_lost.p95,
        "p99": run.time_lost.p99,
        "mean": run.mean_time_lost,
        "downloads": run.downloads,
        "backlog": sum(vm.running_at > last for vm in run.vms),
    }
