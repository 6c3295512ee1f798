"""The `vmplan` command. It exits with 0 for success, 2 for bad input or usage, 1 for the rest."""

import gc
import importlib
import io
import sys

import click
from click.shell_completion import CompletionItem

from vmplan.errors import InputError, VmplanError

_JOBS = {
    "Look": [
        ("top", "top", "Watch and run the fleet, interactively"),
        ("status", "status", "Show the controller, its plans, and what waits"),
        ("vms", "vms", "List the VMs, or show one"),
        ("hosts", "maintenance", "List the hosts, or show one"),
        ("explain", "inspect", "Show why a VM waits"),
        ("events", "events", "List or follow the events"),
        ("actions", "inspect", "List the open actions"),
        ("history", "inspect", "List the actions that have ended"),
    ],
    "Run VMs": [
        ("request", "inventory", "Ask for new VMs"),
        ("adopt", "inventory", "Record VMs that run already"),
        ("start", "everyday", "Start VMs that are off"),
        ("stop", "everyday", "Power VMs off"),
        ("reboot", "everyday", "Reboot VMs"),
        ("move", "everyday", "Migrate a VM"),
        ("resize", "everyday", "Change a VM's size"),
        ("set", "everyday", "Change a VM's rules, such as its pin"),
        ("retry", "inventory", "Try parked VMs again"),
        ("release", "inventory", "Terminate VMs for good"),
    ],
    "Maintain hosts": [
        ("add-hosts", "inventory", "Add hosts, or change known ones"),
        ("cordon", "maintenance", "Place no new VMs on a host"),
        ("drain", "maintenance", "Move all VMs off hosts"),
        ("undrain", "maintenance", "Put a host back in service"),
        ("fence", "maintenance", "Confirm that a host is down"),
        ("decommission", "maintenance", "Forget a host"),
        ("rebalance", "rebalance", "Even out or pack a cluster"),
        ("images", "images", "Show which hosts have which images"),
        ("prefetch", "images", "Have hosts download an image"),
    ],
    "Steer plans and actions": [
        ("pause", "control", "Stop sending actions"),
        ("resume", "control", "Resume sending actions"),
        ("apply", "control", "Submit a plan file"),
        ("approve", "control", "Start a proposed plan"),
        ("cancel", "control", "Cancel what is not sent yet"),
        ("abort", "control", "Stop an action in flight"),
        ("resolve", "control", "Record the outcome of a timed-out action"),
    ],
    "Share a cluster": [
        ("queues", "tenancy", "Show the queues, and what each uses"),
        ("usage", "tenancy", "Show usage against the quotas"),
        ("applications", "tenancy", "List the applications"),
        ("configure", "tenancy", "Replace the queues or quotas"),
        ("add-application", "tenancy", "Add an application or a gang"),
        ("remove-application", "tenancy", "Terminate an application's VMs"),
    ],
    "Run the service": [
        ("run", "run", "Run a controller"),
        ("opennebula", "opennebula", "Act as OpenNebula's scheduler"),
        ("backup", "upkeep", "Save the database as a file"),
        ("copy", "upkeep", "Move a database between SQLite and PostgreSQL"),
        ("restore", "upkeep", "Put an outdated database back in use"),
        ("check", "upkeep", "Check the database for damage"),
    ],
    "Try it out": [
        ("demo", "simulate", "Watch a simulated cloud"),
        ("simulate", "simulate", "Run a scenario on a virtual clock"),
    ],
}
"""The sections of `--help`. Each has its commands, with their modules and summaries."""
_COMMANDS = {name: (module, words) for job in _JOBS.values() for name, module, words in job}


class _Commands(click.Group):
    """Loads only the command that is run, because oned starts a process for every cycle."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        found = vars(importlib.import_module(f"vmplan.console.{_COMMANDS[cmd_name][0]}")).values()
        return next(c for c in found if isinstance(c, click.Command) and c.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for job, commands in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), words) for name, _, words in commands])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Like click's method, but without loading every command that matches."""
        found = [
            CompletionItem(name, help=words)
            for name, (_, words) in _COMMANDS.items()
            if name.startswith(incomplete)
        ]
        return found + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except VmplanError as error:
            click.echo(f"Error: {_printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


def _printable(message: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Name the database with --db or VMPLAN_DB. `vmplan COMMAND --help` tells more.",
)
@click.version_option(package_name="vmplan")
def cli() -> None:
    """Place VMs and execute plans, so that a slow VM holds up only its own host."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # A large cloud is many objects and next to no garbage. At the default threshold, the collector
    # takes a quarter of the run time, and more at the exit.
    gc.set_threshold(200_000)
    try:
        cli(prog_name="vmplan")
    finally:
        gc.freeze()
