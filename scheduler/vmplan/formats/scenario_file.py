"""Scenario files. Every error in a scenario is found here, before anything runs."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.errors import InputError, at
from vmplan.formats import cells
from vmplan.formats.cells import Number, NumberColumn, Seconds
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.document import read_document
from vmplan.formats.entries import (
    MAX_HOSTS,
    MAX_VMS,
    ApplicationEntry,
    EntryExpander,
    HostedVMEntry,
    HostEntry,
    check_known,
    matching,
)
from vmplan.formats.resource_names import Uses, check_spelling
from vmplan.formats.scenario import (
    DAY,
    HORIZON,
    BaselineSettings,
    PolicyName,
    Scenario,
    ScenarioVM,
    Span,
    within,
)
from vmplan.formats.scenario_events import EventEntry, events_of
from vmplan.formats.scenario_images import Catalogue, ImageEntry
from vmplan.formats.structure import structure
from vmplan.formats.table import TABLE_ENDINGS
from vmplan.plan.limits import Limits
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.tenants.application import Application, task_groups
from vmplan.tenants.queues import Queue, Quota, Tree
from vmplan.tenants.registry import Tenants

MAX_APPLICATIONS = 20_000

_DEFAULT_BOOT = Span(10, 10)
_NO_TIME = Span(0, 0)
_SWITCHOVER_SECONDS = 2
_MIB_PER_SECOND = 1024
"""By default a migration copies the VM's memory once, over a link of about 10 Gbit/s."""


@attrs.frozen(kw_only=True)
class _HostEntry(HostEntry):
    failure_rate: Number | None = None


@attrs.frozen(kw_only=True)
class _VMEntry(HostedVMEntry):
    at: Seconds | None = None
    rate: float | None = None
    burst: int = 1
    boot: Seconds | None = None
    download: Seconds | None = None
    download_share: Number | None = None
    failure_rate: Number | None = None
    lifetime: Seconds | None = None
    shutdown: Seconds | None = None
    migration: Seconds | None = None


@attrs.frozen(kw_only=True)
class _ScenarioFile:
    hosts: list[_HostEntry]
    vms: list[_VMEntry]
    images: list[ImageEntry] = attrs.Factory(list)
    prefetch: bool = False
    announce: float | None = None
    events: list[EventEntry] = attrs.Factory(list)
    queues: list[Queue] = attrs.Factory(list)
    quotas: list[Quota] = attrs.Factory(list)
    applications: list[ApplicationEntry] = attrs.Factory(list)
    limits: Limits = attrs.Factory(Limits)
    window: Window = attrs.Factory(Window)
    tuning: Tuning = attrs.Factory(Tuning)
    rebalancing: Rebalancing = attrs.Factory(Rebalancing)
    policy: PolicyName = PolicyName.SPREAD
    tick: float = 1
    seed: int = 0
    baseline: dict[str, Any] = attrs.Factory(dict)


def read_scenario(path: Path) -> Scenario:
    if path.suffix.lower() in TABLE_ENDINGS:
        raise InputError(
            f"{path}: a scenario is TOML; write one that names this file as the csv of its "
            "[[hosts]] or [[vms]]"
        )
    data = read_document(path)
    with at(path):
        file = structure(data, _ScenarioFile)
        catalogue = Catalogue(file.images, path.parent)
        rated = list(_hosts(file.hosts, path.parent, catalogue))
        hosts = {host.id: host for host, _ in rated}
        if not hosts:
            raise InputError("hosts: there must be at least one")
        clusters = dict.fromkeys(host.cluster for host in hosts.values())
        file.limits.check_operations(declared=())
        for host in file.limits.hosts:
            with at("limits.hosts"):
                check_known("host", host, hosts)
        for cluster in file.limits.clusters:
            with at("limits.clusters"):
                check_known("cluster", cluster, clusters)
        # Empty records, used only to find what a controller would refuse.
        tenants = Tenants(Inventory())
        tenants.configure(Tree(file.queues, file.quotas))
        applications = tuple(_applications(file.applications, path.parent, tenants))
        guests = tuple(_guests(file.vms, path.parent, hosts, clusters, tenants, catalogue))
        has_events = file.events or file.rebalancing.mode != "manual"
        if not has_events and all(guest.host is not None for guest in guests):
            raise InputError(
                "vms: there must be at least one that is not on a host already, or else an event"
            )
        events = events_of(file.events, hosts, guests, catalogue)
        _check_resource_names(file, hosts.values(), applications, guests)
        return Scenario(
            hosts=tuple(hosts.values()),
            failure_rates={host.id: rate for host, rate in rated if rate},
            guests=guests,
            images=catalogue.images,
            prefetch=file.prefetch,
            announce=file.announce,
            events=tuple(events),
            queues=tuple(file.queues),
            quotas=tuple(file.quotas),
            applications=applications,
            limits=file.limits,
            window=file.window,
            tuning=file.tuning,
            rebalancing=file.rebalancing,
            policy=file.policy,
            tick=file.tick,
            seed=file.seed,
            baseline=_baseline(file),
        )


