"""The chart of a comparison: the time that VMs lose at each step, and the downloads it takes."""

import math
from collections.abc import Iterator, Mapping

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from vmplan.console.layout import Row, fitted, table
from vmplan.formats.scenario import Scenario
from vmplan.simulation.figures import Figures
from vmplan.simulation.steps import DEFAULT_NOTICE, Step
from vmplan.values import counted, span

TITLES = {
    Step.OPENNEBULA: "OpenNebula 7 rules",
    Step.NO_PREFETCH: "vmplan, no prefetch",
    Step.PREFETCH: "vmplan with prefetch",
    Step.ANNOUNCED: "vmplan, images announced",
}
_STYLES = dict(zip(Step, ("red", "yellow", "cyan", "green"), strict=True))
_NOTES = {
    Step.OPENNEBULA: "one plan at a time",
    Step.NO_PREFETCH: "plans merge",
    Step.PREFETCH: "VMs boot beside downloads",
    Step.ANNOUNCED: "hosts fetch them ahead",
}
_WIDEST = 110
_BESIDE_BARS = 53
"""The columns that the labels and the numbers take."""
_OFF_SCALE = 3
"""A bar this many times as long as the next longest is broken off, so that the others show."""


class StepsView:
    def __init__(self, scenario: Scenario, figures: Mapping[Step, Figures]) -> None:
        self._scenario = scenario
        self._figures = figures

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, ascii_only = min(options.max_width, _WIDEST), options.ascii_only
        length, scale = max(width - _BESIDE_BARS, 5), self._scale()
        rows: list[Row] = []
        for step, figures in self._figures.items():
            labels = Text(TITLES[step], "bold"), Text(_NOTES[step], "dim"), Text()
            downloads = f"{figures.downloads:9,}", "", ""
            for label, (name, lost), count in zip(
                labels, _losses(figures).items(), downloads, strict=True
            ):
                if lost is None:
                    cell = Text(f"endless: {counted(figures.never_started, 'VM')} never ran", "dim")
                else:
                    cell = _bar(lost, scale, length, _STYLES[step], ascii_only)
                rows.append((label, name, cell, count))
            rows.append(("", "", "", ""))
        heads = "", "", "simulated time lost per VM".ljust(length + 9), "downloads"
        yield from fitted(table(heads, rows), width, ascii_only)
        yield from Text(" ".join(self._method()), "dim").wrap(console, width)

    def _scale(self) -> float:
        """The seconds that a full bar stands for."""
        *_, second, most = sorted(
            max(lost or 0 for lost in _losses(each).values()) for each in self._figures.values()
        )
        return 1.15 * second if most > _OFF_SCALE * second > 0 else most

    def _method(self) -> Iterator[str]:
        scenario, window = self._scenario, self._scenario.window
        yield "Time lost is from request to running, less the boot itself."
        yield "All steps have the same VMs and caps,"
        if window.age:
            yield f"and a window of {window.count:,} VMs or {span(window.age)};"
        else:
            yield "and plan with no window;"
        yield "prefetches have slots of their own."
        if scenario.announce is not None or not scenario.announces:
            notice = DEFAULT_NOTICE if scenario.announce is None else scenario.announce
            yield f"Announcements come up to {span(notice)} ahead."
        warm = {host.id for host in scenario.hosts if host.images}
        warm |= {guest.host for guest in scenario.guests if guest.host and guest.vm.image}
        if cold := len(scenario.hosts) - len(warm):
            yield f"The figures include a cold start: {cold:,} of the hosts begin with no image."
        else:
            yield "The hosts start warm."


def _losses(figures: Figures) -> dict[str, float | None]:
    lost = figures.time_lost
    return {"mean": figures.mean_time_lost, "p95": lost.p95, "p99": lost.p99}


def _bar(lost: float, scale: float, length: int, style: str, ascii_only: bool) -> Text:
    """A bar with its number. One that is off the scale is broken near its end."""
    full, half, gap = ("#", "", "//") if ascii_only else ("█", "▌", "╱╱")  # noqa: RUF001
    if lost > scale:
        cells = full * (length - 4) + gap + full * 2
    else:
        halves = math.floor(2 * length * lost / (scale or 1) + 0.5)
        cells = full * (halves // 2) + half * (halves % 2)
    number = f"{lost:.1f} s" if lost < 10 else f"{lost:,.0f} s"
    return Text.assemble((cells, style), " " if cells else "", (number, "bold"))
