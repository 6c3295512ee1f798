"""A list with a cursor. Only the rows on the screen are ever drawn."""

import heapq
import itertools
import operator
from collections.abc import Hashable, Sequence

from rich.text import Text

from vmplan.console.layout import cut, fitted, hanging
from vmplan.console.names import shortened
from vmplan.console.sections import Subject, rule
from vmplan.console.top.index import TEXTS, Index, Item
from vmplan.console.top.tables import CELLS, SUBJECT, CellType, Column, Delta, Entry, render_cell

CURSOR = "on #30405c"
_GAP = 2
_MIN_LAST_WIDTH = 24
"""Columns are dropped, by `drop_order`, until the last one is at least this wide."""
_WIDE = 130
_LINES_A_ROW = 3
_LINES_AT_CURSOR = 8
_RIGHT = CellType.NUMBER, CellType.MEMORY, CellType.AGE


class ListView:
    _sticks_to_top = False

    def __init__(self, title: str) -> None:
        self.title = title
        self.filter = ""
        self.on_screen: list[Hashable] = []
        self._index = Index()
        self._entries = self._index.entries
        self._rows: list[Item] | None = None
        """The rows that pass the filter, in their order. None once that is out of date."""
        self._cursor, self._top = 0, 0
        self._selected: Hashable | None = None
        """The key of the row that the cursor stays on while others come and go."""
        self._about: object = None
        """The selected row's VM, host and plan. One VM may have several rows in turn."""
        self._shifted = False
        """Whether another subject has come under the cursor without a key being pressed."""
        self._pinned = False
        """Whether the cursor stays on its row even in a list that sticks to the top."""
        self._screen_width = 0
        self._widths: dict[str, int] = {}
        """By column. They only grow, so that the columns stay in place."""
        self._drawn: list[str] = []

    def apply(self, delta: Delta) -> None:
        self._index.apply(delta)
        if delta.put or delta.dropped or delta.whole:
            self._rows = None

    @property
    def subjects(self) -> list[Subject]:
        """The subject of the row under the cursor, as it was last drawn."""
        found = self._entries.get(self._selected)
        return [Subject(*found[SUBJECT])] if found else []

    def names(self) -> list[str]:
        return [cells[0] for cells, *_ in self._entries.values()]

    def clamp_cursor(self) -> None:
        """Keep the cursor on a row, and note if that puts it on another subject."""
        before, shifted, pinned = self._about, self._shifted, self._pinned
        self.move(0)
        self._shifted = self._selected is not None and (
            shifted or before not in (None, self._about)
        )
        self._pinned = pinned

    def take_cursor_shift(self) -> bool:
        """Whether the cursor has shifted by itself. This clears the flag, and pins the cursor."""
        shifted, self._shifted, self._pinned = self._shifted, False, True
        return shifted

    def state_of(self, key: Hashable) -> str:
        """The cell of a row's state column. Empty if there is no such row."""
        kinds = [column.kind for column in self._index.columns]
        return (
            self._entries[key][CELLS][kinds.index(CellType.STATE)] if key in self._entries else ""
        )

    def move(self, rows: int) -> None:
        found = self._found()
        self._cursor = max(0, min(self._cursor + rows, len(found) - 1))
        self._selected = found[self._cursor][0] if found else None
        self._about = next(((each.vm, each.host, each.plan) for each in self.subjects), None)
        self._shifted = self._pinned = False

    def set_filter(self, text: str) -> None:
        self.filter = text.strip()
        self._from_the_top()

    def sort_by_next(self, step: int) -> None:
        """Sort by the next visible column. The default order comes after the last."""
        choices = [None, *self._drawn]
        current = choices.index(self._index.head) if self._index.head in choices else 0
        self._index.sort_by(choices[(current + step) % len(choices)])
        self._from_the_top()

    def invert(self) -> None:
        self._index.inverted = not self._index.inverted
        self._from_the_top()

    def lines(self, width: int, height: int, now: float) -> list[Text]:
        rows = self._found()
        title = rule(self._title(len(rows)), width)
        if not rows:
            self.on_screen, self._selected = [], None
            return [title]
        heads, *body = self._table(width, max(height - 2, 1), now)
        return [title, heads, *body]

    def _title(self, found: int) -> Text:
        total = len(self._entries)
        title = Text.assemble((self.title, "bold"), "  ")
        title.append(
            f"{found:,} of {total:,}" if self.filter else f"{total:,}" if total else "none"
        )
        return title.append(f"  /{self.filter}" if self.filter else "", "bold yellow")

    def _table(self, width: int, height: int, now: float) -> list[Text]:
        """The heads, and `height` lines. The cursor's row wraps, and so do all if there is room."""
        rows = self._found()
        self.clamp_cursor()
        self._top = max(0, min(self._top, self._cursor, len(rows) - height))
        self._top = max(self._top, self._cursor - height + 1)
        window = rows[self._top : self._top + height]
        heads, lines, indent = self._aligned([entry for _, entry in window], width, now)
        cursor, most = self._cursor - self._top, min(_LINES_A_ROW, height)
        drawn = [[cut(line, width)] for line in lines]
        cut_short = [
            cell for cell in self._names(window[cursor][1]) if cell not in lines[cursor].plain
        ]
        whole = Text.assemble(lines[cursor], *((f"  {name}", "bold") for name in cut_short))
        drawn[cursor] = hanging(whole, indent, width, min(_LINES_AT_CURSOR, height))
        for index, line in enumerate(lines):
            if (spare := height - sum(map(len, drawn))) > 0 and index != cursor:
                drawn[index] = hanging(line, indent, width, min(most, spare + 1))
        drawn[cursor] = [highlighted(line, width) for line in drawn[cursor]]
        while sum(map(len, drawn[: cursor + 1])) > height:
            del drawn[0], window[0]
            cursor, self._top = cursor - 1, self._top + 1
        self.on_screen = [key for key, _ in window]
        return [cut(heads, width), *itertools.islice(itertools.chain(*drawn), height)]

    def _names(self, row: Entry) -> list[str]:
        cells = zip(self._index.columns, row[CELLS], strict=True)
        return [cell for c, cell in cells if c.kind is CellType.NAME and c.head in self._drawn]

    def _aligned(
        self, entries: Sequence[Entry], width: int, now: float
    ) -> tuple[Text, list[Text], int]:
        cells = {
            column: [
                render_cell(e[CELLS][index], column.kind, now, wide=width >= _WIDE) for e in entries
            ]
            for index, column in enumerate(self._index.columns)
        }
        *columns, last = self._index.columns
        if width != self._screen_width:
            self._screen_width, self._widths = width, {}
        widths = {c: self._width(c, cells[c], max(width // 4, 12)) for c in columns}
        widths = {column: size for column, size in widths.items() if size}
        for column in sorted(widths, key=lambda column: -column.drop_order):
            if (
                column.drop_order
                and sum(widths.values()) + _GAP * len(widths) + _MIN_LAST_WIDTH > width
            ):
                del widths[column]
        self._drawn = [column.head for column in (*widths, last)]
        lines = [Text(" ") for _ in range(len(entries) + 1)]
        for column, size in widths.items():
            for line, cell in zip(lines, [self._head(column), *cells[column]], strict=True):
                if cell.cell_len > size:
                    cell = cut(shortened(cell), size)
                padding = " " * (size - cell.cell_len)
                before, after = (padding, "") if column.kind in _RIGHT else ("", padding)
                line.append(before).append_text(cell).append(after + " " * _GAP)
        for line, cell in zip(lines, [self._head(last), *cells[last]], strict=True):
            line.append_text(cell).rstrip()
        return lines[0], lines[1:], 1 + sum(widths.values()) + _GAP * len(widths)

    def _width(self, column: Column, cells: Sequence[Text], most: int) -> int:
        """A column's width, which is zero while it has always been empty."""
        sizes = (n if (n := cell.cell_len) <= most else shortened(cell).cell_len for cell in cells)
        size = max(self._widths.get(column.head, 0), *sizes)
        self._widths[column.head] = size = min(size, most)
        return size and max(size, self._head(column).cell_len)

    def _head(self, column: Column) -> Text:
        if column.head != self._index.head:
            return Text(column.head, "bold")
        descends = (column.kind not in TEXTS) != self._index.inverted
        return Text(column.head + ("▼" if descends else "▲"), "bold reverse")

    def _from_the_top(self) -> None:
        self._rows = self._selected = self._about = None
        self._cursor, self._shifted = 0, False

    def _found(self) -> list[Item]:
        if self._rows is None:
            self._rows = rows = self._arranged()
            at_head = self._cursor == 0 and self._sticks_to_top and not self._pinned
            if self._selected in self._entries and not at_head:
                keys = list(map(operator.itemgetter(0), rows))
                self._cursor = (
                    keys.index(self._selected) if self._selected in keys else self._cursor
                )
        return self._rows

    def _arranged(self) -> list[Item]:
        return self._index.found(self.filter)


class EventLog(ListView):
    """The events, newest first. A cursor at the top stays there as new ones arrive."""

    _sticks_to_top = True

    def latest(self, width: int, height: int, now: float) -> list[Text]:
        """The newest events, whatever the filter is."""
        newest = heapq.nlargest(height - 1, self._entries)
        rows = [
            [
                render_cell(cell, c.kind, now, wide=False)
                for c, cell in zip(self._index.columns, cells, strict=True)
                if not c.drop_order
            ]
            for cells, *_ in map(self._entries.__getitem__, newest)
        ]
        title = Text("Latest events", "bold") if rows else Text("Latest events: none", "dim")
        lines = (Text.assemble(" ", line) for line in fitted(rows, width - 1))
        return [rule(title, width), *lines]


def highlighted(line: Text, width: int) -> Text:
    line = Text.assemble(line, " " * (width - line.cell_len), style=CURSOR)
    return Text.assemble(("▌", f"bold cyan {CURSOR}"), line[1:])
