"""The commands that change something, by way of the controller's command table."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from vmplan.console.output import json_option, print_json, seconds
from vmplan.console.remote import db_option, rehearse, replicate, send
from vmplan.errors import InputError
from vmplan.formats.plan_file import read_plan
from vmplan.plan.action import Action
from vmplan.state.commands.queue import WITHDRAW, Answer, plan_arguments
from vmplan.stores.client import DatabaseClient

_REFUSALS_SHOWN = 20

Request = tuple[str, dict[str, Any]]

wait_option = click.option(
    "--wait", type=seconds, default=10.0, help="Seconds to wait for an answer. [default: 10]"
)


def controlling(request: Callable[..., Request]) -> click.Command:
    """Make a command of a function that says what to ask of the controller."""

    @click.command()
    @db_option
    @click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
    @wait_option
    @json_option
    @functools.wraps(request)
    def command(
        client: DatabaseClient, dry_run: bool, wait: float, as_json: bool, **given: Any
    ) -> None:
        kind, arguments = request(**given)
        try:
            if dry_run:
                answer = asyncio.run(rehearse(client, kind, arguments))
                answer |= {"queued": False, "message": f"dry run: {answer['message']}"}
            else:
                answer = asyncio.run(send(client, kind, arguments, wait))
        except InputError as error:
            # A fault that is not the database's lies in the file, if there is one.
            if given.get("file") and not str(error).startswith(f"{client.name}:"):
                raise InputError(f"{given['file']}: {error}") from None
            raise
        (print_json if as_json else tell)(answer)
        click.get_current_context().exit(0 if answer["ok"] else 1)

    return command


def tell(answer: Answer) -> None:
    click.echo(answer["message"])
    refused = answer.get("refused", [])
    for refusal in refused[:_REFUSALS_SHOWN]:
        click.echo(f"  refused {Action(**refusal['action'])}: {refusal['message']}")
    if len(refused) > _REFUSALS_SHOWN:
        click.echo(f"  and {len(refused) - _REFUSALS_SHOWN:,} more, which --json lists")


def _action_id(text: str) -> int:
    """An ID, with or without the # that the console puts before it."""
    try:
        return int(text.removeprefix("#"))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not an action's ID, such as 12") from None


@controlling
@click.argument("file", metavar="PLAN", type=click.Path(path_type=Path, readable=False))
def apply(file: Path) -> Request:
    """Hand a plan file, in JSON, TOML or OpenNebula's PLAN XML, to the controller."""
    client = click.get_current_context().params["client"]
    known = functools.cache(lambda: asyncio.run(replicate(client)).state.inventory.vms)

    def locate(vm: str) -> str | None:
        return known()[vm].host if vm in known() else None

    return "apply", plan_arguments(read_plan(file, locate))


@controlling
@click.argument("cluster", required=False)
def pause(cluster: str | None) -> Request:
    """Stop sending actions, in one cluster or in all."""
    return "pause", {"cluster": cluster}


@controlling
@click.argument("cluster", required=False)
def resume(cluster: str | None) -> Request:
    """End one cluster's pause, or every pause."""
    return "resume", {"cluster": cluster}


@controlling
@click.argument("action", type=_action_id, required=False)
@click.option("--plan", type=int, help="Cancel every unsent action of this plan.")
@click.option("--queued", is_flag=True, help="Withdraw the commands that have not run yet.")
def cancel(action: int | None, plan: int | None, queued: bool) -> Request:
    """Cancel an unsent action, and those that depend on it."""
    if (action is not None) + (plan is not None) + queued != 1:
        raise click.UsageError("give one of an action's ID, --plan and --queued")
    if queued:
        return WITHDRAW, {}
    return ("cancel", {"action": action}) if plan is None else ("cancel_plan", {"plan": plan})


@controlling
@click.argument("plan", type=int)
def approve(plan: int) -> Request:
    """Start an optimisation plan that awaits approval."""
    return "approve", {"plan": plan}


@controlling
@click.argument("action", type=_action_id)
@click.argument("outcome", type=click.Choice(["done", "failed", "error"], case_sensitive=False))
def resolve(action: int, outcome: str) -> Request:
    """Settle an action whose outcome is unknown.

    Look at the host first: `failed` (or `error`) frees the capacity that the action claimed, and a
    controller then tries a deploy again.
    """
    return "resolve", {"action": action, "outcome": "failed" if outcome == "error" else outcome}
