"""The rows of a list, kept in their order as they change, and filtered on demand."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from vmplan.console.names import natural
from vmplan.console.top.tables import Column, Delta, Entry, Kind

TEXTS = Kind.NAME, Kind.TEXT, Kind.STATE
"""These sort from A to Z. Amounts begin with the largest, and ages with the oldest."""
_MOST_TO_PATCH = 2_000

Item = tuple[Hashable, Entry]


class Index:
    def __init__(self) -> None:
        self.columns: Sequence[Column] = ()
        self.entries: dict[Any, Entry] = {}
        self.head: str | None = None
        """The column that it is sorted by. None is the list's own order."""
        self.inverted = False
        self._by_place: list[Item] = []
        self._by_column: list[Item] | None = None

    def apply(self, delta: Delta) -> None:
        if delta.whole:
            self.entries.clear()
            self._by_place, self._by_column = [], None
        old = [(k, self.entries.pop(k)) for k in (*delta.dropped, *delta.put) if k in self.entries]
        self.entries.update(delta.put)
        if delta.columns != self.columns or len(old) + len(delta.put) > _MOST_TO_PATCH:
            self.columns, self._by_column = delta.columns, None
            self._by_place = sorted(self.entries.items(), key=_place)
            return
        _patch(self._by_place, _place, old, delta)
        if self._by_column is not None and (value := self._sort_value()):
            _patch(self._by_column, lambda row: (value(row), _place(row)), old, delta)

    def sort_by(self, head: str | None) -> None:
        self.head, self.inverted, self._by_column = head, False, None

    def found(self, words: str) -> list[Item]:
        """The rows that have each word, lack each !word, and match each column=value."""
        rows, heads = self._by_place, [column.head.lower() for column in self.columns]
        if value := self._sort_value():
            rows = self._by_column = self._by_column or sorted(rows, key=value)
        for word in words.lower().split():
            wanted, word = not word.startswith("!"), word.removeprefix("!")
            head, equals, text = word.partition("=")
            if equals and head in heads:
                index = heads.index(head)
                rows = [row for row in rows if (_plain(row[1][0][index]) == text) is wanted]
            elif word:
                rows = [row for row in rows if (word in row[1][2]) is wanted]
        return rows[:: -1 if self.inverted else 1]

    def _sort_value(self) -> Callable[[Item], Any] | None:
        heads = [column.head for column in self.columns]
        if self.head not in heads:
            return None
        index = heads.index(self.head)
        kind = self.columns[index].kind
        if kind is Kind.NAME:
            # In a list of named things, a row's place is that of its name.
            named = index == 0 and all(isinstance(_place(row), str) for row in self._by_place[:1])
            return _place if named else lambda row: natural(row[1][0][index])
        if kind in TEXTS:
            return lambda row: row[1][0][index] or "\U0010ffff"
        sign = 1 if kind is Kind.AGE else -1
        return lambda row: sign * (row[1][0][index] or 0)


def _place(row: Item) -> Any:
    return row[1][3]


def _patch(rows: list[Item], key: Callable[[Item], Any], old: list[Item], delta: Delta) -> None:
    for row in old:
        del rows[rows.index(row, bisect.bisect_left(rows, key(row), key=key))]
    for row in delta.put.items():
        bisect.insort(rows, row, key=key)


def _plain(value: object) -> str:
    return value.lower() if isinstance(value, str) else "" if value is None else f"{value:.10g}"
