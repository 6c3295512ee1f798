"""The console's end of the commands table: it queues a command, and waits for the answer."""

import json
import re
from typing import Any

import anyio

from vmplan.errors import InputError
from vmplan.state.commands.base import Answer, ConsoleCommand
from vmplan.state.commands.queue import WithdrawQueued, run_for_console, run_pending
from vmplan.state.persistence.command_rows import LIFETIME, expires_at
from vmplan.state.persistence.rows import dump
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient
from vmplan.values import span

DEFAULT_WAIT = 10.0
"""Seconds to wait for the controller's answer."""
_POLL_INTERVAL = 0.05


async def try_on_replica(client: DatabaseClient, command: ConsoleCommand[Any]) -> Answer:
    """Run a command on a replica, after the queued commands, and return its answer."""
    replica = await client.replica()
    run_pending(replica.state, replica.now, replica.commands)
    return try_on(replica.state, command, replica.now)


def try_on(state: State, command: ConsoleCommand[Any], now: float) -> Answer:
    """Run a command on a state. The answer's `harm` says what it destroys or interrupts."""
    harm = command.harm(state)
    answer = run_for_console(command, state, now)
    return {**answer, "harm": harm if has_effect(answer) else ""}


def has_effect(answer: Answer) -> bool:
    return bool(answer["ok"] or answer.get("accepted") or answer.get("changed"))


async def send(client: DatabaseClient, command: ConsoleCommand[Any], wait: float) -> Answer:
    """Queue a command for the controller, and wait up to `wait` seconds for its answer.

    `queued` in the answer means that the command has not run yet.
    """
    await client.check_usable()
    alive = await client.owned()
    # Catch mistakes on a replica, unless an owner with an empty queue will answer sooner.
    if not alive or await client.commands():
        expected = await try_on_replica(client, command)
        if not has_effect(expected):
            return {**expected, "queued": False}
    arguments, now = dump(command.to_arguments()), await client.owners_time()
    command_id = await client.enqueue(command.kind, arguments, now)
    queued: Answer = {
        "queued": True,
        "expires_at": expires_at((0, command.kind, arguments, now, None)),
    }
    expiry = f"\nit expires unless a controller takes it within {span(LIFETIME)} of being queued"
    expiry = expiry if queued["expires_at"] else ""
    if not alive:
        message = "no controller is running; queued for its next start, before it sends anything"
        return {**expected, **queued, "message": f"{message}: {expected['message']}{expiry}"}
    with anyio.move_on_after(wait):
        while (text := await client.answer(command_id)) is None:
            await anyio.sleep(_POLL_INTERVAL)
        answer: Answer = json.loads(text)
        if "error" in answer:
            raise InputError(_explain_version_skew(answer["error"]))
        return {**answer, "queued": False}
    if isinstance(command, WithdrawQueued):
        # The owner sees the withdrawal before it runs any of the commands ahead of it.
        message = "the queued commands are withdrawn, except any that the controller had begun"
        return {"ok": True, **queued, "message": f"no answer in {wait:g}s; {message}"}
    message = f"no answer in {wait:g}s; the command stays queued, unless you `cancel --queued`"
    return {"ok": False, **queued, "message": message + expiry}


def _explain_version_skew(error: str) -> str:
    """Reword the error of an older controller that does not know one of a command's fields."""
    if field := re.search(r"(?:unexpected keyword argument|knows no field) ('\w+')", error):
        return f"the running controller is too old to know {field[1]}; upgrade it first"
    return error
