"""Reads CSV as people and spreadsheets save it. An ambiguous cell is refused, not guessed at.

The caller says which columns it needs. The header is the first row that has them all, which also
settles the delimiter. Any title above the header is skipped.
"""

import csv
import difflib
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from vmplan import values
from vmplan.errors import InputError, at
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.document import read_text
from vmplan.formats.row_filter import RowFilter

TABLE_ENDINGS = ".csv", ".tsv"
MAX_ROWS = 100_000
MAX_TITLE_ROWS = 20

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]', re.IGNORECASE)
_TOTAL = re.compile(r"(?:grand |sub ?)?totals?:?(?: ?\(.*\))?|sum:?", re.IGNORECASE)

Notify = Callable[[str], None]
"""Called with a note for the user about a file that is being read."""


def read_table(
    path: Path,
    columns: Collection[str],
    decimal: str | None = None,
    where: RowFilter | None = None,
    notify: Notify | None = None,
) -> list[CsvRow]:
    """The data rows. Empty rows, comments, repeated headers and a final total are skipped."""
    text = read_text(path)
    if where is not None:
        columns = dict.fromkeys([*columns, *where.wanted])
    with at(path):
        delimiter, start, header = find_header(text, columns)
        places = {column: header.index(_key(column)) for column in columns}
        body = ((line, cells) for line, cells in records(text, delimiter) if line > start)
        rows: list[CsvRow] = []
        left_out: list[CsvRow] = []
        ends_in_total = False
        for line, cells in body:
            if all(_key(_cell(cells, index)) == header[index] for index in places.values()):
                continue
            if cells[0].startswith("#") and not any(cells[1:]):
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"line {line}: {len(cells)} cells under a header of {len(header)}; "
                    f"put quotes around a value that holds {delimiter!r}"
                )
            if len(rows) + len(left_out) == MAX_ROWS:
                raise InputError(f"it has more than the limit of {MAX_ROWS:,} rows")
            picked = {column: _cell(cells, index) for column, index in places.items()}
            row = CsvRow(line, picked, delimiter, decimal)
            is_total = bool(_TOTAL.fullmatch(next(filter(None, cells))))
            if where is not None and not where.chooses(row):
                if not is_total:
                    left_out.append(row)
                continue
            if ends_in_total:
                raise InputError(
                    f"line {rows[-1].line}: it looks like a total, with more rows below; delete it"
                )
            rows.append(row)
            ends_in_total = is_total
        if ends_in_total:
            rows.pop()
        if where is not None and left_out:
            with at("where"):
                where.check(rows, left_out)
            if notify is not None:
                share = f"{len(left_out):,} of {len(rows) + len(left_out):,} rows"
                notify(f"{path}: where leaves out {share}: {where.why_left_out(left_out)}")
        if not rows:
            raise InputError(f"there are no rows under the header in line {start}")
        return rows


def find_header(text: str, columns: Collection[str]) -> tuple[str, int, list[str]]:
    """Returns the delimiter, the header's line number, and its normalised titles."""
    declared = _SEP_LINE.match(text)  # Excel's "sep=;" line.
    skipped = 1 if declared else 0
    wanted = {_key(column) for column in columns}
    candidates = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        found_rows = records(text, delimiter, strict=False)
        for line, cells in itertools.islice(found_rows, skipped, MAX_TITLE_ROWS + 1):
            found = len(wanted.intersection(map(_key, cells)))
            candidates.append(((found, sum(map(bool, cells))), delimiter, line, cells))
    if not candidates:
        raise InputError("it is empty")
    _, delimiter, line, cells = max(candidates, key=lambda candidate: candidate[0])
    keys = [_key(cell) for cell in cells]
    with at(f"line {line}"):
        for column in columns:
            check_title(column)
            if _key(column) not in keys:
                titles = [cell[:40] for cell in cells[:30] if cell]
                close = difflib.get_close_matches(column, titles, 1)
                hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(titles)}"
                raise InputError(f"the header has no column {values.shown(column)}; {hint}")
            if keys.count(_key(column)) > 1:
                raise InputError(f"two columns are called {values.shown(column)}; rename one")
    return delimiter, line, keys


def check_title(column: str) -> None:
    if len(column) > values.MAX_NAME:
        shown = values.shown(column)
        raise InputError(f"column {shown}: a name has {values.MAX_NAME} characters at most")


def records(text: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"line {line}: not valid CSV: {error}; check its quotes") from None


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _key(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
