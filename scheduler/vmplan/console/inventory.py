"""The commands that add hosts, and that request, adopt and release VMs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from vmplan import values
from vmplan.cluster.hardware import even_cells
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.console import completion
from vmplan.console.decorators import sends_command, sends_harmful_command
from vmplan.console.flags import (
    amount,
    as_text,
    cluster_option,
    options,
    pairs,
    rule_options,
    size_options,
    take_size,
    used,
    vm_ids,
    vms_argument,
)
from vmplan.console.output import note
from vmplan.errors import at
from vmplan.formats.inventory_file import ENDINGS, read_hosts, read_running_vms, read_vms
from vmplan.formats.table import Notify
from vmplan.state.commands.hosts import AddHosts, Readmit
from vmplan.state.commands.retries import Retry
from vmplan.state.commands.vms import Adopt, Release, Request

T = TypeVar("T")

_description_options = options(
    click.option(
        "--file",
        "path",
        type=click.Path(path_type=Path, readable=False),
        help="Read the descriptions from a TOML, JSON or CSV file.",
    ),
    size_options,
    cluster_option,
)
"""The options that hosts and VMs share: sizes, or else a file."""

_vm_options = options(
    click.option(
        "--application",
        metavar="APPLICATION",
        shell_complete=completion.applications,
        help="The application that the VM belongs to.",
    ),
    click.option(
        "--task-group", metavar="NAME", help="The VM's task group, in its application's gang."
    ),
    rule_options,
)


def _is_file(name: str) -> bool:
    """Whether an ID looks like a file's name. A dot alone does not count: host names have dots."""
    return name.lower().endswith(ENDINGS) or os.path.isfile(name)


def _file_hint(ids: Sequence[str]) -> str:
    return f"; to read {ids[0]}, put --file before it" if ids and _is_file(ids[0]) else ""


def _from_flags_or_file(
    kind: Callable[..., T],
    read: Callable[[Path, Notify], list[T]],
    ids: Sequence[str],
    path: Path | None,
    **flags: Any,
) -> list[T]:
    """The hosts or VMs that the command line describes, by flags or in a file."""
    given = used(flags)
    if path is not None:
        if ids or given:
            raise click.UsageError("with --file, the file says everything; give no ID or size")
        return read(path, note)
    if not ids:
        raise click.UsageError("give one or more IDs, or --file")
    resources = take_size(given)
    if not resources:
        raise click.UsageError(f"give --cpu, --memory or --resource{_file_hint(ids)}")
    return [kind(each, resources, **given) for each in dict.fromkeys(ids)]


def _host(name: str, resources: dict[str, float], cells: int | None = None, **given: Any) -> Host:
    with at(f"host {name}"):
        equal = () if cells is None else even_cells(resources, cells)
    if "devices" in given and "gpu" in resources:
        given["devices"] = dict.fromkeys([*given["devices"], "gpu"]).keys()
    return Host(name, resources, cells=equal, **given)


@sends_harmful_command
@click.argument("ids", nargs=-1, metavar="[ID]...", shell_complete=completion.hosts)
@_description_options
@pairs("--label", "labels", as_text, metavar="KEY=VALUE", help="A label of the host.")
@pairs(
    "--overcommit",
    "overcommit",
    lambda _, text: amount(text),
    metavar="NAME=FACTOR",
    help="Overcommit a resource, such as cpu=4.",
)
@click.option(
    "--image", "images", multiple=True, metavar="IMAGE", help="An image that the host has already."
)
@click.option("--max-images", type=int, metavar="N", help="How many images the host's cache holds.")
@click.option(
    "--cells", type=int, metavar="N", help="Split cpu and memory evenly over N NUMA cells."
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="NAME",
    help="A resource that comes in whole devices, as gpu does.",
)
def add_hosts(ids: tuple[str, ...], **flags: Any) -> AddHosts | Readmit:
    """Add hosts, or replace the descriptions of known ones.

    A known host loses whatever its new description leaves out.

    Given only its ID, a decommissioned host is readmitted by the driver's next inventory.
    """
    if ids and not used(flags) and not _is_file(ids[0]):
        return Readmit(values.name(host, "a host's id") for host in ids)
    return AddHosts(_from_flags_or_file(_host, read_hosts, ids, **flags))


@sends_command
@click.argument("ids", nargs=-1, metavar="[ID]...")
@_description_options
@_vm_options
def request(**given: Any) -> Request:
    """Ask for VMs to be placed and started."""
    return Request(_from_flags_or_file(VM, read_vms, **given))


@sends_command
@click.option(
    "--host",
    metavar="HOST",
    shell_complete=completion.hosts,
    help="The host that the VMs run on, unless the file names one.",
)
@click.option("--off", is_flag=True, help="The VMs are on their hosts, but powered off.")
@click.argument("ids", nargs=-1, metavar="[ID]...", shell_complete=completion.vms)
@_description_options
@_vm_options
def adopt(host: str | None, off: bool, ids: tuple[str, ...], **flags: Any) -> Adopt:
    """Record that VMs run on a host, and cancel their unsent actions. Nothing is sent.

    A known VM needs only its ID. Describe a new one as for `request`. In a file, a key or a
    column `host` says where each VM runs.
    """
    if host is None and flags["path"] is None:
        raise click.UsageError(f"give --host, or a --file that names the hosts{_file_hint(ids)}")
    power = "off" if off else "running"
    if ids and not used(flags):
        return Adopt(host, vms=vm_ids(ids), described=(), power=power)
    found: list[tuple[VM | str, str]] = _from_flags_or_file(
        lambda *size, **rules: (VM(*size, **rules), host or ""),
        lambda path, notify: read_running_vms(path, host, notify),
        ids,
        **flags,
    )
    homes = {vm if isinstance(vm, str) else vm.id: home for vm, home in found if home != host}
    return Adopt(
        host,
        vms=[vm for vm, _ in found if isinstance(vm, str)],
        described=[vm for vm, _ in found if isinstance(vm, VM)],
        homes=homes or None,
        power=power,
    )


@sends_harmful_command
@vms_argument
def release(vms: tuple[str, ...]) -> Release:
    """Terminate VMs, or withdraw the requests of those that are still waiting."""
    return Release(vm_ids(vms))


@sends_command
@vms_argument
def retry(vms: tuple[str, ...]) -> Retry:
    """Retry parked VMs, or a start or a move that failed.

    A failed stop, reboot or resize is not repeated: it is only cleared from the status.
    """
    return Retry(vm_ids(vms))
