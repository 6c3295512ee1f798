"""Files of hosts or of VMs. Their entries are the same as a scenario's, CSV columns included.

A CSV file may also stand alone. Its header then says what each column is.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import InputError, at
from vmplan.formats import cells
from vmplan.formats.csv_header import entry_from_header
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.document import read_document
from vmplan.formats.entries import (
    MAX_HOSTS,
    MAX_VMS,
    AdoptedVMEntry,
    EntryExpander,
    HostedVMEntry,
    HostEntry,
    SizedEntry,
)
from vmplan.formats.structure import structure
from vmplan.formats.table import TABLE_ENDINGS, Notify

_POWER_TITLES = "state", "status", "power"

T = TypeVar("T")
E = TypeVar("E", bound=SizedEntry)

ENDINGS = ".toml", ".json", *TABLE_ENDINGS


@attrs.frozen
class _File:
    hosts: list[dict[str, Any]] = attrs.Factory(list)
    vms: list[dict[str, Any]] = attrs.Factory(list)


def read_hosts(path: Path, notify: Notify | None = None) -> list[Host]:
    expander = EntryExpander("host", MAX_HOSTS, path.parent, notify)
    return _read(path, "hosts", HostEntry, HostEntry.build, expander)


def read_vms(path: Path, notify: Notify | None = None) -> list[VM]:
    """VMs that are yet to be placed."""

    def build(entry: HostedVMEntry, row: CsvRow, vm: str) -> VM:
        if entry.host is not None:
            raise InputError(
                "'host' says where a VM runs already, which is for `vmplan adopt --file`; "
                "to have a new VM start on a host and stay there, call it 'pin'"
            )
        return entry.build(row, vm)

    return _read(
        path, "vms", HostedVMEntry, build, EntryExpander("VM", MAX_VMS, path.parent, notify)
    )


def read_running_vms(
    path: Path, default_host: str | None = None, notify: Notify | None = None
) -> list[tuple[VM | str, str]]:
    """VMs that run already, each with its host. A VM that is not described is only its ID."""

    def build(entry: AdoptedVMEntry, row: CsvRow, vm: str) -> tuple[VM | str, str]:
        if host := cells.text(entry.host, row) or default_host:
            found = entry.build(row, vm) if entry.describes(row) else values.name(vm, "a VM's id")
            return found, values.name(host, "host")
        if isinstance(entry.host, cells.TextColumn):
            fix = f"fill its cell in column {entry.host.column!r}, leave the row out"
        else:
            fix = "name it in a key or a column 'host'"
        raise InputError(f"VM {values.shown(vm)} has no host; {fix}, or give --host")

    return _read(
        path, "vms", AdoptedVMEntry, build, EntryExpander("VM", MAX_VMS, path.parent, notify)
    )


def _read(
    path: Path,
    key: str,
    kind: type[E],
    build: Callable[[E, CsvRow, str], T],
    expander: EntryExpander,
) -> list[T]:
    def read_entry(table: dict[str, Any], place: str) -> list[T]:
        with at(place):
            entry = structure(table, kind)
            if entry.id is None:
                raise InputError("the key 'id' is missing")
        return expander.expand(entry, place, build)

    if path.suffix.lower() in TABLE_ENDINGS:
        table = entry_from_header(path, kind)
        try:
            return read_entry(table, key)
        except InputError as error:
            raise InputError(f"{error}{_hint(str(error), table, kind)}") from None
    data = read_document(path)
    with at(path):
        tables = getattr(structure(data, _File), key)
        found = [one for n, table in enumerate(tables) for one in read_entry(table, f"{key}[{n}]")]
        if not found:
            raise InputError(f"it has no {key}; in TOML, each is a [[{key}]]")
        return found


def _hint(fault: str, entry: dict[str, Any], kind: type[SizedEntry]) -> str:
    """Advice for an error in a column that was read as a resource because its title is unknown."""
    guessed = (name for name, value in entry["resources"].items() if "default" in value)
    if not any(f"column {name!r}: " in fault for name in guessed):
        return ""
    if kind is AdoptedVMEntry and any(f"column {name!r}: " in fault for name in _POWER_TITLES):
        return "\n  `adopt` reads no such column; adopt the stopped VMs apart, with --off"
    names = "label.KEY" if kind is HostEntry else "requires.KEY, and for the driver, data.KEY"
    return f"\n  such a column is read as a resource; for a label, call it {names}"
