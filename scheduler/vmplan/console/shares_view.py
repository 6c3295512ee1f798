"""Each queue's share of the hosts over a run, all on one scale, with its waiting VMs."""

import numpy as np
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from vmplan.console.timeline_view import Strip, count_text, wait_text
from vmplan.simulation.figures import QueueFigures
from vmplan.simulation.run import Run
from vmplan.simulation.shares import QueueShares, mean_levels, wait_periods

_MAX_QUEUES = 10
_LINES = 12
"""How many lines the charts of all queues have together."""
_TALLEST = 4
_COLOURS = "green", "magenta", "blue", "cyan"
_WAITING = "VMs waiting"


class SharesView:
    def __init__(self, run: Run, queues: list[QueueFigures]) -> None:
        self._run = run
        self._shares = QueueShares(run)
        largest = sorted(queues, key=lambda each: -sum(each.share))[:_MAX_QUEUES]
        self._queues = sorted(largest, key=lambda each: each.queue)
        self._hidden = len(queues) - len(largest)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text()
        yield self._table()
        if self._hidden:
            yield Text(f"and {self._hidden:,} smaller queues; --json lists them all")
        names, shares = [each.queue for each in self._queues], self._shares
        strip = Strip([*names, _WAITING], self._run.duration, options)
        edges = strip.edges
        held = [shares.over_time(shares.usage(name, edges), edges) for name in names]
        waiting = [mean_levels(wait_periods(shares.results[name]), edges) for name in names]
        top, most_waiting = np.max(held), np.max(waiting)
        height = max(1, min(_LINES // len(names), _TALLEST))
        yield Text("\nvmplan: simulated share of the hosts, by queue", "bold")
        for index, name in enumerate(names):
            step, colour = top / height, _COLOURS[index % len(_COLOURS)]
            for row in reversed(range(height)):
                cells = np.clip(held[index] - row * step, 0, step)
                label = name if row == 0 else ""
                yield strip.line(label, cells, step, colour, floor=row == 0)
            if height > 1:
                yield strip.line(_WAITING, waiting[index], most_waiting, "yellow")
        yield strip.axis()
        key = f"At full height, a share of {top:.0%}"
        if height > 1:
            key += f"; VMs waiting: {count_text(most_waiting)}"
        yield Text(key, "dim")

    def _table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        table.add_column("queue", overflow="fold")
        for title in "guarantee", "maximum", "mean", "started", "p95 wait", "preempted":
            table.add_column(title, justify="right", no_wrap=True)
        for each in self._queues:
            limits = each.guarantee, each.maximum
            table.add_row(
                Text(each.queue),
                *(f"{float(self._shares.share(limit)):.0%}" if limit else "-" for limit in limits),
                f"{np.mean(each.share):.0%}",
                f"{each.started:,} of {each.started + each.never_started:,}",
                wait_text(each.wait.p95) if each.started or each.never_started else "-",
                f"{each.preempted:,}",
            )
        return table
