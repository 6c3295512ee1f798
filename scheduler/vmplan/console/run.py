"""The command that runs the controller."""

import asyncio
import signal
from pathlib import Path

import click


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
    """Run the controller as a service, until SIGTERM or Ctrl-C. SIGHUP reloads the settings."""
    if not check:
        # SIGHUP must not kill the process during the slow import below, or after the stop.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from vmplan.service import serve

    if check:
        asyncio.run(serve.check(config))
        click.echo(f"{config}: the settings are valid")
    else:
        asyncio.run(serve.serve(config))
