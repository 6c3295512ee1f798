"""The commands that OpenNebula's oned runs, and those that install them."""

import sys
from pathlib import Path

import attrs
import click

from vmplan.drivers.opennebula.model.rank_conf import find_conf
from vmplan.drivers.opennebula.model.request import SchedulerRequest, decoded, read_request
from vmplan.drivers.opennebula.plugin import place as placing
from vmplan.drivers.opennebula.plugin.folder import default_folder, write_folder, write_scripts
from vmplan.drivers.opennebula.plugin.plan_xml import PLACEMENT, Answer, plan_xml
from vmplan.errors import InputError, VmplanError, at

_PATH = click.Path(path_type=Path, readable=False)

max_host_option = click.option(
    "--max-host",
    type=click.IntRange(0, 10**9),
    metavar="N",
    help="Send at most N VMs to a host in one plan; 0 is no limit. [default: rank.conf's]",
)
config_option = click.option(
    "--config",
    type=_PATH,
    metavar="FILE",
    help="The rank.conf to read. [default: OpenNebula's]",
)


@click.group()
def opennebula() -> None:
    """Act as OpenNebula's scheduler."""


@opennebula.command()
@max_host_option
@config_option
def place(max_host: int | None, config: Path | None) -> None:
    """Read oned's request on stdin, and write a placement plan on stdout."""
    conf = find_conf(config)
    if max_host is not None:
        conf = attrs.evolve(conf, max_host=max_host)
    _reply(placing.place(_request(), conf), PLACEMENT)


@opennebula.command()
@click.argument("cluster", type=click.IntRange(0))
def optimize(cluster: int) -> None:
    """Read oned's request on stdin, and write migrations for the cluster of that ID on stdout."""
    # Imported here to keep the start of `place` fast, since oned runs that in every cycle.
    from vmplan.drivers.opennebula.plugin import optimize as optimizing

    _reply(optimizing.optimize(_request(), cluster), cluster)


@opennebula.command()
@click.argument("folder", type=_PATH, required=False)
@max_host_option
@config_option
def install(folder: Path | None, max_host: int | None, config: Path | None) -> None:
    """Write the scheduler driver's folder, by default as `vmplan` among oned's remotes."""
    folder = (folder or default_folder()).absolute()
    options = [] if max_host is None else ["--max-host", str(max_host)]
    if config is not None:
        find_conf(config)
        options += ["--config", str(config.absolute())]
    write_folder(folder, {"place": options, "optimize": []})
    click.echo(f"wrote place and optimize in {folder}")
    flags = f"`-p {folder.name}` or `-o {folder.name}` or both"
    click.echo(f"in oned.conf, put {flags} in SCHED_MAD's ARGUMENTS, and restart oned")


@opennebula.command()
@click.argument("folder", type=_PATH, required=False)
@click.option(
    "--spool",
    type=_PATH,
    required=True,
    metavar="DIR",
    help="The driver's `spool` in `vmplan run`.",
)
def relay(folder: Path | None, spool: Path) -> None:
    """As install, but write a `place` script that forwards oned's requests to `vmplan run`."""
    # Imported here for the same reason as in `optimize`.
    from vmplan.drivers.opennebula.controller.spool import place_script

    folder, spool = (folder or default_folder()).absolute(), spool.absolute()
    try:
        # A request holds whole VM templates, and whoever can write a request chooses the hosts.
        spool.mkdir(mode=0o750, parents=True, exist_ok=True)
    except OSError as error:
        raise VmplanError(f"{spool}: cannot be made: {error.strerror}") from None
    write_scripts(folder, {"place": place_script(spool)})
    click.echo(f"wrote place in {folder}; it leaves oned's requests in {spool}")
    click.echo(f"in oned.conf, put `-p {folder.name}` in SCHED_MAD's ARGUMENTS, and restart oned")


def _reply(answer: Answer, plan_id: int) -> None:
    click.echo("".join(f"{message}\n" for message in answer.messages), err=True, nl=False)
    click.echo(plan_xml(answer.decisions, plan_id), nl=False)


def _request() -> SchedulerRequest:
    with at("stdin"):
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("expected oned's request, in base64 or as XML")
        try:
            return read_request(decoded(sys.stdin.buffer))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from None
