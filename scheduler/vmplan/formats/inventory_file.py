"""Files of hosts, or of VMs. An entry reads as it does in a scenario, its CSV columns included.

A CSV file may also stand alone. Its header then says what each column is.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import InputError, at
from vmplan.formats import mapping
from vmplan.formats.document import read_document, read_text
from vmplan.formats.entries import MAX_HOSTS, MAX_VMS, Entry, Roll
from vmplan.formats.mapping import Number, Text
from vmplan.formats.structure import structure, unknown
from vmplan.formats.table import Row, find_header, records

T = TypeVar("T", Host, VM)


@attrs.frozen(kw_only=True)
class _HostColumns(Entry):
    labels: dict[str, Text] = attrs.Factory(dict)
    overcommit: dict[str, Number] = attrs.Factory(dict)
    occupied: dict[str, Number] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class _VMColumns(Entry):
    priority: Number | None = None
    pin: Text | None = None
    image: Text | None = None
    requirement: Text | None = None
    rank: Text | None = None
    application: Text | None = None


@attrs.frozen
class _File:
    hosts: list[dict[str, Any]] = attrs.Factory(list)
    vms: list[dict[str, Any]] = attrs.Factory(list)


def read_hosts(path: Path) -> list[Host]:
    return _read(path, "hosts", Host, _HostColumns, Roll("host", MAX_HOSTS, path.parent))


def read_vms(path: Path) -> list[VM]:
    return _read(path, "vms", VM, _VMColumns, Roll("VM", MAX_VMS, path.parent))


def _read(path: Path, key: str, kind: type[T], columns: type[Entry], roll: Roll) -> list[T]:
    if path.suffix.lower() in (".csv", ".tsv"):
        return list(_entry(_from_header(path, kind, columns), key, kind, columns, roll))
    data = read_document(path)
    with at(path):
        found = [
            each
            for index, table in enumerate(getattr(structure(data, _File), key))
            for each in _entry(table, f"{key}[{index}]", kind, columns, roll)
        ]
        if not found:
            raise InputError(f"it has no {key}; in TOML, each is a [[{key}]]")
        return found


def _entry(
    table: Mapping[str, Any], place: str, kind: type[T], columns: type[Entry], roll: Roll
) -> Iterator[T]:
    """The keys that `columns` has may come from a row. The others are `kind`'s own fields."""
    flexible = attrs.fields_dict(columns)
    with at(place):
        for key in table:
            if key.lower() not in (known := {**flexible, **attrs.fields_dict(kind)}):
                raise unknown("key", key, known)
        entry = structure({k: v for k, v in table.items() if k.lower() in flexible}, columns)
        if entry.id is None:
            raise InputError("the key 'id' is missing")
    fixed = {key: value for key, value in table.items() if key.lower() not in flexible}
    for where, row in roll.rows(entry, place):
        with at(where):
            cells = {**fixed, **_cells(entry, row), "resources": entry.amounts(row)}
            if ids := roll.ids(entry, row, where):
                first = structure({"id": ids[0], **cells}, kind)
                yield from (attrs.evolve(first, id=each) for each in ids)


def _cells(entry: Entry, row: Row) -> dict[str, Any]:
    def read(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: cell for k, v in value.items() if (cell := read(key, v)) is not None}
        if key == "priority":
            return mapping.whole(value, row, key)
        is_text = isinstance(value, (str, mapping.TextColumn))
        return mapping.text(value, row) if is_text else mapping.number(value, row)

    given = attrs.asdict(entry, recurse=False)
    keys = given.keys() - {"csv", "decimal", "id", "count", "resources"}
    return {key: cell for key in keys if (cell := read(key, given[key])) is not None}


def _from_header(path: Path, kind: type, columns: type[Entry]) -> dict[str, Any]:
    """The entry that reads every column: as a key, as `table.name`, or else as a resource."""
    text = read_text(path)
    with at(path):
        delimiter, start, _ = find_header(text, ["id"])
        header = next(cells for line, cells in records(text, delimiter) if line == start)
        fields = attrs.fields_dict(columns)
        tables = [key for key, field in fields.items() if isinstance(field.default, attrs.Factory)]  # type: ignore[arg-type]
        entry: dict[str, Any] = {"csv": path.name, "resources": {}}
        for title in filter(None, header):
            key, dot, name = (part.strip() for part in title.partition("."))
            key, column = key.lower(), {"column": title}
            if dot and (table := {"label": "labels"}.get(key, key)) in tables:
                entry.setdefault(table, {})[name] = column
            elif not dot and key in fields.keys() - {"csv", "decimal", "resources", *tables}:
                entry[key] = column
            elif key in attrs.fields_dict(kind):
                raise InputError(f"line {start}: {title!r} cannot be a column; use TOML or JSON")
            else:
                # A blank is none of it, but for the two that everything has.
                usual = title.lower() in ("cpu", "memory")
                resource = {title.lower(): column} if usual else {title: {**column, "default": 0}}
                entry["resources"] |= resource
        return entry
