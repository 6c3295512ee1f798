"""Entries of a file that describe hosts, VMs or applications.

An entry describes one object, `count` identical ones, or one for every row of a CSV file. Its keys
are derived from the fields of `Host`, `VM` or `Application`, so a new field needs no change here.
"""

import typing
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import attrs

from vmplan import fields, values
from vmplan.cluster.group import Group
from vmplan.cluster.hardware import even_cells
from vmplan.cluster.host import Host
from vmplan.cluster.rules.globs import glob
from vmplan.cluster.vm import VM
from vmplan.errors import InputError, at
from vmplan.formats import cells
from vmplan.formats.cells import Flag, HostCells, Number, Text, TextColumn, Texts, whole
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.row_filter import RowFilter
from vmplan.formats.sizes import AMOUNT_KEYS
from vmplan.formats.structure import unknown
from vmplan.formats.table import Notify, read_table
from vmplan.tenants.application import Application

T = TypeVar("T")
E = TypeVar("E", bound="Entry")

MAX_HOSTS = 20_000
MAX_VMS = 100_000

_NO_ROW = CsvRow(0, {}, ",", None)

_Read = Callable[[Any, CsvRow], Any]
"""Takes what an entry has under a key, and a row. Returns the field's value, or None if blank."""


def _key_for(name: str, annotation: Any) -> tuple[Any, _Read]:
    """The type that a file may give for a field, and how to read the field's value from that."""
    annotation = fields.without_none(annotation)
    if annotation is str or typing.get_origin(annotation) is typing.Literal:
        return Text, cells.text
    if annotation is bool:
        return Flag, cells.flag
    if annotation is int:
        return Number, partial(cells.whole, what=name)
    if annotation is float:
        return Number, cells.duration if name in ("deadline", "ttl") else cells.number
    if annotation in (Collection[str], str | Collection[str]):
        return Texts, cells.texts
    if annotation == Collection[Group]:
        return list[_GroupEntry], _read_groups
    if name in AMOUNT_KEYS:
        return dict[str, Number], _read_filled_amounts
    if typing.get_origin(annotation) is Mapping:
        kind, read = _key_for(name, typing.get_args(annotation)[1])
        return dict[str, kind], partial(_read_mapping, read)  # type: ignore[valid-type]
    return annotation, lambda value, _: value  # It cannot come from a column.


def _read_mapping(read: _Read, given: Mapping[str, Any], row: CsvRow) -> dict[str, Any]:
    return {key: found for key, value in given.items() if (found := read(value, row)) is not None}


def _read_amounts(given: Mapping[str, Number], row: CsvRow) -> dict[str, float]:
    return {name: cells.amount(value, row, name) for name, value in given.items()}


def _read_filled_amounts(given: Mapping[str, Number], row: CsvRow) -> dict[str, float]:
    """The amounts, leaving out those whose cells are blank."""
    found = {name: cells.number(value, row, name) for name, value in given.items()}
    return {name: amount for name, amount in found.items() if amount is not None}


def _read_groups(entries: list["_GroupEntry"], row: CsvRow) -> list[Group]:
    return [
        Group(name, **_read_fields(entry, row))
        for entry in entries
        if (name := cells.text(entry.name, row)) is not None
    ]


def _keys_from(described: type) -> fields.Transformer:
    """Give an entry class an optional key for each field of `described` that it lacks."""

    def key(field: "attrs.Attribute[Any]") -> "attrs.Attribute[Any]":
        kind, read = _key_for(field.name, field.type)
        return field.evolve(
            type=kind | None, default=None, kw_only=True, converter=None, metadata={"read": read}
        )

    return lambda _, declared: [
        *declared,
        *(key(f) for f in attrs.fields(described) if all(f.name != d.name for d in declared)),
    ]


def _read_fields(entry: Any, row: CsvRow) -> dict[str, Any]:
    """Constructor arguments from the keys that `_keys_from` added, without the blank ones."""
    found = {
        field.name: field.metadata["read"](given, row)
        for field in attrs.fields(type(entry))
        if field.metadata and (given := getattr(entry, field.name)) is not None
    }
    return {name: value for name, value in found.items() if value is not None}


@attrs.frozen(kw_only=True)
class Entry:
    """The keys that say how many objects an entry describes, and their IDs."""

    csv: str | None = None
    decimal: str | None = None
    where: RowFilter | None = None
    id: Text | None = None
    count: Number | None = None

    def __attrs_post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {values.shown(self.decimal)}')
        column = next(cells.columns_of(self), None)
        if self.csv is None and column is not None:
            raise InputError(f"it reads the column {values.shown(column)}, but names no csv file")
        if self.csv is None and self.where is not None:
            raise InputError("where chooses rows, but it names no csv file")
        if self.csv is not None and column is None:
            raise InputError('it names a csv file, but no value is { column = "..." }')


@attrs.frozen(kw_only=True)
class SizedEntry(Entry):
    resources: dict[str, Number]

    def amounts(self, row: CsvRow) -> dict[str, float]:
        return _read_amounts(self.resources, row)


