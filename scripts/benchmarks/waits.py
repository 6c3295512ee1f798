"""Simulated waits on the Huawei workload, from OpenNebula 7's rules to no caps at all."""

import functools
import json
import math
from pathlib import Path

import attrs

from benchmarks.trial import Figures, require
from vmplan import Limits
from vmplan.formats.scenario_file import read_scenario
from vmplan.simulation.baseline import baseline
from vmplan.simulation.controlled import controlled
from vmplan.simulation.figures import figures_of
from vmplan.simulation.run import simulate

NO_CAPS = {"limits": Limits(per_host=None, per_cluster=None)}
STEPS = [
    ("OpenNebula 7's rules", "a new plan is dropped", baseline, {}),
    ("Merging alone", "a pass stops at a busy host", functools.partial(baseline, merges=True), {}),
    ("Merging with skipping", "vmplan", controlled, {}),
    ("No caps at all", "the floor: the window alone", controlled, NO_CAPS),
]
RANKS = "p50", "p95", "p99"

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
    title, _, scheduler, changes = STEPS[step]
    run = figures_of(simulate(attrs.evolve(case, seed=seed, guests=guests, **changes), scheduler))
    require(not run.never_started, f"{title}: some VMs never started")
    waits = {rank: float(getattr(run.wait, rank)) for rank in RANKS}
    return {"vms": len(guests), "hosts": len(case.hosts), **waits}


def chart(medians: list[list[float]], caption: str) -> str:
    """Two bars for each step, on a linear scale, and on white so that it reads on any page."""
    width, left, longest, top, pitch = 680, 200, 410, 76, 52
    series = [("median", "#8ab4dc"), ("95th percentile", "#1f5c99")]
    scale = longest / (max(row[1] for row in medians) or math.inf)
    height = top + pitch * len(STEPS)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'

    def box(x: float, y: float, length: float, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>'

    grey, bold = 'font-size="12" fill="#57606a"', 'font-weight="bold"'
    title = "Simulated wait from a VM's request until its deploy is sent"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(16, 26, title, f'font-size="15" {bold}'),
        text(16, 48, f"Huawei workload, {caption}", grey),
    ]
    for x, (name, colour) in zip((440, 530), series, strict=True):
        parts += [box(x, 36, 15, colour), text(x + 20, 48, name, grey)]
    for step, ((name, note, _, _), row) in enumerate(zip(STEPS, medians, strict=True)):
        y = top + pitch * step
        parts += [text(16, y + 12, name, bold), text(16, y + 29, note, grey)]
        for offset, seconds, (_, colour) in zip((0, 17), row, series, strict=False):
            label = f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
            parts.append(box(left, y + offset, seconds * scale, colour))
            parts.append(text(left + seconds * scale + 6, y + offset + 12, label))
    return "\n".join([*parts, "</svg>\n"])
