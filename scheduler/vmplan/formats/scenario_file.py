"""Scenario files. Whatever is wrong with one is found here, before anything runs."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import InputError, at
from vmplan.formats import mapping
from vmplan.formats.document import read_document
from vmplan.formats.mapping import Number, NumberColumn, Seconds, Text, TextColumn
from vmplan.formats.scenario import (
    DAY,
    HORIZON,
    BaselineSettings,
    Guest,
    PolicyName,
    Scenario,
    Span,
    within,
)
from vmplan.formats.structure import structure, unknown
from vmplan.formats.table import Row, read_table
from vmplan.plan.action import DEFAULT_CLUSTER
from vmplan.plan.limits import Limits
from vmplan.planners.window import Window

MAX_HOSTS = 20_000
MAX_VMS = 100_000

_BOOT = Span(10, 10)
_NO_TIME = Span(0, 0)
_NO_ROW = Row(0, {}, ",", None)


@attrs.frozen(kw_only=True)
class _Entry:
    csv: str | None = None
    decimal: str | None = None
    id: Text | None = None
    count: Number | None = None
    resources: dict[str, Number]
    cluster: Text | None = None

    def __attrs_post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {values.shown(self.decimal)}')
        column = next(mapping.columns_of(self), None)
        if self.csv is None and column is not None:
            raise InputError(f"it reads the column {values.shown(column)}, but names no csv file")
        if self.csv is not None and column is None:
            raise InputError('it names a csv file, but no value is { column = "..." }')


@attrs.frozen(kw_only=True)
class _HostEntry(_Entry):
    labels: dict[str, Text] = attrs.Factory(dict)
    overcommit: dict[str, Number] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class _VMEntry(_Entry):
    priority: Number | None = None
    host: Text | None = None
    at: Seconds | None = None
    rate: float | None = None
    boot: Seconds | None = None
    download: Seconds | None = None
    download_share: Number | None = None
    image: Text | None = None
    failure_rate: Number | None = None
    lifetime: Seconds | None = None
    shutdown: Seconds | None = None


@attrs.frozen(kw_only=True)
class _ScenarioFile:
    hosts: list[_HostEntry]
    vms: list[_VMEntry]
    limits: Limits = attrs.Factory(Limits)
    window: Window = attrs.Factory(Window)
    policy: PolicyName = PolicyName.SPREAD
    tick: float = 1
    seed: int = 0
    baseline: dict[str, Any] = attrs.Factory(dict)


def read_scenario(path: Path) -> Scenario:
    data = read_document(path)
    with at(path):
        file = structure(data, _ScenarioFile)
        hosts = {host.id: host for host in _hosts(file.hosts, path.parent)}
        if not hosts:
            raise InputError("hosts: there must be at least one")
        clusters = dict.fromkeys(host.cluster for host in hosts.values())
        for host in file.limits.hosts:
            with at("limits.hosts"):
                _check_known("host", host, hosts)
        for cluster in file.limits.clusters:
            with at("limits.clusters"):
                _check_known("cluster", cluster, clusters)
        guests = tuple(_guests(file.vms, path.parent, hosts, clusters))
        if all(guest.host is not None for guest in guests):
            raise InputError("vms: there must be at least one that is not on a host already")
        return Scenario(
            hosts=tuple(hosts.values()),
            guests=guests,
            limits=file.limits,
            window=file.window,
            policy=file.policy,
            tick=file.tick,
            seed=file.seed,
            baseline=_baseline(file),
        )


def _baseline(file: _ScenarioFile) -> BaselineSettings:
    with at("baseline"):
        settings = structure(file.baseline, BaselineSettings)
    if any(key.lower() == "max_host" for key in file.baseline):
        return settings
    # With fewer VMs for a host in each plan than it has slots, the baseline could not use them.
    return attrs.evolve(settings, max_host=file.limits.per_host)


class _Roll:
    """The hosts, or the VMs, of one scenario: their rows, and IDs that are distinct and few."""

    def __init__(self, what: str, most: int, folder: Path) -> None:
        self._what = what
        self._most = most
        self._folder = folder
        self._places: dict[str, str] = {}
        self._numbers: Counter[str] = Counter()

    def rows(self, entry: _Entry, place: str) -> list[tuple[str, Row]]:
        """Each row with its place. An entry without a file is one row."""
        if entry.csv is None:
            return [(place, _NO_ROW)]
        path = self._folder / entry.csv
        with at(place):
            rows = read_table(path, dict.fromkeys(mapping.columns_of(entry)), entry.decimal)
        return [(f"{place}: {path}: line {row.line}", row) for row in rows]

    def ids(self, entry: _Entry, row: Row, place: str) -> list[str]:
        given, count = mapping.text(entry.id, row), _whole(entry.count, row, "count", least=0)
        if given is None and isinstance(entry.id, TextColumn):
            raise InputError(f"column {entry.id.column!r}: the cell is blank, and so is no ID")
        wanted = 1 if count is None else count
        if len(self._places) + wanted > self._most:
            raise InputError(f"that is more than the limit of {self._most:,} {self._what}s")
        shared = entry.csv is not None and not isinstance(entry.id, TextColumn)
        if given is not None and count is None and not shared:
            ids = [given]
        else:
            stem = self._what.lower() if given is None else given
            ids = [f"{stem}-{self._numbers[stem] + n + 1}" for n in range(wanted)]
            self._numbers[stem] += wanted
        for each in ids:
            if each in self._places:
                raise InputError(f"the ID {each!r} is taken already, by {self._places[each]}")
            self._places[each] = place
        return ids


def _hosts(entries: list[_HostEntry], folder: Path) -> Iterator[Host]:
    roll = _Roll("host", MAX_HOSTS, folder)
    for index, entry in enumerate(entries):
        for place, row in roll.rows(entry, f"hosts[{index}]"):
            with at(place):
                resources = _resources(entry, row)
                cluster = mapping.text(entry.cluster, row)
                labels = {key: mapping.text(value, row) for key, value in entry.labels.items()}
                ratios = {key: mapping.number(v, row) for key, v in entry.overcommit.items()}
                for host_id in roll.ids(entry, row, place):
                    yield Host(
                        host_id,
                        resources,
                        cluster=DEFAULT_CLUSTER if cluster is None else cluster,
                        labels={key: v for key, v in labels.items() if v is not None},
                        overcommit={key: v for key, v in ratios.items() if v is not None},
                    )


def _guests(
    entries: list[_VMEntry], folder: Path, hosts: Collection[str], clusters: Collection[str]
) -> Iterator[Guest]:
    roll = _Roll("VM", MAX_VMS, folder)
    for index, entry in enumerate(entries):
        with at(f"vms[{index}]"):
            gap = 0 if entry.rate is None else 1 / within(entry.rate, "rate", 1e-6, 10**6)
            if entry.download is None and (entry.download_share, entry.image) != (None, None):
                raise InputError("download_share and image need download, the seconds it takes")
        rows = roll.rows(entry, f"vms[{index}]")
        arrived = 0
        for (place, row), start in zip(rows, _starts(entry, rows), strict=True):
            with at(place):
                if not (ids := roll.ids(entry, row, place)):
                    continue
                guest = _guest(entry, row, ids[0], start)
                _check_known("host", guest.host, hosts)
                _check_known("cluster", guest.vm.cluster, clusters)
                for vm_id in ids:
                    arrival = Span(start.low + arrived * gap, start.high + arrived * gap)
                    arrived += guest.host is None
                    if guest.host is None and not arrival.high < HORIZON:
                        raise InputError(
                            f"{vm_id} arrives {arrival.high:,.0f} s after the start; "
                            f"a run lasts {HORIZON // DAY} days at most"
                        )
                    yield attrs.evolve(guest, vm=attrs.evolve(guest.vm, id=vm_id), at=arrival)


def _guest(entry: _VMEntry, row: Row, vm_id: str, start: Span) -> Guest:
    def span(key: str, most: float = DAY) -> Span | None:
        found = mapping.seconds(getattr(entry, key), row)
        return found and Span(within(found.low, key, 0, most), within(found.high, key, 0, most))

    def share(key: str, default: float) -> float:
        found = mapping.number(getattr(entry, key), row)
        return default if found is None else within(found, key, 0, 1)

    return Guest(
        vm=VM(
            vm_id,
            _resources(entry, row),
            priority=_whole(entry.priority, row, "priority") or 0,
            cluster=mapping.text(entry.cluster, row),
        ),
        host=mapping.text(entry.host, row),
        at=Span(values.number(start.low, "at"), values.number(start.high, "at")),
        boot=span("boot") or _BOOT,
        download=span("download") or _NO_TIME,
        download_share=share("download_share", 1),
        image=mapping.text(entry.image, row),
        failure_rate=share("failure_rate", 0),
        lifetime=span("lifetime", values.MAX_NUMBER),
        shutdown=span("shutdown") or _NO_TIME,
    )


def _starts(entry: _VMEntry, rows: list[tuple[str, Row]]) -> list[Span]:
    if not isinstance(entry.at, NumberColumn):
        return [entry.at or _NO_TIME] * len(rows)
    # A VM that runs already is never requested, so its date must not become the start of time.
    requested = []
    for place, row in rows:
        with at(place):
            if mapping.text(entry.host, row) is None:
                requested.append((place, row))
    times = dict(
        zip((row.line for _, row in requested), mapping.times(entry.at, requested), strict=True)
    )
    return [Span(time := times.get(row.line) or 0, time) for _, row in rows]


def _resources(entry: _Entry, row: Row) -> dict[str, float]:
    return {name: mapping.amount(value, row) for name, value in entry.resources.items()}


def _whole(
    value: Number | None, row: Row, what: str, least: int = -values.MAX_NUMBER
) -> int | None:
    found = mapping.number(value, row)
    if isinstance(found, float) and found.is_integer():
        found = int(found)
    return None if found is None else values.integer(found, what, least=least)


def _check_known(what: str, name: str | None, known: Collection[str]) -> None:
    if name is None or name in known:
        return
    if len(known) > 10:
        raise InputError(f"unknown {what} {values.shown(name)}")
    raise unknown(what, name, known)
