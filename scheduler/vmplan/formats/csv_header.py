"""Derives an entry from the header of a CSV file of hosts or VMs that is given on its own.

Each title is a field, a `field.key`, or else a resource. A title that was probably meant as
something else is refused, since it would silently become a resource or a label that nothing uses.
"""

import difflib
import re
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

import attrs

from vmplan.errors import InputError, at
from vmplan.fields import without_none
from vmplan.formats.document import read_text
from vmplan.formats.entries import SizedEntry
from vmplan.formats.resource_names import canonical, mentioned_in, synonym_of
from vmplan.formats.table import check_title, find_header, records

_REQUIRED = "cpu", "memory"
"""The resources whose cells must not be blank. Under any other, a blank is zero."""
_TABLES = {"label": "labels", "resource": "resources"}
"""Aliases of an entry's tables."""
_RENAME = {
    "cpu": "call it 'cpu'",
    "memory": "call it 'memory', with cells in MiB or with a unit such as 16G",
}
_PLACES = "rack", "row", "room", "chassis", "zone", "site", "region", "datacenter"
"""Titles that say where a host is. Their cells are often numbers, but never amounts."""
_MOST_FAULTS = 20


def entry_from_header(path: Path, kind: type[SizedEntry]) -> dict[str, Any]:
    text = read_text(path)
    with at(path):
        delimiter, start, _ = find_header(text, ["id"])
        header = next(cells for line, cells in records(text, delimiter) if line == start)
        with at(f"line {start}"):
            return {"csv": path.name} | _Header(list(filter(None, header)), kind).entry()


class _Header:
    def __init__(self, titles: Collection[str], kind: type[SizedEntry]) -> None:
        fields = {
            f.name: f for f in attrs.fields(kind) if f.name not in ("csv", "decimal", "where")
        }
        self._titles = titles
        self._tables = [
            name
            for name, field in fields.items()
            if name == "data" or typing.get_origin(without_none(field.type)) is dict
        ]
        # Alone, "data" is the name of a resource, such as a data disk.
        self._fields = fields.keys() - {"data"}
        self._resources = {re.sub(r"^resources?\.", "", title.lower()) for title in titles}
        self._capitalised = any(
            title != title.lower() and _field_name(title) in (*fields, *_REQUIRED)
            for title in titles
        )
        """Whether built-in titles are capitalised. If so, capitals in others are only style."""

    def entry(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"resources": {}}
        faults = []
        for title in self._titles:
            check_title(title)
            try:
                self._add(title, entry)
            except InputError as error:
                faults.append(str(error))
                if len(faults) == _MOST_FAULTS:
                    break
        if faults:
            advice = "To read the file unchanged, name it as the csv of an entry in a TOML file"
            raise InputError("\n  ".join([*faults, advice]))
        return entry

    def _add(self, title: str, entry: dict[str, Any]) -> None:
        table, key = self._destination(title)
        column: dict[str, Any] = {"column": title}
        if table == "resources" and key not in _REQUIRED:
            column["default"] = 0
        holder = entry if table is None else entry.setdefault(table, {})
        if (first := holder.setdefault(key, column)) != column:
            raise InputError(f"{first['column']!r} and {title!r} are the same; delete one")

    def _destination(self, title: str) -> tuple[str | None, str]:
        """The entry's table that a column goes into, if any, and its key."""
        prefix, dot, name = (part.strip() for part in title.partition("."))
        field = _field_name(prefix)
        if dot and (table := _TABLES.get(field, field)) in self._tables:
            if table in ("resources", "overcommit", "occupied"):
                name = canonical(name)
            if prefix != prefix.lower() and name != name.lower():
                raise InputError(
                    f"column {title!r}: the letter case of {name!r} counts; call it "
                    f"{title.lower()!r}, or {f'{prefix.lower()}.{name}'!r} to keep the capitals"
                )
            return table, name
        if not dot and field in self._fields - {"groups", *self._tables}:
            return None, field
        if field in self._fields:
            raise InputError(f"{title!r} cannot be a column; use TOML or JSON")
        if (name := canonical(title)) not in _REQUIRED and (suspicion := self._suspicion(title)):
            raise InputError(
                f"column {title!r} {suspicion}. If it is a resource of its own, call it "
                f"{f'resources.{title}'!r}"
            )
        return "resources", name

    def _suspicion(self, title: str) -> str | None:
        """Why a title may not be meant as a new resource, and what to call it instead."""
        lacking = [name for name in mentioned_in(title) if name not in self._resources]
        if (meant := synonym_of(title) or next(iter(lacking), None)) and meant != title:
            return f"is probably {meant}; {_RENAME.get(meant, f'call it {meant!r}')}"
        prefix, name = re.split(r"[\W_]+|$", title.lower(), maxsplit=1)
        tables = [t for t in (*self._tables, *_TABLES) if _TABLES.get(t, t) in self._tables]
        if name and prefix != "data" and (table := _closest(prefix, tables)):
            return f"is probably {f'{table}.{name}'!r}; call it that"
        if field := _closest(_field_name(title), [*self._fields, "memory"]):
            return f"is probably {field}; {_RENAME.get(field, f'call it {field!r}')}"
        lower = title.lower()
        label = f"label.{lower}" if "labels" in self._tables else f"requires.{lower}"
        if lower in _PLACES:
            return f"is probably a label; call it {label!r}"
        if self._capitalised and title != lower:
            return (
                f"would be a resource with capitals in its name; call it {lower!r} if it is an "
                f"amount, or {label!r} if it is a label"
            )
        return None


def _field_name(title: str) -> str:
    """`Max images` is the field `max_images`."""
    return re.sub(r"[\s-]+", "_", title.lower())


def _closest(word: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, 1, cutoff=0.8)), None)
