"""Reading a controller's state from its database, whether the controller runs or not."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import click

from vmplan.console.names import expanded
from vmplan.console.status_view import silence_warning
from vmplan.errors import InputError
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient, Replica
from vmplan.stores.location import client_at
from vmplan.values import span

_SHARD = "vmplan.shard"

F = TypeVar("F", bound=Callable[..., Any])


def db_option(command: F) -> F:
    """Add `--db` and `--shard`, which reach the command as one argument, `client`."""
    shard = click.option(
        "--shard",
        metavar="NAME",
        envvar="VMPLAN_SHARD",
        show_envvar=True,
        is_eager=True,
        expose_value=False,
        callback=lambda context, option, name: context.meta.update({_SHARD: name}),
        help="One shard of a PostgreSQL database.",
    )
    db = click.option(
        "--db",
        "client",
        required=True,
        metavar="DB",
        envvar="VMPLAN_DB",
        show_envvar=True,
        callback=lambda context, option, database: client_at(database, context.meta[_SHARD]),
        help="The controller's database: a SQLite path or a postgresql:// URL.",
    )
    return db(shard(command))


def replicas_of(client: DatabaseClient) -> dict[str | None, Replica]:
    """A replica of each shard. A SQLite file has no shards, so its key is None."""
    return {each.shard: replica_of(each) for each in asyncio.run(client.shards())}


def replica_of(client: DatabaseClient) -> Replica:
    """A replica to show. If no controller keeps it up to date, that is said on stderr."""
    replica = asyncio.run(client.replica())
    if why := why_stale(replica):
        shard = "" if client.shard is None else f"shard {client.shard}: "
        age = span(max(0, replica.now - replica.owner.seen_at))
        click.echo(f"{shard}{why}, so this is the state of {age} ago", err=True)
    return replica


def why_stale(replica: Replica) -> str:
    if not replica.owner.alive:
        return "no controller is running"
    warning = silence_warning(replica.owner, replica.now)
    return f"the controller is {warning}" if warning else ""


def find(
    replicas: Mapping[str | None, Replica],
    name: str,
    what: str,
    names: Callable[[State], Collection[str]],
) -> tuple[str | None, str]:
    """The shard that knows a name, or else the first shard, and the name in full."""
    known = {shard: names(replica.state) for shard, replica in replicas.items()}
    name = expanded(name, itertools.chain(*known.values()), what)
    homes = [shard for shard in known if name in known[shard]]
    if len(homes) > 1:
        raise InputError(f"choose a shard with --shard: {name} is in {', '.join(map(str, homes))}")
    return next(iter(homes or replicas)), name
