"""The size of the running plan, the throughput and the waits over time, from the events."""

import math
from collections.abc import Iterable, Sequence

import attrs
from rich.text import Text

from vmplan.plan.states import LIVE
from vmplan.state.queries.events import Event
from vmplan.values import span

SPANS = 120, 600, 3600, 12 * 3600
"""The lengths of time that the charts can show."""
_LEVELS = " ▁▂▃▄▅▆▇█"


@attrs.define
class _Second:
    opened: int = 0
    """How many more actions were open at its end than at its start."""
    done: int = 0
    wait: float = 0


@attrs.frozen
class Chart:
    title: str
    figure: str
    style: str
    values: Sequence[float | None]
    """Oldest first. None is a time from before the stored events."""

    def lines(self, height: int) -> list[Text]:
        """Draw it as a bar chart of `height` lines. Any value above zero is visible."""
        most = max((value or 0 for value in self.values), default=0) or 1
        eighths = [value and max(1, round(value / most * height * 8)) for value in self.values]
        lines = [Text(style=self.style) for _ in range(height)]
        for floor, line in enumerate(lines):
            for level in eighths:
                if not (level or floor):
                    line.append("." if level is None else "▁", "bright_black")
                else:
                    line.append(_LEVELS[int(min(max((level or 0) - 8 * floor, 0), 8))])
        return lines[::-1]


class Trends:
    def __init__(self) -> None:
        self._seconds: dict[int, _Second] = {}
        self._began: dict[str | int, float] = {}
        """When each VM that is yet to start began to wait; under an `Executor`, each action."""
        self._timed_out: set[int] = set()
        self._newest_action = 0

    def add(self, events: Iterable[Event], *, places: bool) -> None:
        for event in events:
            second = self._seconds.setdefault(int(event.time), _Second())
            if event.action is not None:
                self._count(event, event.action.id, second)
                if not places:
                    self._time(event, event.action.id, second, ("waiting", "ready"), "applying")
            elif event.kind == "vm" and event.vm is not None:
                self._time(event, event.vm, second, ("waiting", "starting"), "running")
        newest = next(reversed(self._seconds), 0)
        while self._seconds and (oldest := next(iter(self._seconds))) < newest - SPANS[-1]:
            del self._seconds[oldest]

    def fitting_span(self, end: float) -> int:
        """The default span: the shortest, until the events cover more than that."""
        first_event = next(iter(self._seconds), end)
        return SPANS[1] if end - first_event > SPANS[0] else SPANS[0]

    def charts(self, open_now: int, end: float, seconds: int, width: int) -> list[Chart]:
        """The three charts of the `seconds` before `end`, with `width` values each."""
        step = seconds / max(width, 1)
        last, known_from = math.floor(end / step), next(iter(self._seconds), end)
        known = min(max(last - math.floor(known_from / step), 0) + 1, width)
        sizes, done, waits = [-1] * known, [0] * known, [0.0] * known
        size, before = open_now, [open_now] * known
        # Back in time, since only the present size is known.
        for moment, second in reversed(self._seconds.items()):
            if (age := max(last - math.floor(moment / step), 0)) >= known:
                break
            sizes[age] = max(sizes[age], size, 0)
            size -= second.opened
            before[age] = size
            done[age] += second.done
            waits[age] = max(waits[age], second.wait)
        for age in range(known):  # While nothing happens, the size stays.
            if sizes[age] < 0:
                before[age] = before[age - 1] if age else open_now
            sizes[age] = max(sizes[age], before[age], 0)
        rate = 60 * sum(done) / min(seconds, max(end - known_from, 60))
        decimals = 1 if rate < 10 else 0

        def chart(title: str, figure: str, style: str, newest_first: Sequence[float]) -> Chart:
            return Chart(title, figure, style, [None] * (width - known) + [*newest_first][::-1])

        return [
            chart("open actions", f"{open_now:,}, peak {max(sizes, default=0):,}", "cyan", sizes),
            chart("throughput", f"{rate:,.{decimals}f} a minute", "green", done),
            chart("wait to start", f"longest {span(max(waits, default=0))}", "yellow", waits),
        ]

    def _count(self, event: Event, action: int, second: _Second) -> None:
        second.done += event.state == "done"
        if action > self._newest_action:
            self._newest_action = action
            second.opened += 1
        if action in self._timed_out:
            self._timed_out.remove(action)
        elif event.state not in LIVE:
            second.opened -= 1
        if event.state == "timeout":
            self._timed_out.add(action)

    def _time(
        self, event: Event, key: str | int, second: _Second, waits: Sequence[str], end: str
    ) -> None:
        if event.state in waits:
            self._began.setdefault(key, event.time)
        elif (began := self._began.pop(key, None)) is not None and event.state == end:
            second.wait = max(second.wait, event.time - began)
