"""The console's end of the commands table: it queues a command, and waits for the answer."""

import json
import re
import time
from typing import Any

import anyio

from vmplan.errors import InputError
from vmplan.state.commands.base import Answer, ConsoleCommand
from vmplan.state.commands.queue import WithdrawQueued, run_for_console, run_pending
from vmplan.state.persistence.rows import dump
from vmplan.stores.client import DatabaseClient

_POLL = 0.05


async def try_on_replica(client: DatabaseClient, command: ConsoleCommand[Any]) -> Answer:
    """What a command would do, after those that are queued."""
    replica = await client.replica()
    run_pending(replica.state, replica.now, replica.commands)
    return run_for_console(command, replica.state, replica.now)


async def send(client: DatabaseClient, command: ConsoleCommand[Any], wait: float) -> Answer:
    """Have the owner run a command. `queued` in the answer means that it has not run yet."""
    await client.check_usable()
    alive = await client.owned()
    # Catch mistakes on a replica, unless an owner with an empty queue will answer sooner.
    if not alive or await client.commands():
        expected = await try_on_replica(client, command)
        if not expected["ok"] and not expected.get("accepted"):
            return {**expected, "queued": False}
    command_id = await client.enqueue(command.kind, dump(command.to_arguments()), time.time())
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
    if isinstance(command, WithdrawQueued):
        # The owner sees the withdrawal before it runs any of the commands ahead of it.
        message = "the queued commands are withdrawn, except any that the controller had begun"
        return {"ok": True, "queued": True, "message": f"no answer in {wait:g}s; {message}"}
    message = f"no answer in {wait:g}s; the command stays queued, unless you `cancel --queued`"
    return {"ok": False, "queued": True, "message": message}


def _in_plain_words(error: str) -> str:
    """Reword an older owner's error about a field that it does not know."""
    if field := re.search(r"(?:unexpected keyword argument|knows no field) ('\w+')", error):
        return f"the running controller is too old to know {field[1]}; upgrade it first"
    return error
