"""The upper part of the first screen: the plans, the charts and the heat map."""

import itertools
from collections.abc import Callable, Sequence

from rich.text import Text

from vmplan.console.action_view import progress_note
from vmplan.console.host_view import load
from vmplan.console.layout import cut, side_by_side
from vmplan.console.names import natural
from vmplan.console.sections import Entries, Section, Subject, column, rule
from vmplan.console.status_view import StatusParts
from vmplan.console.top import heat_map as heat
from vmplan.console.top.trends import Chart
from vmplan.plan.action import route, subject, verb
from vmplan.plan.slots import SHARED, Scope
from vmplan.plan.states import APPLYING
from vmplan.state.state import State
from vmplan.values import span

_WIDE = 130
"""From this width on, the parts stand side by side."""
_LABEL = 38


def overview(
    state: State,
    parts: StatusParts,
    charts: Callable[[int], list[Chart]],
    seconds: int,
    now: float,
    size: tuple[int, int],
) -> list[Text]:
    """The lines, about three fifths as tall as `size`. `charts` makes the charts for a width."""
    width, height = size
    work, lines = parts.work(), list(parts.totals())
    work["saturated"] = _in_flight(state, now, height)
    if width >= _WIDE and height >= 30:
        half, tall = width // 2, height // 9
        right = [
            line
            for chart in charts(width - half - 4)
            for line in _tall_chart(chart, seconds, width - half - 3, tall)
        ]
        left = column(list(work.values()), half, len(right))[: len(right)]
        lines += side_by_side(left, right, half + 3)
    else:
        few = [work["plans"]] if height < 28 else list(work.values())
        room = max(height // 6 if height < 28 else height // 3, 2)
        some = column(few, width, room)
        lines += [*some, *[Text()] * room][:room]
        if height >= 16:
            flat = [_flat_chart(chart) for chart in charts(max(width - _LABEL - 5, 1))]
            flat[0].append(f" {_length(seconds)}", "dim")
            lines += flat
    if state.places and height >= 12:
        lines += heat.heat_map(_heat(state), width, height // (5 if height >= 30 else 7))
    return [cut(line, width) for line in lines]


def _in_flight(state: State, now: float, most: int) -> Section:
    """The actions in flight, oldest first, since those are the ones that hold others up."""
    sent = [r for i in state.ledger.unsettled if (r := state.ledger.records[i]).state is APPLYING]
    entries: Entries = [
        (
            Subject(),
            (
                Text(subject(record.action), "bold"),
                span(now - record.changed_at),
                Text(f"#{record.action.id}", "dim"),
                f"{verb(record.action)} {route(record.action)}",
                progress_note(record),
            ),
        )
        for record in itertools.islice(sent, most)
    ]
    return Section("In flight", entries, len(sent))


def _length(seconds: int) -> str:
    return f"{seconds // 3600}h" if seconds >= 3600 else f"{seconds // 60}m"


def _flat_chart(chart: Chart) -> Text:
    label = Text.assemble(" ", (f"{chart.title:15}", "bold"), chart.figure)
    label.truncate(_LABEL, pad=True)
    return Text.assemble(label, *chart.lines(1))


def _tall_chart(chart: Chart, seconds: int, width: int, height: int) -> Sequence[Text]:
    title = Text.assemble((chart.title.capitalize(), "bold"), f"  {chart.figure}")
    title.append(f"  (last {_length(seconds)})", "dim")
    return [rule(title, width), *(Text.assemble(" ", each) for each in chart.lines(height))]


def _heat(state: State) -> list[heat.HostHeat]:
    """Each host's load and mark, sorted by cluster and name."""
    marks = {cap.name: heat.BUSY for cap in state.ledger.caps.in_use(Scope.HOST) if cap.holders}
    for cap in state.ledger.caps.in_use(Scope.HOST, SHARED):
        if cap.full:
            marks[cap.name] = heat.FULL
    books = sorted(
        state.inventory.hosts.values(), key=lambda b: (b.host.cluster, natural(b.host.id))
    )
    found = []
    for book in books:
        name, mark = book.host.id, marks.get(book.host.id, heat.IDLE)
        if book.status.unschedulable:
            down = book.status.out_of_reach or name in state.inventory.fenced
            mark = heat.DOWN if down else heat.CLOSED
        fullest = max((load(book, each) or 0 for each in book.capacity), default=0)
        found.append(heat.HostHeat(name, fullest, mark))
    return found
