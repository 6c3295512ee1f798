"""A rebalancing's preview: each host's load before and after, the moves, and the time."""

from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from vmplan.console.layout import Row, bar, counted, fitted, table
from vmplan.planners.rebalance.preview import HostLoad, Move, Preview
from vmplan.values import some, span

_BAR = 16
_HOSTS = 20
_MOVES = 20


class PreviewView:
    """A `Preview` as a rich renderable. Of many hosts, those that change most are shown."""

    def __init__(self, preview: Preview) -> None:
        self._preview = preview

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        preview, plain = self._preview, options.ascii_only
        yield Text(f"Cluster {preview.cluster}: {_outcome(preview)}", "bold")
        yield Text()
        hosts = sorted(preview.hosts, key=lambda host: -abs(host.after - host.before))[:_HOSTS]
        hosts.sort(key=lambda host: (-host.before, host.host))
        width = _BAR if options.max_width >= 76 else _BAR // 2
        loads = [_host_row(host, width, plain) for host in hosts]
        rows = table(("host", "before", "after", "VMs", ""), loads, "dim")
        yield from fitted(rows, options.max_width, plain)
        yield from _more(len(preview.hosts) - len(hosts), "hosts")
        yield Text()
        if moves := preview.moves:
            after = "after" if any(move.after for move in moves[:_MOVES]) else ""
            shown = [_move_row(number, move) for number, move in enumerate(moves[:_MOVES], 1)]
            rows = table(("move", "VM", "route", after, "why"), shown, "dim")
            yield from fitted(rows, options.max_width, plain)
            yield from _more(len(moves) - _MOVES, "moves")
            yield Text()
            yield Text(f"{counted(len(moves), 'migration')}, about {span(preview.seconds)}")
        if preview.note:
            yield Text(preview.note, "yellow")


def _outcome(preview: Preview) -> str:
    hosts = [host for host in preview.hosts if not host.draining]
    if preview.goal == "pack":
        what = "hosts in use"
        before = str(sum(host.vms_before > 0 for host in hosts))
        after = str(sum(host.vms_after > 0 for host in hosts))
    else:
        what = "points between the highest and lowest load"
        before = _range([host.before for host in hosts])
        after = _range([host.after for host in hosts])
    if not preview.moves:
        return f"{before} {what}, and no moves"
    return f"from {before} to {after} {what}"


def _range(loads: Sequence[float]) -> str:
    return f"{100 * (max(loads, default=0) - min(loads, default=0)):.0f}"


def _host_row(host: HostLoad, width: int, plain: bool) -> Row:
    def gauge(load: float, style: str) -> Text:
        drawn = bar([(max(load, 0), "red" if load > 1 else style)], 1, width, plain)
        return drawn.append(f" {load:4.0%}")

    changed = host.vms_before != host.vms_after
    vms = f"{host.vms_before} -> {host.vms_after}" if changed else str(host.vms_before)
    remark = ""
    if host.draining:
        remark = "draining"
    elif changed and not host.vms_after:
        remark = "emptied"
    return host.host, gauge(host.before, "blue"), gauge(host.after, "green"), vms, remark


def _move_row(number: int, move: Move) -> Row:
    after = some([str(position + 1) for position in move.after])
    return str(number), move.vm, f"{move.source} -> {move.host}", after, move.reason


def _more(count: int, what: str) -> Iterator[Text]:
    if count > 0:
        yield Text(f"and {count:,} more {what}, which --json lists", "dim")
