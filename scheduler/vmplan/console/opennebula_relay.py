"""The command that makes oned's scheduler stand aside for `vmplan run`."""

from pathlib import Path

import click

from vmplan.drivers.opennebula.controller.spool import place_script
from vmplan.drivers.opennebula.plugin.folder import default_folder, write_scripts
from vmplan.errors import VmplanError

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("folder", type=_PATH, required=False)
@click.option(
    "--spool",
    type=_PATH,
    required=True,
    metavar="DIR",
    help="The driver's `spool` in `vmplan run`.",
)
def relay(folder: Path | None, spool: Path) -> None:
    """As install, with a `place` that leaves oned's requests to `vmplan run`."""
    folder, spool = (folder or default_folder()).absolute(), spool.absolute()
    try:
        # A request holds whole VM templates, and whoever can write one chooses the hosts.
        spool.mkdir(mode=0o750, parents=True, exist_ok=True)
    except OSError as error:
        raise VmplanError(f"{spool}: cannot be made: {error.strerror}") from None
    write_scripts(folder, {"place": place_script(spool)})
    click.echo(f"wrote place in {folder}; it leaves oned's requests in {spool}")
    click.echo(f"in oned.conf, put `-p {folder.name}` in SCHED_MAD's ARGUMENTS, and restart oned")