@attrs.frozen(kw_only=True, field_transformer=_keys_from(Host))
class HostEntry(SizedEntry):
    cells: HostCells | None = None

    def build(self, row: CsvRow, host: str) -> Host:
        amounts, found = self.amounts(row), _read_fields(self, row)
        if isinstance(self.cells, list):
            found["cells"] = [_read_amounts(cell, row) for cell in self.cells]
        elif (count := whole(self.cells, row, "cells", least=1)) is not None:
            found["cells"] = even_cells(amounts, count)
        return Host(host, amounts, **found)


@attrs.frozen(kw_only=True, field_transformer=_keys_from(Group))
class _GroupEntry:
    name: Text
    """A row whose cell is blank is in no such group."""


def _vm_data(data: Any, entry: Any) -> Any:
    if entry.csv is None or not isinstance(data, dict):
        return data
    with at("data"):
        return cells.with_columns(data)


@attrs.frozen(kw_only=True, field_transformer=_keys_from(VM))
class VMEntry(SizedEntry):
    data: Any = attrs.field(
        default=None,
        converter=attrs.Converter(_vm_data, takes_self=True),  # type: ignore[misc]
    )
    """Any JSON. With a CSV file, a value in its outermost table may name a column."""

    def build(self, row: CsvRow, vm: str) -> VM:
        return VM(vm, self.amounts(row), data=cells.data(self.data, row), **_read_fields(self, row))


@attrs.frozen(kw_only=True)
class HostedVMEntry(VMEntry):
    host: Text | None = None
    """The host that the VM runs on already. Unlike `pin` and `hosts`, this is no rule."""


@attrs.frozen(kw_only=True)
class AdoptedVMEntry(HostedVMEntry):
    resources: dict[str, Number] = attrs.Factory(dict)
    """A known VM needs none."""

    def describes(self, row: CsvRow) -> bool:
        """Whether it says more of a VM than its ID and its host."""
        return bool(self.resources or self.data is not None or _read_fields(self, row))


@attrs.frozen(kw_only=True, field_transformer=_keys_from(Application))
class ApplicationEntry(Entry):
    def build(self, row: CsvRow, application: str) -> Application:
        return Application(application, **_read_fields(self, row))


class EntryExpander:
    """Expands a file's entries of one kind into rows and IDs, which must be unique and bounded."""

    def __init__(self, what: str, most: int, folder: Path, notify: Notify | None = None) -> None:
        self.places: dict[str, str] = {}
        """Where in the file each ID was given."""
        self._what = what
        self._most = most
        self._folder = folder
        self._notify = notify
        self._numbers: Counter[str] = Counter()

    def expand(self, entry: E, place: str, build: Callable[[E, CsvRow, str], T]) -> list[T]:
        """Call `build` with the entry, the row and the ID of each object that it describes."""
        built: list[T] = []
        for row_place, row in self.rows(entry, place):
            with at(row_place):
                built += [build(entry, row, name) for name in self.ids(entry, row, row_place)]
        return built

    def rows(self, entry: Entry, place: str) -> list[tuple[str, CsvRow]]:
        """Each row with its place for messages. An entry without a CSV file has one empty row."""
        if entry.csv is None:
            return [(place, _NO_ROW)]
        path = self._folder / entry.csv
        columns = dict.fromkeys(cells.columns_of(entry))
        with at(place):
            rows = read_table(path, columns, entry.decimal, entry.where, self._notify)
        return [(f"{place}: {path}: line {row.line}", row) for row in rows]

    def ids(self, entry: Entry, row: CsvRow, place: str) -> list[str]:
        """The IDs of a row's objects. An ID that several would share is numbered: web-1, web-2."""
        given = cells.text(entry.id, row)
        count = cells.whole(entry.count, row, "count", least=0)
        if given is None and isinstance(entry.id, TextColumn):
            raise InputError(f"column {entry.id.column!r}: the cell is blank, and so is no ID")
        wanted = 1 if count is None else count
        if len(self.places) + wanted > self._most:
            raise InputError(f"that is more than the limit of {self._most:,} {self._what}s")
        shared = entry.csv is not None and not isinstance(entry.id, TextColumn)
        if given is not None and count is None and not shared:
            ids = [given]
        else:
            stem = self._what.lower() if given is None else given
            ids = [f"{stem}-{self._numbers[stem] + n + 1}" for n in range(wanted)]
            self._numbers[stem] += wanted
        for each in ids:
            if each in self.places:
                raise InputError(f"the ID {each!r} is taken already, by {self.places[each]}")
            self.places[each] = place
        return ids


def check_known(what: str, name: str | None, known: Collection[str]) -> None:
    """Raise `InputError` if a name is given and not known, with a hint if few are known."""
    if name is None or name in known:
        return
    if len(known) > 10 or not known:
        raise InputError(f"unknown {what} {values.shown(name)}")
    raise unknown(what, name, known)


def matching(what: str, patterns: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    """The known IDs that match. An exact ID matches itself even if it looks like a pattern."""
    found: list[str] = []
    for pattern in patterns:
        matched = [pattern] if pattern in known else list(filter(glob(pattern).matches, known))
        if not matched:
            check_known(what, pattern, known)
        found += matched
    return tuple(dict.fromkeys(found))
