"""Turns a `ConsoleCommand` into a click command, with `--dry-run`, `--wait` and a confirmation."""

import asyncio
import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from vmplan.console.output import json_option, print_json, seconds
from vmplan.console.remote import db_option
from vmplan.console.sending import DEFAULT_WAIT, has_effect, send, try_on_replica
from vmplan.errors import InputError
from vmplan.state.commands.base import Answer, ConsoleCommand, not_done
from vmplan.stores.client import DatabaseClient

wait_option = click.option(
    "--wait",
    type=seconds,
    default=DEFAULT_WAIT,
    help="Seconds to wait for the controller's answer. [default: 10]",
)


_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")


def sends_command(make_command: Callable[..., ConsoleCommand[Any]]) -> click.Command:
    """Turn a function that returns a `ConsoleCommand` into a click command that sends it."""

    @click.command()
    @db_option
    @click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing.")
    @wait_option
    @json_option
    @functools.wraps(make_command)
    def run(
        client: DatabaseClient,
        dry_run: bool,
        wait: float,
        as_json: bool,
        yes: bool = True,
        **given: Any,
    ) -> None:
        command = make_command(**given)
        try:
            if dry_run:
                answer = _dry_run(client, command)
            elif yes or as_json or not _on_terminal():
                answer = asyncio.run(send(client, command, wait))
            else:
                answer = _ask_and_send(client, command, wait)
        except InputError as error:
            # An error that does not name the database is about the command's file, if it has one.
            if given.get("file") and not str(error).startswith(f"{client.name}:"):
                raise InputError(f"{given['file']}: {error}") from None
            raise
        print_answer(answer, as_json)
        click.get_current_context().exit(0 if answer["ok"] else 1)

    return run


def sends_harmful_command(make_command: Callable[..., ConsoleCommand[Any]]) -> click.Command:
    """As `sends_command`, but on a terminal it shows the command's `harm` and asks to confirm."""
    return sends_command(_yes_option(make_command))


def _dry_run(client: DatabaseClient, command: ConsoleCommand[Any]) -> Answer:
    answer = asyncio.run(try_on_replica(client, command))
    cost = f"\nwarning: {answer['harm']}" if answer["harm"] else ""
    return {**answer, "queued": False, "message": f"dry run: {answer['message']}{cost}"}


def _on_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _ask_and_send(client: DatabaseClient, command: ConsoleCommand[Any], wait: float) -> Answer:
    expected = asyncio.run(try_on_replica(client, command))
    if not has_effect(expected):
        return expected
    if expected["harm"]:
        # Printed here, since `input` writes its prompt to stderr, which may be no terminal.
        click.echo(f"{expected['harm']}.\nGo ahead? [y/N] ", nl=False)
        if not click.confirm("", prompt_suffix="", show_default=False):
            return not_done("nothing was changed")
    return asyncio.run(send(client, command, wait))


def print_answer(answer: Answer, as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        click.echo(answer["message"])
