"""Rows of cells as aligned lines. Cells are `Text`, so a user's string is never markup."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from vmplan.console.names import shortened

Row = Sequence[Text | str]

_GAP = "  "


def fitted(rows: Sequence[Row], width: int, ascii_only: bool) -> list[Text]:
    """Aligned lines within a width. Names are shortened before anything is cut off."""
    lines = _aligned(rows)
    if any(line.cell_len > width for line in lines):
        gap = "..." if ascii_only else "…"
        lines = _aligned([[shortened(cell, gap) for cell in row] for row in rows])
    for line in lines:
        line.truncate(width, overflow="crop" if ascii_only else "ellipsis")
    return lines


def width_of(rows: Sequence[Row]) -> int:
    return max((line.cell_len for line in _aligned(rows)), default=0)


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def table(heads: Iterable[str], rows: Iterable[Row], style: str = "bold") -> list[Row]:
    return [[Text(head, style) for head in heads], *rows]


def _aligned(rows: Sequence[Row]) -> list[Text]:
    """Pad the cells into columns. A column that is empty in every row is left out."""
    cells = [[Text(cell) if isinstance(cell, str) else cell.copy() for cell in row] for row in rows]
    columns = [column for column in zip(*cells, strict=True) if any(column)]
    for column in columns[:-1]:
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", width)
    lines = [Text(_GAP).join(row) for row in zip(*columns, strict=True)]
    for line in lines:
        line.rstrip()
    return lines


def bar(parts: Sequence[tuple[float, str]], total: float, width: int, ascii_only: bool) -> Text:
    """A bar of (amount, style) parts. It looks full only once they reach `total`."""
    full, empty = "#." if ascii_only else "█░"
    text, reached = Text(), 0.0
    for amount, style in parts:
        reached += amount
        if not amount:
            continue
        end = width if reached >= total else min(max(1, int(width * reached / total)), width - 1)
        text.append(full * (end - len(text)), style)
    return text.append(empty * (width - len(text)), "dim")
