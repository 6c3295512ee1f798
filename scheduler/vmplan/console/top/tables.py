"""The lists' rows as the feed sends them: plain values, cheap to send, filter and sort."""

import datetime
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, assert_never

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


class Kind(Enum):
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
    kind: Kind
    spare: int = 0
    """A narrow screen leaves out the columns with the highest number first, and none with 0."""


Cells = tuple[Any, ...]
Entry = tuple[Cells, tuple[Any, ...], str, Any]
"""The cells, the fields of the `Subject`, the words to filter by, and the place in the list.

These are plain tuples, which are several times quicker to unpickle than named ones.
"""


class Delta(NamedTuple):
    columns: Sequence[Column]
    put: dict[Hashable, Entry]
    dropped: list[Hashable]
    whole: bool
    """Whether every row that is not in `put` is dropped."""


def entry(cells: Cells, subject: Subject, place: object) -> Entry:
    words = "\n".join([cell for cell in cells if type(cell) is str]).lower()
    return cells, tuple(subject), words, place


def shown(value: Any, kind: Kind, now: float, *, roomy: bool) -> Text:
    if value is None:
        return Text()
    match kind:
        case Kind.NAME | Kind.TEXT:
            return Text(value)
        case Kind.STATE:
            return Text(value, _STYLES.get(value, ""))
        case Kind.NUMBER:
            return Text(f"{value:,.10g}")
        case Kind.MEMORY:
            return Text(f"{value / 1024:,.4g}G" if value >= 1024 else f"{value:,.4g}M")
        case Kind.SHARE:
            style = load_style(value, "green")
            gauge = bar([(max(value, 0), style)], 1, 12 if roomy else 4)
            gauge.plain = gauge.plain.replace("█", "▇")  # Or the rows' bars would run together.
            return gauge.append(f" {value:4.0%}")
        case Kind.AGE:
            return Text(span(now - value))
        case Kind.CLOCK:
            day = "" if now - value < 12 * 3600 else "%m-%d "
            return Text(f"{datetime.datetime.fromtimestamp(value):{day}%H:%M:%S}")
        case _:
            assert_never(kind)


class Sent:
    """The rows of one list that the app has, so that it is sent only the difference."""

    def __init__(self) -> None:
        self.entries: dict[Any, Entry] = {}

    def update(
        self, columns: Sequence[Column], fresh: dict[Any, Entry], gone: Iterable[Hashable]
    ) -> Delta:
        whole = not self.entries
        put = {key: new for key, new in fresh.items() if self.entries.get(key) != new}
        dropped = [key for key in gone if self.entries.pop(key, None)]
        self.entries.update(put)
        # In their order, so that the app's sort finds little to do.
        put = dict(sorted(put.items(), key=lambda item: item[1][3]))
        return Delta(columns, put, dropped, whole)

    def replace(self, columns: Sequence[Column], fresh: dict[Any, Entry]) -> Delta:
        return self.update(columns, fresh, self.entries.keys() - fresh.keys())
