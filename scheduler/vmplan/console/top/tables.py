"""The lists' rows as the feed sends them: plain values, cheap to send, filter and sort."""

import datetime
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, Final, NamedTuple, assert_never

from rich.text import Text

from vmplan.console.layout import bar
from vmplan.console.sections import Subject
from vmplan.console.styles import STYLES, VM_STYLES, load_style
from vmplan.values import span

_STYLES: dict[str, str] = {
    **STYLES,
    **{str(state): style for state, style in VM_STYLES.items()},
    **dict.fromkeys(["alert", "failed", "overfull"], "red"),
    **dict.fromkeys(["unreachable", "fenced", "fencing", "missing"], "red"),
    **dict.fromkeys(["approve", "overdue", "breach", "unprotected", "draining"], "yellow"),
    **dict.fromkeys(["closed", "cordoned", "drained", "disabled", "set aside"], "yellow"),
    "active": "green",
    "gone": "dim",
}


class CellType(Enum):
    NAME = auto()
    TEXT = auto()
    STATE = auto()
    NUMBER = auto()
    MEMORY = auto()
    SHARE = auto()
    AGE = auto()
    """A moment, shown as the time since."""
    CLOCK = auto()


class Column(NamedTuple):
    head: str
    kind: CellType
    drop_order: int = 0
    """A narrow screen leaves out the columns with the highest number first, and none with 0."""


Cells = tuple[Any, ...]
Entry = tuple[Cells, tuple[Any, ...], str, Any]
"""A row of a list. It is a plain tuple, which unpickles several times quicker than a named one."""

# The positions in an `Entry`.
CELLS: Final = 0
SUBJECT: Final = 1
"""The fields of a `Subject`."""
SEARCH_TEXT: Final = 2
SORT_KEY: Final = 3
"""The row's position in the list's default order."""


class Delta(NamedTuple):
    columns: Sequence[Column]
    put: dict[Hashable, Entry]
    dropped: list[Hashable]
    whole: bool
    """Whether every row that is not in `put` is dropped."""


def entry(cells: Cells, subject: Subject, sort_key: object) -> Entry:
    words = "\n".join([cell for cell in cells if type(cell) is str]).lower()
    return cells, tuple(subject), words, sort_key


def render_cell(value: Any, kind: CellType, now: float, *, wide: bool) -> Text:
    if value is None:
        return Text()
    match kind:
        case CellType.NAME | CellType.TEXT:
            return Text(value)
        case CellType.STATE:
            return Text(value, _STYLES.get(value, ""))
        case CellType.NUMBER:
            return Text(f"{value:,.10g}")
        case CellType.MEMORY:
            return Text(f"{value / 1024:,.4g}G" if value >= 1024 else f"{value:,.4g}M")
        case CellType.SHARE:
            style = load_style(value, "green")
            gauge = bar([(max(value, 0), style)], 1, 12 if wide else 4)
            gauge.plain = gauge.plain.replace("█", "▇")  # Leaves a gap between rows.
            return gauge.append(f" {value:4.0%}")
        case CellType.AGE:
            return Text(span(now - value))
        case CellType.CLOCK:
            day = "" if now - value < 12 * 3600 else "%m-%d "
            return Text(f"{datetime.datetime.fromtimestamp(value):{day}%H:%M:%S}")
        case _:
            assert_never(kind)


class DeltaEncoder:
    """Remembers the rows of one list that the app has, so that only changes are sent to it."""

    def __init__(self) -> None:
        self.entries: dict[Any, Entry] = {}

    def update(
        self, columns: Sequence[Column], fresh: dict[Any, Entry], gone: Iterable[Hashable]
    ) -> Delta:
        whole = not self.entries
        put = {key: new for key, new in fresh.items() if self.entries.get(key) != new}
        dropped = [key for key in gone if self.entries.pop(key, None)]
        self.entries.update(put)
        # Sorted here, so that the app's own sort has little to do.
        put = dict(sorted(put.items(), key=lambda item: item[1][SORT_KEY]))
        return Delta(columns, put, dropped, whole)

    def replace(self, columns: Sequence[Column], fresh: dict[Any, Entry]) -> Delta:
        return self.update(columns, fresh, self.entries.keys() - fresh.keys())
