"""The `vmplan` command. It exits with 0 for success, 2 for bad input or usage, 1 for the rest."""

import gc
import importlib
import io
import sys

import click

from vmplan.errors import InputError, VmplanError

_MODULES = {
    "inspect": "status explain actions history",
    "control": "apply pause resume cancel approve resolve abort",
    "inventory": "add-hosts request adopt release retry",
    "maintenance": "hosts cordon drain undrain fence decommission",
    "images": "images prefetch",
    "tenancy": "queues applications usage configure add-application remove-application",
    "rebalance": "rebalance",
    "run": "run",
    "upkeep": "backup copy restore check",
    "opennebula": "opennebula",
    "simulate": "simulate demo",
}
"""The commands in each module of this package, in the order of the help."""
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


class _Commands(click.Group):
    """Loads only the command that is run, because oned starts a process for every cycle."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        module = importlib.import_module(f"vmplan.console.{_HOMES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps each summary, where click would cut it at the edge of the screen."""
        commands = {name: self.get_command(ctx, name) for name in _HOMES}
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, c.get_short_help_str(sys.maxsize)) for name, c in commands.items() if c]
            )

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except VmplanError as error:
            click.echo(f"Error: {_printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


def _printable(message: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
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