def _check_resource_names(
    file: _ScenarioFile,
    hosts: Iterable[Host],
    applications: Iterable[Application],
    guests: Iterable[ScenarioVM],
) -> None:
    """Refuse two names for one resource, such as `RAM` in a quota and `memory` on the hosts."""
    demands: Uses = [
        *((f"queue {queue.name}", [*queue.guarantee, *queue.maximum]) for queue in file.queues),
        *((f"quotas[{n}]", quota.resources) for n, quota in enumerate(file.quotas)),
        *(
            (f"application {application.id}", group.resources)
            for application in applications
            for group in task_groups(application.gang).values()
        ),
        *((f"VM {guest.vm.id}", guest.vm.resources) for guest in guests),
    ]
    check_spelling([(f"host {host.id}", host.resources) for host in hosts], demands)


def _baseline(file: _ScenarioFile) -> BaselineSettings:
    with at("baseline"):
        settings = structure(file.baseline, BaselineSettings)
    if any(key.lower() == "max_host" for key in file.baseline):
        return settings
    # By default the baseline may plan as many VMs for a host as the host has slots.
    return attrs.evolve(settings, max_host=file.limits.per_host)


def _hosts(
    entries: list[_HostEntry], folder: Path, catalogue: Catalogue
) -> Iterator[tuple[Host, float]]:
    """Each host with its failure rate."""

    def build(entry: _HostEntry, row: CsvRow, name: str) -> tuple[Host, float]:
        host = entry.build(row, name)
        if catalogue.images:
            host = attrs.evolve(host, images=catalogue.versions(sorted(host.images), 0))
        return host, _fraction(entry, row, "failure_rate", 0)

    expander = EntryExpander("host", MAX_HOSTS, folder)
    for index, entry in enumerate(entries):
        yield from expander.expand(entry, f"hosts[{index}]", build)


def _applications(
    entries: list[ApplicationEntry], folder: Path, tenants: Tenants
) -> Iterator[Application]:
    def build(entry: ApplicationEntry, row: CsvRow, name: str) -> Application:
        application = entry.build(row, name)
        tenants.check(application)
        tenants.add(application, 0)
        return application

    expander = EntryExpander("application", MAX_APPLICATIONS, folder)
    for index, entry in enumerate(entries):
        yield from expander.expand(entry, f"applications[{index}]", build)


def _guests(
    entries: list[_VMEntry],
    folder: Path,
    hosts: Collection[str],
    clusters: Collection[str],
    tenants: Tenants,
    catalogue: Catalogue,
) -> list[ScenarioVM]:
    expander = EntryExpander("VM", MAX_VMS, folder)
    guests = [
        guest
        for index, entry in enumerate(entries)
        for guest in _guests_of_entry(entry, f"vms[{index}]", expander, hosts, clusters, catalogue)
    ]
    for guest in guests:
        with at(expander.places[guest.vm.id]):
            check_known("application", guest.vm.application, tenants.applications)
            tenants.check_vms([guest.vm])
            for leader in guest.vm.beside:
                with at("beside"):
                    check_known("VM", leader, expander.places)
    with at("vms"):
        Inventory().matcher.check([guest.vm for guest in guests])
    return guests


