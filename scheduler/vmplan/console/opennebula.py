"""The commands that OpenNebula's oned runs, and the one that installs them."""

import importlib
import importlib.util
import sys
from pathlib import Path

import attrs
import click

from vmplan.drivers.opennebula import place as placing
from vmplan.drivers.opennebula.folder import default_folder, write_folder
from vmplan.drivers.opennebula.plan_xml import plan_xml
from vmplan.drivers.opennebula.rank_conf import find_conf
from vmplan.drivers.opennebula.request import Request, decoded, read_request
from vmplan.errors import InputError, at

_ELSEWHERE = [
    name
    for name in ("optimize", "relay")
    if importlib.util.find_spec(f"vmplan.console.opennebula_{name}")
]


class _Commands(click.Group):
    """Loads no more for `place` than it needs, because oned starts it for every cycle."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), *_ELSEWHERE])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _ELSEWHERE:
            return super().get_command(ctx, cmd_name)
        module = importlib.import_module(f"vmplan.console.opennebula_{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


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


@click.group(cls=_Commands)
def opennebula() -> None:
    """Be OpenNebula's scheduler."""


@opennebula.command()
@max_host_option
@config_option
def place(max_host: int | None, config: Path | None) -> None:
    """Read oned's request on stdin, and write a placement plan on stdout."""
    conf = find_conf(config)
    if max_host is not None:
        conf = attrs.evolve(conf, max_host=max_host)
    decisions, messages = placing.place(request_on_stdin(), conf)
    click.echo("".join(f"{message}\n" for message in messages), err=True, nl=False)
    click.echo(plan_xml(decisions), nl=False)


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
    scripts = {"place": options}
    if "optimize" in _ELSEWHERE:
        scripts["optimize"] = []
    write_folder(folder, scripts)
    click.echo(f"wrote {' and '.join(scripts)} in {folder}")
    click.echo(f"in oned.conf, put `-p {folder.name}` in SCHED_MAD's ARGUMENTS, and restart oned")


def request_on_stdin() -> Request:
    with at("stdin"):
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("expected oned's request, in base64 or as XML")
        try:
            return read_request(decoded(sys.stdin.buffer))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from None
