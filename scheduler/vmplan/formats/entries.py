"""Hosts, VMs and applications as files describe them, in the words of their classes.

One entry stands for one of them, for a count of them, or for every row of a CSV file.
"""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import InputError, at
from vmplan.formats import cells
from vmplan.formats.cells import Flag, Number, Text, TextColumn, Texts
from vmplan.formats.structure import unknown
from vmplan.formats.table import Row, read_table
from vmplan.tenants.application import Application, Gang

MAX_HOSTS = 20_000
MAX_VMS = 100_000

_NO_ROW = Row(0, {}, ",", None)


@attrs.frozen(kw_only=True)
class Rows:
    """What every entry has: the keys that say how many it stands for, and their IDs."""

    csv: str | None = None
    decimal: str | None = None
    id: Text | None = None
    count: Number | None = None

    def __attrs_post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {values.shown(self.decimal)}')
        column = next(cells.columns_of(self), None)
        if self.csv is None and column is not None:
            raise InputError(f"it reads the column {values.shown(column)}, but names no csv file")
        if self.csv is not None and column is None:
            raise InputError('it names a csv file, but no value is { column = "..." }')


@attrs.frozen(kw_only=True)
class Entry(Rows):
    resources: dict[str, Number]
    cluster: Text | None = None

    def amounts(self, row: Row) -> dict[str, float]:
        return {name: cells.amount(value, row) for name, value in self.resources.items()}


@attrs.frozen(kw_only=True)
class HostEntry(Entry):
    labels: dict[str, Text] = attrs.Factory(dict)
    overcommit: dict[str, Number] = attrs.Factory(dict)
    occupied: dict[str, Number] = attrs.Factory(dict)
    images: Texts | None = None

    def described(self, row: Row, host: str) -> Host:
        options = _given(
            cluster=cells.text(self.cluster, row),
            labels=_filled({k: cells.text(v, row) for k, v in self.labels.items()}),
            overcommit=_filled({k: cells.number(v, row) for k, v in self.overcommit.items()}),
            occupied=_filled({k: cells.number(v, row) for k, v in self.occupied.items()}),
            images=cells.texts(self.images, row),
        )
        return Host(host, self.amounts(row), **options)


@attrs.frozen(kw_only=True)
class _GroupEntry:
    name: Text
    keep: Text | None = None
    by: Text | None = None
    limit: Number | None = None
    domain: Text | None = None
    hard: Flag | None = None

    def described(self, row: Row) -> Group | None:
        """None for a row whose cell names no group."""
        if (name := cells.text(self.name, row)) is None:
            return None
        options = _given(
            keep=cells.text(self.keep, row),
            by=cells.text(self.by, row),
            limit=cells.whole(self.limit, row, "limit"),
            domain=cells.text(self.domain, row),
            hard=cells.flag(self.hard, row),
        )
        return Group(name, **options)


@attrs.frozen(kw_only=True)
class VMEntry(Entry):
    priority: Number | None = None
    pin: Text | None = None
    hosts: Texts | None = None
    requires: dict[str, Texts] = attrs.Factory(dict)
    requirement: Text | None = None
    rank: Text | None = None
    beside: Texts | None = None
    conflicts: Texts | None = None
    replaces: Texts | None = None
    groups: list[_GroupEntry] | None = None
    soft: Texts | None = None
    image: Text | None = None
    movable: Flag | None = None
    application: Text | None = None
    task_group: Text | None = None
    preemptible: Flag | None = None
    preempts: Flag | None = None
    data: Any = None
    """Any JSON. With a CSV file, a value in its outermost table may name a column."""

    def __attrs_post_init__(self) -> None:
        if self.csv is not None and isinstance(self.data, dict):
            with at("data"):
                object.__setattr__(self, "data", cells.with_columns(self.data))
        super().__attrs_post_init__()

    def described(self, row: Row, vm: str) -> VM:
        texts = "cluster", "pin", "requirement", "rank", "image", "application", "task_group"
        lists = "hosts", "beside", "conflicts", "replaces", "soft"
        options = _given(
            priority=cells.whole(self.priority, row, "priority"),
            requires=_filled({k: cells.texts(v, row) for k, v in self.requires.items()}) or None,
            groups=[g for entry in self.groups or () if (g := entry.described(row))] or None,
            movable=cells.flag(self.movable, row),
            preemptible=cells.flag(self.preemptible, row),
            preempts=cells.flag(self.preempts, row),
            data=cells.data(self.data, row),
            **{key: cells.text(getattr(self, key), row) for key in texts},
            **{key: cells.texts(getattr(self, key), row) for key in lists},
        )
        return VM(vm, self.amounts(row), **options)


@attrs.frozen(kw_only=True)
class ApplicationEntry(Rows):
    user: Text | None = None
    groups: Texts | None = None
    queue: Text | None = None
    gang: Gang | None = None

    def described(self, row: Row, application: str) -> Application:
        options = _given(
            user=cells.text(self.user, row),
            groups=cells.texts(self.groups, row),
            queue=cells.text(self.queue, row),
        )
        return Application(application, gang=self.gang, **options)


class EntryExpander:
    """The entries of one kind in one file: their rows, and IDs that are distinct and few."""

    def __init__(self, what: str, most: int, folder: Path) -> None:
        self.places: dict[str, str] = {}
        """Where each ID was given."""
        self._what = what
        self._most = most
        self._folder = folder
        self._numbers: Counter[str] = Counter()

    def rows(self, entry: Rows, place: str) -> list[tuple[str, Row]]:
        """Each row with its place. An entry without a file is one row."""
        if entry.csv is None:
            return [(place, _NO_ROW)]
        path = self._folder / entry.csv
        with at(place):
            rows = read_table(path, dict.fromkeys(cells.columns_of(entry)), entry.decimal)
        return [(f"{place}: {path}: line {row.line}", row) for row in rows]

    def ids(self, entry: Rows, row: Row, place: str) -> list[str]:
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
    if name is None or name in known:
        return
    if len(known) > 10 or not known:
        raise InputError(f"unknown {what} {values.shown(name)}")
    raise unknown(what, name, known)


def _filled(cells: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in cells.items() if value is not None}


def _given(**options: Any) -> dict[str, Any]:
    return _filled(options)
