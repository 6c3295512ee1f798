"""Runs over time, in a fixed number of lines however many hosts there are.

All runs share one time axis and one scale, so that their charts can be compared by eye.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from vmplan.cluster.columns import Floats
from vmplan.simulation.run import Run
from vmplan.simulation.shares import lost_periods, mean_levels, wait_periods
from vmplan.values import span

MAX_LANES = 10

_BLOCKS, _ASCII = "·▁▂▃▄▅▆▇█", " .:-=+*#@"
_WIDEST_LABEL = 24
_WIDEST = 120


class Strip:
    """Draws sparklines on one time axis, each with a label in the left margin."""

    def __init__(self, labels: Iterable[str], end: float, options: ConsoleOptions) -> None:
        self.glyphs = _ASCII if options.ascii_only else _BLOCKS
        self._margin = min(max(Text(label).cell_len for label in labels), _WIDEST_LABEL) + 1
        self._width = max(min(options.max_width, _WIDEST) - self._margin, 10)
        self.edges = np.linspace(0, end or 1, self._width + 1)

    def line(
        self, label: str, cells: Floats, full_scale: float, style: str, floor: bool = True
    ) -> Text:
        """One sparkline. Without `floor` a zero is blank, as in a tall chart's upper lines."""
        text, glyphs = Text(_shortened(label, self._margin - 1)), self.glyphs
        text.align("left", self._margin)
        for level in np.ceil(cells / (full_scale or 1) * (len(glyphs) - 1) - 1e-6).astype(int):
            text.append(glyphs[level] if level or floor else " ", style if level else "dim")
        return text

    def axis(self) -> Text:
        end = self.edges.item(-1)
        text = "0s".ljust(self._width // 2) + span(end / 2)
        return Text(" " * self._margin + text + span(end).rjust(self._width - len(text)), "dim")


class TimelineView:
    """For each run: the VMs that wait, and the actions under way on each host or band of hosts."""

    def __init__(self, hosts: Sequence[str], runs: Mapping[str, Run], lanes: int = MAX_LANES):
        """The hosts are split into up to `lanes` bands of one line each. 0 shows only the VMs."""
        size = math.ceil(len(hosts) / (lanes or 1))
        self._bands = [hosts[i : i + size] for i in range(0, len(hosts), size)] if lanes else []
        self._runs = runs
        self._end = max(run.duration for run in runs.values())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        names = [f"{b[0]} +{len(b) - 1}" if len(b) > 1 else b[0] for b in self._bands]
        labels = ["VMs waiting", *names] if names else list(self._runs)
        strip = Strip(labels, self._end, options)
        edges, line = strip.edges, strip.line
        # With no lanes, a VM that is sent and then waits for a download would not show at all.
        periods, what = (wait_periods, "waiting") if names else (lost_periods, "losing time")
        waiting = {
            name: mean_levels(periods(run.results), edges) for name, run in self._runs.items()
        }
        busy = {name: self._lanes(run, edges) for name, run in self._runs.items()}
        most_waiting = max(cells.max() for cells in waiting.values())
        most_busy = max((cells.max() for lanes in busy.values() for cells in lanes), default=0)
        for name in self._runs:
            if names:
                yield Text(f"\n{name}: simulated timeline", "bold")
            yield line("VMs waiting" if names else name, waiting[name], most_waiting, "yellow")
            for label, cells in zip(names, busy[name], strict=True):
                yield line(label, cells, most_busy, "cyan")
        yield strip.axis()
        key = f"At {strip.glyphs[-1]}, VMs {what}: {count_text(most_waiting)}"
        if names:
            size = len(self._bands[0])
            where = f"a band of {size:,} hosts" if size > 1 else "a host"
            key += f"; actions under way on {where}: {count_text(most_busy)}"
        yield Text(key, "dim")

    def _lanes(self, run: Run, edges: Floats) -> list[Floats]:
        if not self._bands:
            return []
        lane_of = {host: lane for lane, band in enumerate(self._bands) for host in band}
        periods: list[list[tuple[float, float]]] = [[] for _ in self._bands]
        for job in run.jobs:
            for lane in {lane_of[host] for host in job.hosts}:
                periods[lane].append((job.start, min(job.end, run.duration)))
        return [mean_levels(lane, edges) for lane in periods]


def _shortened(label: str, width: int) -> str:
    """Long host names differ at their ends as often as at their starts, so both are kept."""
    half = (width - 2) // 2
    return label if len(label) <= width else f"{label[:half]}..{label[half + 2 - width :]}"


def count_text(count: float) -> str:
    """A mean count, to two figures or more."""
    return f"{count:,.0f}" if count >= 10 else f"{count:.2g}"


def wait_text(time: float | None) -> str:
    """A wait, to a tenth of a second if it is short. None is a wait that never ended."""
    if time is None:
        return "never"
    return f"{time:.1f}s" if time < 120 else span(time)
