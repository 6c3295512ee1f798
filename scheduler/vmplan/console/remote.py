"""A controller as the console reaches it: through its database, whether it runs or not."""

import itertools
import json
import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import anyio
import attrs
import click

from vmplan.console.names import expanded
from vmplan.errors import InputError, at
from vmplan.state.commands import queue as commands
from vmplan.state.commands.alerts import set_alert
from vmplan.state.commands.queue import Answer
from vmplan.state.persistence import staleness
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.rows import dump
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient, StoredState

_POLL = 0.05
_SHARD = "vmplan.shard"

Command = TypeVar("Command", bound=Callable[..., Any])


def db_option(command: Command) -> Command:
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
        callback=lambda context, option, database: DatabaseClient(database, context.meta[_SHARD]),
        help="The controller's database: a SQLite path or a postgresql:// URL.",
    )
    return db(shard(command))


@attrs.frozen
class Replica:
    """A private copy of the controller's state, as last committed."""

    state: State
    snapshot: StoredState
    now: float


async def replicate(client: DatabaseClient) -> Replica:
    snapshot = await client.snapshot()
    with at(client.name):
        state = Mirror(snapshot.rows, snapshot.now).state
        set_alert(state, "retired", staleness.refusal(snapshot.rows))
    return Replica(state, snapshot, snapshot.now)


async def replicas_of(client: DatabaseClient) -> dict[str | None, Replica]:
    """By shard. A file has none."""
    return {each.shard: await replicate(each) for each in await client.shards()}


def find(
    replicas: Mapping[str | None, Replica],
    name: str,
    what: str,
    names: Callable[[State], Collection[str]],
) -> tuple[str | None, str]:
    """The shard that knows a name, or else the first, and the name in full."""
    known = {shard: names(replica.state) for shard, replica in replicas.items()}
    name = expanded(name, itertools.chain(*known.values()), what)
    homes = [shard for shard in known if name in known[shard]]
    if len(homes) > 1:
        raise InputError(f"choose a shard with --shard: {name} is in {', '.join(map(str, homes))}")
    return next(iter(homes or replicas)), name


async def rehearse(client: DatabaseClient, kind: str, arguments: dict[str, Any]) -> Answer:
    """What a command would do, after those that are queued."""
    replica = await replicate(client)
    commands.consume(replica.state, replica.now, replica.snapshot.commands)
    return commands.execute(replica.state, replica.now, kind, arguments)


async def send(client: DatabaseClient, kind: str, arguments: dict[str, Any], wait: float) -> Answer:
    """Have the owner run a command. `queued` in the answer means that it has yet to."""
    await client.check_usable()
    alive = await client.owned()
    # An owner that is keeping up judges a command itself, and sooner than a rehearsal would.
    if not alive or await client.commands():
        expected = await rehearse(client, kind, arguments)
        if not expected["ok"] and not expected.get("accepted"):
            return {**expected, "queued": False}
    command_id = await client.enqueue(kind, dump(arguments), time.time())
    if not alive:
        message = "no controller is running; queued for its next start, before it sends anything"
        return {**expected, "queued": True, "message": f"{message}: {expected['message']}"}
    with anyio.move_on_after(wait):
        while (text := await client.answer(command_id)) is None:
            await anyio.sleep(_POLL)
        answer: Answer = json.loads(text)
        if "error" in answer:
            raise InputError(_in_plain_words(answer["error"]))
        return {**answer, "queued": False}
    if kind == commands.WITHDRAW:  # The owner sees it before it runs any command ahead of it.
        message = "the queued commands are withdrawn, except any that the controller had begun"
        return {"ok": True, "queued": True, "message": f"no answer in {wait:g}s; {message}"}
    message = f"no answer in {wait:g}s; the command stays queued, unless you `cancel --queued`"
    return {"ok": False, "queued": True, "message": message}


def _in_plain_words(error: str) -> str:
    """An owner tells of a field that is newer than itself in Python's words."""
    if field := re.search(r"(?:unexpected keyword argument|knows no field) ('\w+')", error):
        return f"the running controller is too old to know {field[1]}; upgrade it first"
    return error
