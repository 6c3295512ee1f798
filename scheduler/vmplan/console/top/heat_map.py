"""A heat map of all hosts. The colour shows the fullest resource, and a mark the host's slots."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from vmplan.console.names import shortened
from vmplan.console.sections import rule

# The brightness grows with the load, so that the map also reads without colour.
_STEPS = 0.01, 0.25, 0.5, 0.75, 0.9
_HEAT = (
    "white on #23233c",
    "white on #3b2f7a",
    "white on #7a2f86",
    "white on #bd3f66",
    "black on #ee7440",
    "black on #fcc93c",
)
_DOWN = "bold #ff5f5f on black"
IDLE, BUSY, FULL, CLOSED, DOWN = MARKS = " •●-x"
"""From best to worst. A cell of several hosts shows their worst mark."""


class HostHeat(NamedTuple):
    name: str
    load: float
    mark: str


def heat_map(hosts: Sequence[HostHeat], width: int, height: int) -> list[Text]:
    """A title, and at most `height` lines of the largest cells at which all hosts fit."""
    if not hosts:
        return [rule(Text("Hosts: none", "dim"), width)]
    room, longest_name = max(width - 1, 1), max(len(host.name) for host in hosts)
    sizes = (
        size for size in (min(longest_name, 20) + 9, 6, 2) if len(hosts) <= room // size * height
    )
    size = next(sizes, 1)
    per_cell = math.ceil(len(hosts) / (room * max(height, 1)))
    cells = [_merged(hosts[start : start + per_cell]) for start in range(0, len(hosts), per_cell)]
    lines = [_title(per_cell, width)]
    for start in range(0, len(cells), room // size):
        lines.append(Text(" "))
        row = cells[start : start + room // size]
        if size > 2:
            for cell in row:
                lines[-1].append(_label(cell, size), _style(cell)).append(" ")
        else:
            for style, run in itertools.groupby(row, _style):
                lines[-1].append("".join(cell.mark.ljust(size) for cell in run), style)
    return lines


def _style(cell: HostHeat) -> str:
    return _DOWN if cell.mark == DOWN else _HEAT[bisect.bisect(_STEPS, cell.load)]


def _merged(hosts: Sequence[HostHeat]) -> HostHeat:
    mark = max((host.mark for host in hosts), key=MARKS.index)
    return HostHeat(hosts[0].name, sum(host.load for host in hosts) / len(hosts), mark)


def _label(host: HostHeat, size: int) -> str:
    load = f"{min(host.load, 9.99):4.0%}{host.mark}"
    if size == 6:
        return load
    name = shortened(host.name)
    name.truncate(size - 9, pad=True)
    return f" {name.plain} {load} "


def _title(per_cell: int, width: int) -> Text:
    title = Text.assemble(
        ("Hosts", "bold"), f" ({per_cell:,} a cell)" if per_cell > 1 else "", "  0 "
    )
    for style in _HEAT:
        title.append(" ", style)
    legend = f"{BUSY} busy  {FULL} no slot  {CLOSED} closed  {DOWN} down"
    return rule(title.append(" full  ").append(legend, "dim"), width)
