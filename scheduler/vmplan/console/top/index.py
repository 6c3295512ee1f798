"""The rows of a list, kept in their order as they change, and filtered on demand."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from vmplan.console.names import natural
from vmplan.console.top.tables import CELLS, SEARCH_TEXT, SORT_KEY, CellType, Column, Delta, Entry

TEXTS = CellType.NAME, CellType.TEXT, CellType.STATE
"""These sort from A to Z. Amounts begin with the largest, and ages with the oldest."""
_MAX_PATCHED_ROWS = 2_000

Item = tuple[Hashable, Entry]


class Index:
    def __init__(self) -> None:
        self.columns: Sequence[Column] = ()
        self.entries: dict[Any, Entry] = {}
        self.head: str | None = None
        """The head of the column that it is sorted by. None is the list's default order."""
        self.inverted = False
        self._in_default_order: list[Item] = []
        self._by_column: list[Item] | None = None

    def apply(self, delta: Delta) -> None:
        if delta.whole:
            self.entries.clear()
            self._in_default_order, self._by_column = [], None
        old = [(k, self.entries.pop(k)) for k in (*delta.dropped, *delta.put) if k in self.entries]
        self.entries.update(delta.put)
        if delta.columns != self.columns or len(old) + len(delta.put) > _MAX_PATCHED_ROWS:
            self.columns, self._by_column = delta.columns, None
            self._in_default_order = sorted(self.entries.items(), key=_sort_key)
            return
        _patch(self._in_default_order, _sort_key, old, delta)
        if self._by_column is not None and (value := self._sort_value()):
            _patch(self._by_column, lambda row: (value(row), _sort_key(row)), old, delta)

    def sort_by(self, head: str | None) -> None:
        self.head, self.inverted, self._by_column = head, False, None

    def found(self, words: str) -> list[Item]:
        """The rows that have each word, lack each !word, and match each column=value."""
        rows, heads = self._in_default_order, [column.head.lower() for column in self.columns]
        if value := self._sort_value():
            rows = self._by_column = self._by_column or sorted(rows, key=value)
        for word in words.lower().split():
            wanted, word = not word.startswith("!"), word.removeprefix("!")
            head, equals, text = word.partition("=")
            if equals and head in heads:
                index = heads.index(head)
                rows = [row for row in rows if (_plain(row[1][CELLS][index]) == text) is wanted]
            elif word:
                rows = [row for row in rows if (word in row[1][SEARCH_TEXT]) is wanted]
        return rows[::-1] if self.inverted else list(rows)

    def _sort_value(self) -> Callable[[Item], Any] | None:
        heads = [column.head for column in self.columns]
        if self.head not in heads:
            return None
        index = heads.index(self.head)
        kind = self.columns[index].kind
        if kind is CellType.NAME:
            # In a list of named things, the default order is already by name.
            named = index == 0 and all(
                isinstance(_sort_key(row), str) for row in self._in_default_order[:1]
            )
            return _sort_key if named else lambda row: natural(row[1][CELLS][index])
        if kind in TEXTS:
            return lambda row: row[1][CELLS][index] or "\U0010ffff"  # Blanks go last.
        sign = 1 if kind is CellType.AGE else -1
        return lambda row: sign * (row[1][CELLS][index] or 0)


def _sort_key(row: Item) -> Any:
    return row[1][SORT_KEY]


def _patch(rows: list[Item], key: Callable[[Item], Any], old: list[Item], delta: Delta) -> None:
    for row in old:
        del rows[rows.index(row, bisect.bisect_left(rows, key(row), key=key))]
    for row in delta.put.items():
        bisect.insort(rows, row, key=key)


def _plain(value: object) -> str:
    """A cell as a filter's `column=value` must spell it."""
    if value is None:
        return ""
    return value.lower() if isinstance(value, str) else f"{value:.10g}"
