"""An entry's `where`, which chooses rows of its CSV file by what their cells hold."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from vmplan import values
from vmplan.errors import InputError, at
from vmplan.formats.cells import FLAGS
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.structure import converter
from vmplan.formats.typos import is_typo_of

_MOST_CATEGORIES = 100
"""A column with more distinct values holds names, which are too alike to check for typos."""


class _Values:
    """The values that `where` accepts in one column."""

    def __init__(self, given: Sequence[str | bool | float]) -> None:
        self.shown = " or ".join(map(values.shown, given[:5]))
        self._written = {_folded(each): each for each in given if isinstance(each, str)}
        self._texts = set(self._written)
        flags = {each for each in given if isinstance(each, bool)}
        self._texts |= {word for word, flag in FLAGS.items() if flag in flags}
        self._numbers = {each for each in given if type(each) in (int, float)}

    def held_by(self, row: CsvRow, column: str) -> bool:
        if _folded(cell := row.cells[column]) in self._texts:
            return True
        if not self._numbers or self._numbers.isdisjoint(row.readings(cell).values()):
            return False
        with at(f"line {row.line}: column {column!r}"):
            return row.read_number(cell) in self._numbers  # It refuses an ambiguous cell.

    def find_typo(self, cells: Collection[str], refused: Collection[str]) -> tuple[str, str] | None:
        """A text that is in none of the cells, and the refused cell that it is a typo of."""
        held = set(map(_folded, cells))
        absent = [text for folded, text in self._written.items() if folded not in held]
        pairs = ((text, cell) for cell in refused for text in absent)
        return next((pair for pair in pairs if is_typo_of(*pair)), None)


@attrs.frozen
class RowFilter:
    wanted: Mapping[str, _Values]
    """By column. A row is chosen if each of these columns holds one of its values."""

    def chooses(self, row: CsvRow) -> bool:
        return all(wanted.held_by(row, column) for column, wanted in self.wanted.items())

    def check(self, chosen: Sequence[CsvRow], left_out: Sequence[CsvRow]) -> None:
        """Refuse a filter that matches no row, or that has a typo in one of its values."""
        if not chosen:
            raise InputError(self._why_none(left_out))
        for column, wanted in self.wanted.items():
            cells = {row.cells[column] for row in (*chosen, *left_out)}
            if len(cells) > _MOST_CATEGORIES:
                continue
            refused = {row.cells[column] for row in left_out if not wanted.held_by(row, column)}
            if typo := wanted.find_typo(cells, sorted(refused)):
                text, cell = map(values.shown, typo)
                raise InputError(
                    f"no row has {text} in column {column!r}; did you mean {cell}? "
                    f"If not, take {text} off the list"
                )

    def why_left_out(self, rows: Sequence[CsvRow]) -> str:
        """Count rejected rows by value, each under the first column that it fails."""
        counts = defaultdict[str, Counter[str]](Counter)
        for row in rows:
            column = next(c for c, wanted in self.wanted.items() if not wanted.held_by(row, c))
            counts[column][row.cells[column]] += 1
        return "; ".join(
            f"{column} is "
            + values.some((f"{values.shown(cell)} in {n:,}" for cell, n in found.most_common()), 10)
            for column, found in counts.items()
        )

    def _why_none(self, rows: Sequence[CsvRow]) -> str:
        """Why none of these rows is chosen."""
        for column, wanted in self.wanted.items():
            if not any(wanted.held_by(row, column) for row in rows):
                cells = dict.fromkeys(row.cells[column] for row in rows)
                found = values.some(map(values.shown, cells), 5)
                return f"no row has {wanted.shown} in column {column!r}; it has {found}"
        return f"no row matches in all of {values.some(map(repr, self.wanted), 5)} at once"


def _folded(text: str) -> str:
    """Texts that differ only in letter case, spaces or the encoding of accents are the same."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _row_filter(value: Any, _: object) -> RowFilter:
    wanted = {}
    for column, given in converter.structure(value, dict[str, Any]).items():
        name = values.name(column, "a column's name")
        if isinstance(given, dict):
            raise InputError(f"{name} must not be a table; put a name with a dot in quotes")
        if not (choices := given if isinstance(given, list) else [given]):
            raise InputError(f"{name} lists no value")
        if not all(isinstance(each, (str, int, float)) for each in choices):
            raise InputError(f"{name} must be text, a number, true or false, or a list of those")
        wanted[name] = _Values(choices)
    return RowFilter(wanted)


converter.register_structure_hook(RowFilter, _row_filter)
