"""An entry's values, each written in place or as `{ column = ... }`, a reference to a CSV column.

The readers here take such a value and a row. A blank cell reads as None, like a key that is left
out, unless the column has a default. A resource's cell must not be blank.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from vmplan import values
from vmplan.errors import InputError, at
from vmplan.formats import heading_units, numerals
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.scenario import DAY, HORIZON, Span
from vmplan.formats.sizes import cells_with_sizes, read_size, split_unit
from vmplan.formats.structure import converter, structure

_SPREADSHEET_DAYS = 36_526, 73_051
"""The years 2000 to 2099, as spreadsheets count days."""
FLAGS = {"true": True, "yes": True, "y": True, "1": True}
FLAGS |= {"false": False, "no": False, "n": False, "0": False}


class Words(tuple[str, ...]):
    """A list of names. A file may give a single name without brackets."""


class _ColumnNames(Words):
    """One column, or several to be summed."""


@attrs.frozen
class TextColumn:
    column: str
    default: str | None = None


@attrs.frozen
class NumberColumn:
    column: _ColumnNames
    scale: float | None = None
    default: float | str | None = None
    """What a blank cell holds, before scaling. Text is a size, as in a cell."""

    def __attrs_post_init__(self) -> None:
        if self.scale is not None:
            values.number(self.scale, "scale", positive=True)
        if isinstance(self.default, str):
            with at("default"):
                numerals.read_number(split_unit(self.default)[0])
        elif self.default is not None and not abs(self.default) <= values.MAX_NUMBER:
            raise InputError(f"default must be a number up to {values.MAX_NUMBER:.0e}")


@attrs.frozen
class FlagColumn:
    column: str
    default: bool | None = None


Text = str | TextColumn
Texts = Words | TextColumn
Flag = bool | FlagColumn
Number = float | NumberColumn
Seconds = Span | NumberColumn
HostCells = Number | list[dict[str, Number]]
"""A number of equal NUMA cells, or what each of them has."""


def columns_of(value: object) -> Iterator[str]:
    """The columns that an entry, or one of its values, reads."""
    if isinstance(value, (TextColumn, FlagColumn)):
        yield value.column
    elif isinstance(value, NumberColumn):
        yield from value.column
    elif isinstance(value, (Mapping, list)):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from columns_of(inner)
    elif attrs.has(kind := type(value)):
        for field in attrs.fields(kind):
            yield from columns_of(getattr(value, field.name))


def text(value: Text | None, row: CsvRow) -> str | None:
    if isinstance(value, TextColumn):
        return row.cells[value.column] or value.default
    return value


def with_columns(table: dict[str, Any]) -> dict[str, Any]:
    """A VM's `data`, with each top-level `{ column = ... }` turned into a `TextColumn`."""
    if "column" in table:
        raise InputError('a column goes under a key, as in data = { name = { column = "..." } }')
    return {
        key: structure(cell, TextColumn) if isinstance(cell, dict) and "column" in cell else cell
        for key, cell in table.items()
    }


def data(value: Any, row: CsvRow) -> Any:
    """A VM's `data`, with its columns read from a row. A blank cell leaves its key out."""
    if not isinstance(value, dict):
        return value
    return {
        key: text(cell, row) if isinstance(cell, TextColumn) else cell
        for key, cell in value.items()
        if not isinstance(cell, TextColumn) or text(cell, row) is not None
    }


def texts(value: Texts | None, row: CsvRow) -> tuple[str, ...] | None:
    """A list of names. Within a cell they are separated by commas, semicolons or line breaks."""
    if not isinstance(value, TextColumn):
        return value
    parts = (part.strip() for part in re.split(r"[,;\n]", text(value, row) or ""))
    return tuple(filter(None, parts)) or None


def flag(value: Flag | None, row: CsvRow) -> bool | None:
    if not isinstance(value, FlagColumn):
        return value
    if (cell := row.cells[value.column]) and cell.lower() not in FLAGS:
        raise InputError(f"column {value.column!r}: {values.shown(cell)} is neither yes nor no")
    return FLAGS.get(cell.lower(), value.default)


def whole(
    value: Number | None, row: CsvRow, what: str, least: int = -values.MAX_NUMBER
) -> int | None:
    found = number(value, row)
    if isinstance(found, float) and found.is_integer():
        found = int(found)
    return None if found is None else values.integer(found, what, least=least)


def number(value: Number | None, row: CsvRow, resource: str | None = None) -> float | None:
    """A number, or None for a blank. The cell may have a unit only if `resource` is given."""
    if not isinstance(value, NumberColumn):
        return value
    if value.default is None and not any(row.cells[name] for name in value.column):
        return None
    return amount(value, row, resource)


