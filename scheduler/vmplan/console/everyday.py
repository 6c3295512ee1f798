"""The commands that stop, start, move and resize known VMs, and change their rules."""

from typing import Any

import click

from vmplan.console import completion
from vmplan.console.decorators import sends_command, sends_harmful_command
from vmplan.console.flags import (
    cluster_option,
    rule_options,
    size_options,
    take_size,
    used,
    vm_ids,
    vms_argument,
)
from vmplan.state.commands.amendments import SETTABLE, Amend
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Reboot, Start, Stop

_vm_argument = click.argument("vm", shell_complete=completion.vms)


@sends_command
@vms_argument
def start(vms: tuple[str, ...]) -> Start:
    """Start VMs that are off."""
    return Start(vm_ids(vms))


@sends_harmful_command
@vms_argument
def stop(vms: tuple[str, ...]) -> Stop:
    """Power VMs off. They stay on their hosts, and their resources stay reserved.

    The driver may force off a guest that is paused, or that does not shut down in time.
    """
    return Stop(vm_ids(vms))


@sends_harmful_command
@vms_argument
def reboot(vms: tuple[str, ...]) -> Reboot:
    """Reboot running VMs."""
    return Reboot(vm_ids(vms))


@sends_command
@_vm_argument
@click.option(
    "--to",
    metavar="HOST",
    shell_complete=completion.hosts,
    help="The target host. [default: the policy chooses]",
)
def move(vm: str, to: str | None) -> Move:
    """Migrate a VM, together with the VMs that must share its host."""
    return Move(vm, to)


@sends_command
@_vm_argument
@size_options
def resize(vm: str, **flags: Any) -> Resize:
    """Change some of a VM's resources. If its host lacks the room, the VM is migrated first."""
    if not (resources := take_size(used(flags))):
        raise click.UsageError("give --cpu, --memory or --resource")
    return Resize(vm, resources)


def _rule_names(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    return [flag for name in SETTABLE if (flag := name.replace("_", "-")).startswith(start)]


@sends_command
@vms_argument
@cluster_option
@rule_options
@click.option(
    "--unset",
    multiple=True,
    metavar="RULE",
    shell_complete=_rule_names,
    help="Remove a rule, such as pin, or requires.KEY for one label.",
)
def set_command(vms: tuple[str, ...], unset: tuple[str, ...], **flags: Any) -> Amend:
    """Change the rules of known VMs. Rules that are not named stay as they are.

    A list, such as --conflicts, replaces the VM's list; --requires adds to its labels. A VM that
    then breaks a hard rule is moved. To change a VM's size, use `resize`.
    """
    if not ((changes := used(flags)) or unset):
        raise click.UsageError("give a rule, such as --pin HOST, or --unset RULE")
    names = (name if "." in name else name.replace("-", "_") for name in unset)
    return Amend(vm_ids(vms), changes, tuple(names))
