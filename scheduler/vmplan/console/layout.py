"""Rows of cells as aligned lines. Cells are `Text`, so a user's string is never markup."""

import io
import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from vmplan.console.names import shortened

Row = Sequence[Text | str]
_Cell = TypeVar("_Cell", Text, str)

_GAP = "  "
_MEASURE = Console(file=io.StringIO())
"""`Text.wrap` asks for a console, though it prints nothing."""


def fitted(rows: Sequence[Row], width: int, ascii_only: bool = False) -> list[Text]:
    """Align rows within `width`. Long names are shortened before any line is cut off."""
    return [cut(line, width, ascii_only) for line in _narrowed(rows, width, ascii_only)[0]]


def wrapped(
    rows: Sequence[Row], width: int, max_lines: int | None, ascii_only: bool = False
) -> list[list[Text]]:
    """As `fitted`, but a long row wraps under its last column, to `max_lines` if that is set."""
    lines, indent = _narrowed(rows, width, ascii_only, whole_last=max_lines is None)
    return [hanging(line, indent, width, max_lines, ascii_only) for line in lines]


def hanging(
    line: Text, indent: int, width: int, max_lines: int | None, ascii_only: bool = False
) -> list[Text]:
    """Wrap a line with a hanging indent. An indent of over half the width is reduced."""
    if line.cell_len <= width:
        return [line]
    indent = indent if indent <= width // 2 else min(4, width // 2)
    first = line.wrap(_MEASURE, max(width, 1))[0]
    rest = line[len(first) :]
    rest = rest[len(rest) - len(rest.plain.lstrip()) :]
    lines = [first, *(Text(" " * indent) + part for part in rest.wrap(_MEASURE, width - indent))]
    if max_lines is not None and len(lines) > max_lines:
        lines[max_lines - 1 :] = [cut(lines[max_lines - 1] + " " * width, width, ascii_only)]
    for each in lines:
        each.rstrip()
    return lines


def cut(line: Text, width: int, ascii_only: bool = False) -> Text:
    """Truncate a line to `width`, and end it with an ellipsis if it was longer."""
    if line.cell_len > width:
        line = line.copy()
        line.rstrip()
        mark = "" if ascii_only else "…"
        line.truncate(max(width - len(mark), 0), overflow="crop")
        line.append(mark)
    return line


def side_by_side(left: Sequence[Text], right: Sequence[Text], at: int) -> list[Text]:
    """Join two columns of lines. The right one begins at the offset `at`."""
    return [
        Text.assemble(one, " " * (at - one.cell_len), other) if other else one
        for one, other in itertools.zip_longest(left, right, fillvalue=Text())
    ]


def unstyled(rows: Sequence[Row]) -> list[str]:
    """Aligned lines without styles or a width limit, which are many times quicker to make."""
    columns = _padded_columns([list(map(str, row)) for row in rows])
    return [_GAP.join(cells).rstrip() for cells in zip(*columns, strict=True)]


def without_columns(rows: Sequence[Row], *heads: str) -> list[Row]:
    """A table without the columns that have these heads."""
    kept = [index for index, head in enumerate(rows[0]) if str(head) not in heads]
    return [[row[index] for index in kept] for row in rows]


def width_of(rows: Sequence[Row]) -> int:
    return max((line.cell_len for line in _aligned(rows)[0]), default=0)


def table(heads: Iterable[str], rows: Iterable[Row], style: str = "bold") -> list[Row]:
    return [[Text(head, style) for head in heads], *rows]


def _narrowed(
    rows: Sequence[Row], width: int, ascii_only: bool, *, whole_last: bool = False
) -> tuple[list[Text], int]:
    lines, indent = _aligned(rows)
    if any(line.cell_len > width for line in lines):
        gap = "..." if ascii_only else "…"
        end = -1 if whole_last else len(rows[0])
        return _aligned([[*(shortened(c, gap) for c in row[:end]), *row[end:]] for row in rows])
    return lines, indent


def _aligned(rows: Sequence[Row]) -> tuple[list[Text], int]:
    """The rows as lines, and the offset at which their last column begins."""
    columns = _padded_columns([[Text(c) if isinstance(c, str) else c for c in row] for row in rows])
    lines = [Text(_GAP).join(row) for row in zip(*columns, strict=True)]
    for line in lines:
        line.rstrip()
    return lines, sum(column[0].cell_len + len(_GAP) for column in columns[:-1])


def _padded_columns(rows: Sequence[Sequence[_Cell]]) -> list[Sequence[_Cell]]:
    """The columns that are not empty. All but the last are padded to their widest cell."""
    columns: list[Sequence[_Cell]] = [each for each in zip(*rows, strict=True) if any(each)]
    for index, column in enumerate(columns[:-1]):
        widths = [cell_len(str(cell)) for cell in column]
        widest = max(widths)
        columns[index] = [cell + " " * (widest - w) for cell, w in zip(column, widths, strict=True)]
    return columns


def bar(
    parts: Sequence[tuple[float, str]], total: float, width: int, ascii_only: bool = False
) -> Text:
    """A stacked bar of (amount, style) parts. It looks full only once they reach `total`."""
    full, empty = "#." if ascii_only else "█░"
    text, reached = Text(), 0.0
    for amount, style in parts:
        reached += amount
        if not amount:
            continue
        end = width if reached >= total else min(max(1, int(width * reached / total)), width - 1)
        text.append(full * (end - len(text)), style)
    return text.append(empty * (width - len(text)), "dim")
