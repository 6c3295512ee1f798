"""The `vmplan` command. It exits with 0 for success, 2 for bad input or usage, 1 for the rest."""

import io
import sys

import click

from vmplan.console import control, inspect, simulate
from vmplan.errors import InputError, VmplanError


class _Commands(click.Group):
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


cli.add_command(inspect.status)
cli.add_command(inspect.explain)
cli.add_command(inspect.actions)
cli.add_command(inspect.history)
cli.add_command(control.apply)
cli.add_command(control.pause)
cli.add_command(control.resume)
cli.add_command(control.cancel)
cli.add_command(control.approve)
cli.add_command(control.resolve)
cli.add_command(simulate.simulate)
cli.add_command(simulate.demo)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    cli(prog_name="vmplan")