def amount(value: Number, row: CsvRow, resource: str | None = None) -> float:
    """Like `number`, but a blank cell is an error."""
    if not isinstance(value, NumberColumn):
        return value
    total = 0.0
    for name in value.column:
        with at(f"column {name!r}"):
            if row.cells[name]:
                cell = _read(row.cells[name], row.read_number, resource, value.scale)
                if resource and value.scale is None and not split_unit(row.cells[name])[1]:
                    heading_units.check_resource(name, resource)
            elif isinstance(value.default, str):
                cell = _read(value.default, numerals.read_number, resource, value.scale)
            elif value.default is not None:
                cell = value.default
            else:
                raise InputError("the cell is blank; fill it, or give the column a default")
            if cell < 0 and len(value.column) > 1:
                raise InputError(f"it must be zero or more, not {cell:g}")
        total += cell
    total *= value.scale or 1
    return int(total) if float(total).is_integer() else total


def _read(
    text: str, read_number: Callable[[str], float], resource: str | None, scale: float | None
) -> float:
    if resource is None or not split_unit(text)[1]:
        return read_number(text)
    size = read_size(resource, text, read_number)
    if scale not in (None, 1):
        raise InputError(f"{values.shown(text)} has a unit, so its column takes no scale")
    return size


def duration(value: Number | None, row: CsvRow) -> float | None:
    """A number of seconds."""
    if isinstance(value, NumberColumn) and value.scale is None:
        for name in value.column:
            if row.cells[name]:
                with at(f"column {name!r}"):
                    heading_units.check_time(name)
    return number(value, row)


def seconds(value: Seconds | None, row: CsvRow) -> Span | None:
    if not isinstance(value, NumberColumn):
        return value
    found = duration(value, row)
    return None if found is None else Span(found, found)


def times(value: NumberColumn, rows: list[tuple[str, CsvRow]]) -> list[float | None]:
    """A column of times, as seconds into the run. Each row comes with its place for messages.

    Dates count from the earliest one. So do numbers that are large enough to be Unix timestamps.
    """
    name = value.column[0]
    found: list[float | None] = []
    dated: list[float] = []
    plain: list[float] = []
    for place, row in rows:
        with at(place):
            with at(f"column {name!r}"):
                date = row.timestamp(name)
            moment = duration(value, row) if date is None else date
            found.append(moment)
            if moment is not None and row.cells[name]:
                (plain if date is None else dated).append(moment)
            if dated and plain:
                raise InputError(f"column {name!r} holds both dates and numbers")
    first, last = min(dated or plain, default=0), max(dated or plain, default=0)
    if (
        plain
        and value.scale is None
        and _SPREADSHEET_DAYS[0] <= first <= last < _SPREADSHEET_DAYS[1]
    ):
        raise InputError(
            f"{rows[0][0]}: column {name!r} may hold a spreadsheet's day numbers; "
            f"give it scale = {DAY} if so, or scale = 1 for seconds"
        )
    origin = first if dated or first >= HORIZON else 0
    return [
        moment - origin if moment is not None and row.cells[name] else moment
        for moment, (_, row) in zip(found, rows, strict=True)
    ]


def _words(value: Any, _: object) -> Words:
    if isinstance(value, list):
        return Words(converter.structure(value, list[str]))
    return Words([converter.structure(value, str)])


def _column_names(value: Any, _: object) -> _ColumnNames:
    if not (names := _words(value, Words)):
        raise InputError("must name a column")
    return _ColumnNames(names)


def _span(value: Any, _: object) -> Span:
    ends = value if isinstance(value, list) else [value, value]
    if len(ends) != 2 or any(type(end) not in (int, float) for end in ends):
        raise InputError(f"must be seconds, or [least, most], not {values.shown(value)}")
    if ends[0] > ends[1]:
        raise InputError(f"must be [least, most], not {value}")
    return Span(*ends)


def _host_cells(value: Any, _: object) -> object:
    kind: Any = Number
    if isinstance(value, list):
        value, kind = cells_with_sizes(value), list[dict[str, Number]]
    return converter.structure(value, kind)


def _default(value: Any, _: object) -> object:
    if isinstance(value, str):
        return value.strip()
    return None if value is None else converter.structure(value, float)


def _register_value_or_column(plain: type, column: type) -> None:
    """Structure `plain | column`: a table is a column reference, and anything else is plain."""
    converter.register_structure_hook_func(
        lambda kind: kind in (plain | column, plain | column | None),
        lambda value, _: converter.structure(value, column if isinstance(value, dict) else plain),
    )


converter.register_structure_hook(Words, _words)
converter.register_structure_hook(_ColumnNames, _column_names)
converter.register_structure_hook(Span, _span)
converter.register_structure_hook_func(lambda kind: kind == float | str | None, _default)
_register_value_or_column(str, TextColumn)
_register_value_or_column(Words, TextColumn)
_register_value_or_column(bool, FlagColumn)
_register_value_or_column(float, NumberColumn)
_register_value_or_column(Span, NumberColumn)
converter.register_structure_hook_func(lambda kind: kind == HostCells | None, _host_cells)
