"""The commands that OpenNebula's oned runs, and the one that installs them."""

import sys
from pathlib import Path

import attrs
import click

from vmplan.console.opennebula_relay import relay
from vmplan.drivers.opennebula.model.rank_conf import find_conf
from vmplan.drivers.opennebula.model.request import Request, decoded, read_request
from vmplan.drivers.opennebula.plugin import place as placing
from vmplan.drivers.opennebula.plugin.folder import default_folder, write_folder
from vmplan.drivers.opennebula.plugin.plan_xml import PLACEMENT, Answer, plan_xml
from vmplan.errors import InputError, at

max_host_option = click.option(
    "--max-host",
    type=click.IntRange(0, 10**9),
    metavar="N",
    help="Send at most N VMs to a host in one plan; 0 is any number. [default: rank.conf's]",
)
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The rank.conf to read. [default: OpenNebula's]",
)


@click.group()
def opennebula() -> None:
    """Be OpenNebula's scheduler."""


opennebula.add_command(relay)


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
    # Imported here, because oned starts `place` for every cycle.
    from vmplan.drivers.opennebula.plugin import optimize as optimizing

    _reply(optimizing.optimize(_request(), cluster), cluster)


@opennebula.command()
@click.argument("folder", type=click.Path(path_type=Path, readable=False), required=False)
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


def _reply(answer: Answer, plan_id: int) -> None:
    click.echo("".join(f"{message}\n" for message in answer.messages), err=True, nl=False)
    click.echo(plan_xml(answer.decisions, plan_id), nl=False)


def _request() -> Request:
    with at("stdin"):
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("expected oned's request, in base64 or as XML")
        try:
            return read_request(decoded(sys.stdin.buffer))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from None
