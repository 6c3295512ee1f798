"""The keys that change something. Each is one of the console's commands, previewed and sent."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from vmplan.console import drain_view
from vmplan.console.rebalance import plan_on_replica
from vmplan.console.rebalance_view import PreviewView
from vmplan.console.sections import Subject
from vmplan.console.sending import DEFAULT_WAIT, send, try_on
from vmplan.console.top.pages import Page, plan_page
from vmplan.errors import InputError
from vmplan.simulation.preview import forecast
from vmplan.state.commands.base import Answer, ConsoleCommand
from vmplan.state.commands.hosts import Cordon, Drain, Fence, Undrain
from vmplan.state.commands.moves import Move
from vmplan.state.commands.operations import Start, Stop
from vmplan.state.commands.plans import Abort, Approve, CancelPlan, Pause, Rebalance, Resume, Submit
from vmplan.state.commands.queue import run_pending
from vmplan.state.commands.retries import Retry
from vmplan.stores.client import Replica
from vmplan.stores.location import client_at


class Shortcut(NamedTuple):
    key: str
    verb: str
    field: str | None
    """The field of `Subject` that it acts on."""
    command: Callable[[Any], ConsoleCommand[Any]]
    asks: bool = True
    """Whether it is disruptive, and so shows its preview first."""

    def target(self, subjects: Iterable[Subject]) -> Any:
        """The ID to act on, from the first of `subjects` that has this key's field; else None."""
        # Host keys apply only to a host's own row. That has a cluster, and an action's row has not.
        meant = (each for each in subjects if each.cluster or self.field != "host")
        return next(filter(None, (getattr(each, self.field or "") for each in meant)), None)


MOVE = Shortcut("m", "move", "vm", Move)
PAUSE, RESUME = Shortcut("p", "pause", None, Pause), Shortcut("p", "resume", None, Resume)
KEYS = (
    Shortcut("a", "approve", "plan", Approve),
    Shortcut("C", "cancel plan", "plan", CancelPlan),
    Shortcut("d", "drain", "host", Drain),
    Shortcut("c", "cordon", "host", Cordon, asks=False),
    Shortcut("u", "undrain", "host", Undrain),
    Shortcut("F", "fence", "host", Fence),
    Shortcut("b", "rebalance", "cluster", Rebalance),
    MOVE,
    Shortcut("x", "stop", "vm", lambda vm: Stop([vm])),
    Shortcut("s", "start", "vm", lambda vm: Start([vm]), asks=False),
    Shortcut("r", "retry", "vm", lambda vm: Retry([vm]), asks=False),
    Shortcut("A", "abort", "action", Abort),
)


_NEEDS = {
    "plan": "a proposed plan",
    "host": "a host",
    "cluster": "a host",
    "vm": "a VM",
    "action": "an open action",
}


def why_unavailable(pressed: str, *, read_only: bool) -> str:
    """Why a shortcut does nothing at present. Empty if the key is no shortcut."""
    key = next((key for key in (*KEYS, PAUSE) if key.key == pressed), None)
    if key is not None and read_only:
        return f"{key.key} ({key.verb}) is off, since top was started with --read-only"
    if key is not None and key.field:
        return f"{key.key} ({key.verb}) needs {_NEEDS[key.field]} under the cursor"
    return ""


class CommandPreview(NamedTuple):
    page: Page
    command: ConsoleCommand[Any] | None
    """What a yes sends. None if there is nothing to send."""


class Operator:
    """Previews and sends commands. It loads replicas of its own, so the feed never waits for it."""

    def __init__(self, location: str, shard: str | None) -> None:
        self._client = client_at(location, shard)

    async def preview(self, command: ConsoleCommand[Any], width: int) -> CommandPreview:
        replica, page = await self._client.replica(), Page(width)
        try:
            to_send = await _preview(replica, command, page)
        except InputError as error:
            return CommandPreview(Page(width).write(Text(str(error), "red")), None)
        if to_send is not None and not replica.owner.alive:
            page.write(Text("No controller is running, so this is queued for its start.", "yellow"))
        return CommandPreview(page, to_send)

    async def send(self, command: ConsoleCommand[Any]) -> Text:
        return _answer_line(await send(self._client, command, DEFAULT_WAIT))


async def _preview(
    replica: Replica, command: ConsoleCommand[Any], page: Page
) -> ConsoleCommand[Any] | None:
    state, now = replica.state, replica.now
    if isinstance(command, Drain):
        drain = await asyncio.to_thread(
            forecast, replica.rows, replica.commands, command.hosts, now
        )
        page.write(drain_view.preview_verdict(drain), *map(drain_view.blocker_line, drain.blockers))
        page.table(drain_view.move_table(drain))
        page.write(*(Text(note, "dim") for note in drain.notes))
        return command
    run_pending(state, now, replica.commands)
    if isinstance(command, Rebalance):
        if (rebalancing := plan_on_replica(state, command.cluster, now)) is None:
            page.write("Only the controller can plan this, so there is no preview.")
            return command
        console = Console(width=page.width)
        lines = PreviewView(rebalancing).__rich_console__(console, console.options)
        page.write(*(line for line in lines if isinstance(line, Text)))
        return Submit.of_replica(rebalancing, state) if rebalancing.moves else None
    if isinstance(command, Approve | CancelPlan):
        page.lines += plan_page(state, command.plan, now, page.width).lines
    if isinstance(command, Resume) and state.why_paused:
        page.write(Text(f"It is paused because {state.why_paused}", "yellow"))
    if isinstance(command, Undrain) and (
        why := state.inventory.book(command.host).status.unschedulable
    ):
        page.write(f"{command.host} is {why}.")
    answer = try_on(state, command, now)
    if answer["harm"]:
        page.write(Text(f"Then: {answer['harm']}", "bold red"))
    elif not (answer["ok"] and isinstance(command, Approve | CancelPlan)):
        page.write(Text.assemble(("Then: " if answer["ok"] else "", "dim"), _answer_line(answer)))
    if isinstance(command, Move) and answer["accepted"]:
        # Confirm the host that was shown, since the policy might choose another next time.
        command = Move(command.vm, state.chain(command.vm)[-1].action.host)
    return command if answer["ok"] else None


def _answer_line(answer: Answer) -> Text:
    style = "red" if not answer["ok"] else "yellow" if answer.get("queued") else "green"
    return Text("; ".join(line.strip() for line in answer["message"].splitlines()), style)
