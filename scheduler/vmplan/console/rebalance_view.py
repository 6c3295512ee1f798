"""A rebalancing's preview: each host's loads before and after, the moves, and the time."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from vmplan.cluster.parts import describe_allocation
from vmplan.console.layout import Row, bar, fitted, table
from vmplan.planners.rebalance.preview import HostLoad, Move, Preview
from vmplan.values import counted, some, span

_BAR = 12
_LOADS = 20
"""Roughly how many rows the table of loads has at most."""
_MOVES = 20


class PreviewView:
    """A `Preview` as a rich renderable. Of many hosts, those that change most are shown."""

    def __init__(self, preview: Preview) -> None:
        self._preview = preview

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        preview, ascii_only = self._preview, options.ascii_only
        yield from _outcome(preview, options.max_width, ascii_only)
        yield Text()
        rows_per_host = max([1, *(len(host.loads_before) for host in preview.hosts)])
        hosts = sorted(preview.hosts, key=_change, reverse=True)[
            : math.ceil(_LOADS / rows_per_host)
        ]
        hosts.sort(key=lambda host: (-max(host.loads_before.values(), default=0), host.host))
        width = _BAR if options.max_width >= 80 else _BAR // 2
        loads = [row for host in hosts for row in _host_rows(host, width, ascii_only)]
        rows = table(("host", "load", "before", "after", "VMs", ""), loads, "dim")
        yield from fitted(rows, options.max_width, ascii_only)
        yield from _more(len(preview.hosts) - len(hosts), "hosts")
        yield Text()
        if moves := preview.moves:
            after = "after" if any(move.after for move in moves[:_MOVES]) else ""
            shown = [_move_row(number, move) for number, move in enumerate(moves[:_MOVES], 1)]
            rows = table(("move", "VM", "route", after, "why"), shown, "dim")
            yield from fitted(rows, options.max_width, ascii_only)
            yield from _more(len(moves) - _MOVES, "moves")
            yield Text()
            yield Text(f"{counted(len(moves), 'migration')}, about {span(preview.seconds)}")
        if preview.note:
            yield Text(preview.note, "yellow")


def _outcome(preview: Preview, width: int, ascii_only: bool) -> Iterator[Text]:
    hosts = [host for host in preview.hosts if not host.draining]

    def change(before: object, after: object) -> str:
        return f"from {before} to {after}" if preview.moves else str(before)

    rows: list[Row] = []
    if preview.goal == "pack":
        used = sum(host.vms_before > 0 for host in hosts), sum(host.vms_after > 0 for host in hosts)
        what = f"{change(*used)} hosts in use"
    else:
        what = "points between the highest and lowest load"
        for name in sorted({name for host in hosts for name in host.loads_before}):
            before = _range(
                [host.loads_before[name] for host in hosts if name in host.loads_before]
            )
            after = _range([host.loads_after[name] for host in hosts if name in host.loads_after])
            rows.append((f"  {name}", change(before, after)))
    ending = "" if preview.moves else ", with no moves"
    yield Text(f"Cluster {preview.cluster}{ending}: {what}", "bold")
    yield from fitted(rows, width, ascii_only)


def _range(loads: Sequence[float]) -> str:
    return f"{100 * (max(loads) - min(loads)):.0f}"


def _change(host: HostLoad) -> float:
    return sum(abs(host.loads_after[name] - load) for name, load in host.loads_before.items())


def _host_rows(host: HostLoad, width: int, ascii_only: bool) -> Iterator[Row]:
    """One row for each of a host's resources."""

    def gauge(load: float, style: str) -> Text:
        drawn = bar([(max(load, 0), "red" if load > 1 else style)], 1, width, ascii_only)
        return drawn.append(f" {load:4.0%}")

    changed = host.vms_before != host.vms_after
    vms = f"{host.vms_before} -> {host.vms_after}" if changed else str(host.vms_before)
    remark = ""
    if host.draining:
        remark = "draining"
    elif changed and not host.vms_after:
        remark = "emptied"
    loads: list[Row] = [
        (name, gauge(load, "blue"), gauge(host.loads_after[name], "green"))
        for name, load in host.loads_before.items()
    ]
    first, *others = loads or [("", "", "")]
    yield host.host, *first, vms, remark
    yield from (("", *other, "", "") for other in others)


def _move_row(number: int, move: Move) -> Row:
    after = some([str(position + 1) for position in move.after])
    route = f"{move.source} -> {move.host}"
    if move.allocation:
        route += f" ({describe_allocation(move.allocation)})"
    return str(number), move.vm, route, after, move.reason


def _more(count: int, what: str) -> Iterator[Text]:
    if count > 0:
        yield Text(f"and {count:,} more {what}, which --json lists", "dim")
