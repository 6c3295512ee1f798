"""The commands that submit, pause, approve, cancel and settle plans and actions."""

import asyncio
import functools
from pathlib import Path
from typing import Any

import click

from vmplan.console import completion
from vmplan.console.decorators import sends_command, sends_harmful_command
from vmplan.formats.plan_file import read_plan
from vmplan.state.commands.base import ConsoleCommand
from vmplan.state.commands.plans import (
    Abort,
    Approve,
    Cancel,
    CancelPlan,
    Pause,
    Resolve,
    Resume,
    Submit,
)
from vmplan.state.commands.queue import WithdrawQueued


def _action_id(text: str) -> int:
    """Parse an action's ID, with or without the # that the console prints before it."""
    try:
        return int(text.removeprefix("#"))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not an action's ID, such as 12") from None


@sends_harmful_command
@click.argument("file", metavar="PLAN", type=click.Path(path_type=Path, readable=False))
def apply(file: Path) -> Submit:
    """Submit a plan file, in JSON, TOML or OpenNebula's PLAN XML."""
    client = click.get_current_context().params["client"]
    known = functools.cache(lambda: asyncio.run(client.replica()).state.inventory.vms)

    def locate(vm: str) -> str | None:
        return known()[vm].host if vm in known() else None

    return Submit(read_plan(file, locate))


@sends_command
@click.argument("cluster", required=False, shell_complete=completion.clusters)
def pause(cluster: str | None) -> Pause:
    """Stop sending actions, in one cluster or in all."""
    return Pause(cluster)


@sends_command
@click.argument("cluster", required=False, shell_complete=completion.clusters)
@click.option("--force", is_flag=True, help="After a restore, end or stop VMs as the backup says.")
def resume(cluster: str | None, force: bool) -> Resume:
    """Send actions again, in one paused cluster or in all."""
    return Resume(cluster, force)


@sends_command
@click.argument("action", type=_action_id, required=False)
@click.option("--plan", type=int, help="Cancel every unsent action of this plan.")
@click.option("--queued", is_flag=True, help="Withdraw the commands that have not run yet.")
def cancel(action: int | None, plan: int | None, queued: bool) -> ConsoleCommand[Any]:
    """Cancel an unsent action, and those that depend on it."""
    if [action is not None, plan is not None, queued].count(True) != 1:
        raise click.UsageError("give one of an action's ID, --plan and --queued")
    if action is not None:
        return Cancel(action)
    return WithdrawQueued() if plan is None else CancelPlan(plan)


@sends_command
@click.argument("plan", type=int)
def approve(plan: int) -> Approve:
    """Start an optimisation plan that awaits approval."""
    return Approve(plan)


@sends_harmful_command
@click.argument("action", type=_action_id)
@click.argument("outcome", type=click.Choice(["done", "failed", "error"], case_sensitive=False))
def resolve(action: int, outcome: str) -> Resolve:
    """Record the outcome of an action that ended with no result.

    Check the host first: `failed` (or `error`) frees the capacity that the action claimed, and a
    failed deploy is then tried again.
    """
    return Resolve(action, "failed" if outcome == "error" else outcome)


@sends_harmful_command
@click.argument("action", type=_action_id)
def abort(action: int) -> Abort:
    """Ask the driver to stop an action, or cancel it if it is unsent.

    The action keeps its slots until the driver gives a result, which is `done` if the abort came
    too late.
    """
    return Abort(action)
