"""The command driver's settings, and the programs that they name."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs

from vmplan import values
from vmplan.drivers.command.inventory import Poller
from vmplan.drivers.command.program import ACCEPTED, INTERRUPTED, Program
from vmplan.drivers.fence_agent import AgentSettings
from vmplan.errors import InputError, at
from vmplan.plan.action import BASIC_OPERATIONS, Operation, operation_named

_OPTIONAL = "prefetch", "reboot", "resize"
"""The operations that the driver declares only if the settings give them a program."""


@attrs.frozen(kw_only=True)
class CommandSettings:
    """The `[driver]` table for `name = "command"`.

    A program is a list: an executable, and its arguments. No shell is involved. An argument may
    have placeholders such as `{vm}`, except in `inventory`. Paths are relative to the folder of
    the settings file.
    """

    apply: list[str]
    """The program for `deploy`, `migrate`, `terminate`, `poweroff` and `resume`."""
    probe: list[str] | None = None
    """The program that prints what became of an action, such as `done` or `absent`."""
    prefetch: list[str] | None = None
    """The program that downloads an image to a host. Without it, no prefetch is planned."""
    reboot: list[str] | None = None
    """The program that reboots a VM. Without it, a reboot is refused."""
    resize: list[str] | None = None
    """The program that resizes a VM. Without it, a resize is refused."""
    operations: dict[str, list[str]] = attrs.Factory(dict)
    """The programs for the operator's own operations, by their names."""
    abort: list[str] | None = None
    """The program that undoes a half-done action. It needs a `probe`."""
    no_retry: list[int] = attrs.Factory(list)
    """The exit statuses by which a program says that another try cannot help: 1 to 123, not 75."""
    spool: str = "spool"
    """A local folder for the results of running programs. Changing it needs a restart."""
    inventory: list[str] | None = None
    """The program that prints the hosts and their VMs as JSON. Without it, add hosts by hand."""
    interval: float = 10
    """Seconds between two runs of `inventory`."""
    inventory_timeout: float = 60
    """Seconds that one run of `inventory` may take."""
    fence: dict[str, AgentSettings] = attrs.Factory(dict)
    """The fence agent of each host, by the host's ID. It needs an `inventory`."""

    def __attrs_post_init__(self) -> None:
        values.number(self.interval, "interval", positive=True)
        values.number(self.inventory_timeout, "inventory_timeout", positive=True)
        if self.fence and self.inventory is None:
            raise InputError("fence: it needs an inventory, which tells when a host is unreachable")


@attrs.frozen(kw_only=True)
class Programs:
    """The checked programs of one set of settings. A reload replaces them all at once."""

    by_operation: Mapping[str, Program]
    probe: Program | None
    abort: Program | None
    no_retry: Collection[int]
    poller: Poller | None


def find_programs(given: CommandSettings, folder: Path) -> Programs:
    """Raises `InputError` for a program that is missing, or has a bad argument."""

    def optional(key: str) -> Program | None:
        arguments = getattr(given, key)
        with at(key):
            return None if arguments is None else Program(arguments, folder)

    with at("apply"):
        programs = dict.fromkeys(BASIC_OPERATIONS, Program(given.apply, folder))
    for name in _OPTIONAL:
        if found := optional(name):
            programs[name] = found
    for name, arguments in given.operations.items():
        with at(f"operations.{values.name(name, 'operations: a name')}"):
            if isinstance(built_in := operation_named(name), Operation):
                setting = built_in if built_in in (*_OPTIONAL, "fence") else "apply"
                raise InputError(f"that operation is vmplan's own; its program is `{setting}`")
            programs[name] = Program(arguments, folder)
    for status in given.no_retry:
        if not 0 < status < INTERRUPTED or status == ACCEPTED:
            raise InputError(f"no_retry: a status must be from 1 to 123 and not 75, not {status}")
    probe, abort = optional("probe"), optional("abort")
    if abort and not probe:
        raise InputError("abort: it needs a probe, which tells whether an abort came too late")
    poller = None
    if given.inventory is not None:
        with at("inventory"):
            lister = Program(given.inventory, folder, for_action=False)
        poller = Poller(lister, given.interval, given.inventory_timeout)
    return Programs(
        by_operation=programs, probe=probe, abort=abort, no_retry=given.no_retry, poller=poller
    )


def find_spool(given: CommandSettings, folder: Path) -> Path:
    """The spool's folder. Raises `InputError` if it can be neither written nor made."""
    spool = folder.absolute() / values.name(given.spool, "spool")
    nearest = next(path for path in (spool, *spool.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"spool: {nearest} is not a folder that can be written")
    return spool
