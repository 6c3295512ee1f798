"""The figures of one or several runs, side by side. Each part says that it is simulated."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from vmplan.console.findings_view import findings
from vmplan.console.shares_view import SharesView
from vmplan.console.steps_view import TITLES, StepsView
from vmplan.console.timeline_view import MAX_LANES, TimelineView, wait_text
from vmplan.formats.scenario import Scenario
from vmplan.simulation.figures import Figures, figures_of
from vmplan.simulation.run import Run
from vmplan.simulation.steps import Step, own_step
from vmplan.values import counted, span

_HEADS = {
    Step.OPENNEBULA: "OpenNebula\n7 rules",
    Step.NO_PREFETCH: "vmplan, no\nprefetch",
    Step.PREFETCH: "with\nprefetch",
    Step.ANNOUNCED: "images\nannounced",
}
"""Titles that are narrow enough for four columns."""


def simulation_view(name: str, scenario: Scenario, runs: Mapping[Step, Run]) -> RenderableType:
    figures = {step: figures_of(run) for step, run in runs.items()}
    all_steps = len(runs) == len(Step)
    titles = TITLES if all_steps else {step: _short_title(step) for step in runs}
    heads = _HEADS if all_steps else titles
    parts: list[RenderableType] = [_heading(name, scenario), Text()]
    if all_steps:
        parts += [StepsView(scenario, figures), Text()]
    parts.append(_table(scenario, {heads[step]: each for step, each in figures.items()}))
    if warnings := list(_backlogs(titles, figures)):
        parts += [Text(), *warnings]
    if len(runs) == 2:
        parts += [Text(), _verdict(figures[own_step(scenario)], figures[Step.OPENNEBULA])]
    for step, each in figures.items():
        parts += findings(titles[step], each)
        if each.queues:
            parts.append(SharesView(runs[step], each.queues))
    if all_steps:
        parts.append(Text())
    hosts, titled = [host.id for host in scenario.hosts], {titles[s]: runs[s] for s in runs}
    return Group(*parts, TimelineView(hosts, titled, 0 if all_steps else MAX_LANES))


def summary_view(name: str, scenario: Scenario, runs: Mapping[Step, Run]) -> RenderableType:
    """The chart of the four steps alone, which fits one screen."""
    figures = {step: figures_of(run) for step, run in runs.items()}
    return Group(
        _heading(name, scenario), StepsView(scenario, figures), *_backlogs(TITLES, figures)
    )


def _short_title(step: Step) -> str:
    return TITLES[step] if step is Step.OPENNEBULA else "vmplan"


def _backlogs(titles: Mapping[Step, str], figures: Mapping[Step, Figures]) -> Iterator[Text]:
    warning = "the backlog keeps growing, so a longer run may lose more."
    for step, each in figures.items():
        if each.backlog_grows:
            yield Text(f"{titles[step]}: {warning}", "yellow")


def _heading(name: str, scenario: Scenario) -> Text:
    adopted = sum(guest.host is not None for guest in scenario.guests)
    facts = [
        counted(len(scenario.hosts), "host"),
        f"{counted(len(scenario.guests) - adopted, 'VM')} requested",
    ]
    if adopted:
        facts.append(f"{adopted:,} running")
    facts.append(f"seed {scenario.seed}")
    return Text.assemble((f"Simulated: {name}", "bold"), f" ({', '.join(facts)})")


def _table(scenario: Scenario, figures: Mapping[str, Figures]) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=len(figures) > 2
    )
    table.add_column("simulated")
    for title in figures:
        table.add_column(title, justify="right")

    def row(label: str, cell: Callable[[Figures], str], style: str = "") -> None:
        table.add_row(Text(label), *(Text(cell(each)) for each in figures.values()), style=style)

    if any(each.vms for each in figures.values()):
        row(
            "VMs started",
            lambda f: (
                f"{f.started:,} of {len(f.vms):,}" if f.never_started else f"all {f.started:,}"
            ),
        )
        row("wait until sent: median", lambda f: wait_text(f.wait.p50))
        row("  95th percentile", lambda f: wait_text(f.wait.p95), "bold")
        row("  99th percentile", lambda f: wait_text(f.wait.p99))
        row("  longest", lambda f: wait_text(f.wait.max))
        row("time to running: median", lambda f: wait_text(f.time_to_running.p50))
        row("  95th percentile", lambda f: wait_text(f.time_to_running.p95))
        row("  longest", lambda f: wait_text(f.time_to_running.max))
        row("time lost: mean", lambda f: wait_text(f.mean_time_lost))
        row("  95th percentile", lambda f: wait_text(f.time_lost.p95), "bold")
    if any(each.downloads for each in figures.values()):
        row("downloads: all / failed", lambda f: f"{f.downloads:,} / {f.failed_downloads:,}")
    slots = _slots(scenario)
    label = "slots in use" + ("" if slots is None else f", of {slots:,}")
    row(f"{label}: mean / peak", lambda f: f"{f.slots.mean:,.1f} / {f.slots.peak:,}")
    row("failed / timed out", lambda f: f"{f.failures:,} / {f.timeouts:,}")
    if any(each.migrations for each in figures.values()):
        row("migrations", lambda f: f"{f.migrations:,}")
    row("length of the run", lambda f: span(f.duration))
    return table


def _slots(scenario: Scenario) -> int | None:
    """The most actions that the caps allow at once."""
    limits = scenario.limits
    by_cluster: defaultdict[str, float] = defaultdict(float)
    for host in scenario.hosts:
        by_cluster[host.cluster] += limits.hosts.get(host.id, limits.per_host) or math.inf
    total = sum(
        min(slots, limits.clusters.get(cluster, limits.per_cluster) or math.inf)
        for cluster, slots in by_cluster.items()
    )
    return None if total == math.inf else int(total)


def _verdict(ours: Figures, theirs: Figures) -> Text:
    mine, other = ours.wait.p95, theirs.wait.p95
    if mine is None or other is None:
        return Text("The 95th-percentile waits cannot be compared: too many VMs never started.")
    if mine == other:
        change = "the same"
    elif min(mine, other) == 0 or max(mine, other) < 1.1 * min(mine, other):
        change = f"{wait_text(abs(mine - other))} {'shorter' if mine < other else 'longer'}"
    else:
        ratio = max(mine, other) / min(mine, other)
        decimals = 1 if ratio < 10 else 0
        change = f"{ratio:,.{decimals}f} times {'shorter' if mine < other else 'longer'}"
    return Text.assemble(
        "Under vmplan, the simulated 95th-percentile wait is ", (change, "bold"), "."
    )
