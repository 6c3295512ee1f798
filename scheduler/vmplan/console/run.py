"""The command that runs the controller."""

import asyncio
from pathlib import Path

import click

from vmplan.service import serve


@click.command()
@click.option(
    "--config",
    required=True,
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="The settings, in TOML.",
)
@click.option("--check", is_flag=True, help="Check the settings, and start nothing.")
def run(config: Path, check: bool) -> None:
    """Run the controller as a service, until SIGTERM or Ctrl-C."""
    if check:
        asyncio.run(serve.check(config))
        click.echo(f"{config}: the settings are valid")
    else:
        asyncio.run(serve.serve(config))