def _guests_of_entry(
    entry: _VMEntry,
    name: str,
    expander: EntryExpander,
    hosts: Collection[str],
    clusters: Collection[str],
    catalogue: Catalogue,
) -> Iterator[ScenarioVM]:
    with at(name):
        gap = 0 if entry.rate is None else 1 / within(entry.rate, "rate", 1e-6, 10**6)
        burst = values.integer(entry.burst, "burst", least=1)
        if entry.download is None and entry.download_share is not None:
            raise InputError("download_share needs download, the seconds it takes")
    rows = expander.rows(entry, name)
    arrived = 0
    leader, arrival = "", _NO_TIME
    for (place, row), start in zip(rows, _starts(entry, rows), strict=True):
        with at(place):
            if not (ids := expander.ids(entry, row, place)):
                continue
            first = entry.build(row, ids[0])
            guest = _guest(entry, row, first, catalogue)
            for host in first.pin, *(first.hosts or ()):
                check_known("host", host, hosts)
            check_known("cluster", first.cluster, clusters)
            start = Span(values.number(start.low, "at"), values.number(start.high, "at"))
            homes = () if guest.host is None else matching("host", [guest.host], hosts)
            for number, vm_id in enumerate(ids):
                vm = first if vm_id == first.id else attrs.evolve(first, id=vm_id)
                if homes:
                    yield attrs.evolve(guest, vm=vm, host=homes[number % len(homes)], burst=vm_id)
                    continue
                if arrived % burst == 0:
                    leader = vm_id
                    arrival = Span(start.low + arrived * gap, start.high + arrived * gap)
                arrived += 1
                if not arrival.high < HORIZON:
                    raise InputError(
                        f"{vm_id} arrives {arrival.high:,.0f} s after the start; "
                        f"a run lasts {HORIZON // DAY} days at most"
                    )
                yield attrs.evolve(guest, vm=vm, at=arrival, burst=leader)


def _guest(entry: _VMEntry, row: CsvRow, vm: VM, catalogue: Catalogue) -> ScenarioVM:
    """How a VM behaves, apart from its arrival."""

    def span(key: str, most: float = DAY) -> Span | None:
        found = cells.seconds(getattr(entry, key), row)
        return found and found.within(key, most)

    if vm.deadline or vm.ttl or vm.on_lost:  # The model of OpenNebula has none of these.
        raise InputError("a scenario has no deadline, ttl or on_lost; `lifetime` ends a VM")
    images = catalogue.matching(vm.image)
    if images and span("download"):
        raise InputError(f"it takes no download, since [[images]] gives that of {vm.image}")
    copying = min(_SWITCHOVER_SECONDS + vm.resources.get("memory", 0) / _MIB_PER_SECOND, DAY)
    return ScenarioVM(
        vm=vm,
        host=cells.text(entry.host, row),
        at=_NO_TIME,
        burst=vm.id,
        images=images,
        boot=span("boot") or _DEFAULT_BOOT,
        download=span("download") or _NO_TIME,
        download_share=_fraction(entry, row, "download_share", 1),
        failure_rate=_fraction(entry, row, "failure_rate", 0),
        lifetime=span("lifetime", values.MAX_NUMBER),
        shutdown=span("shutdown") or _NO_TIME,
        migration=span("migration") or Span(copying, copying),
    )


def _fraction(entry: _HostEntry | _VMEntry, row: CsvRow, key: str, default: float) -> float:
    found = cells.number(getattr(entry, key), row)
    return default if found is None else within(found, key, 0, 1)


def _starts(entry: _VMEntry, rows: list[tuple[str, CsvRow]]) -> list[Span]:
    """When the first VM of each row is requested."""
    if not isinstance(entry.at, NumberColumn):
        return [entry.at or _NO_TIME] * len(rows)
    # A VM that runs already is never requested, so its date must not become the start of time.
    requested = []
    for place, row in rows:
        with at(place):
            if cells.text(entry.host, row) is None:
                requested.append((place, row))
    times = dict(
        zip((row.line for _, row in requested), cells.times(entry.at, requested), strict=True)
    )
    starts = (times.get(row.line) or 0 for _, row in rows)
    return [Span(start, start) for start in starts]
