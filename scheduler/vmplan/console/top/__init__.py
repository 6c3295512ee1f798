"""`vmplan top`, the interactive console.

Slow work runs in other processes, so that keys respond quickly on a cloud of any size. The `Feed`
follows the database, and renders whatever needs the state. One `Operator` previews commands, and
another sends them. The app itself holds only the lists' rows.
"""

import asyncio
import contextlib
import gc
import importlib.util
import sys

import click

from vmplan.console.remote import db_option
from vmplan.errors import InputError
from vmplan.stores.client import DatabaseClient


@click.command()
@db_option
@click.option("--read-only", is_flag=True, help="Offer no key that changes anything.")
def top(client: DatabaseClient, read_only: bool) -> None:
    """Watch and run the fleet in an interactive console."""
    check_usable()
    asyncio.run(client.commands())  # A wrong database is reported before the screen is cleared.
    show(client, read_only=read_only)


def check_usable() -> None:
    if importlib.util.find_spec("textual") is None:
        raise InputError("top needs Textual; in vmplan's checkout: pip install '.[top]'")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("top needs a terminal; `vmplan status` and `vmplan vms` print to a pipe")


def show(client: DatabaseClient, *, read_only: bool = False, title: str = "") -> None:
    from vmplan.console.top.acting import Operators
    from vmplan.console.top.app import Top
    from vmplan.console.top.feed import Feed
    from vmplan.console.top.operations import Operator
    from vmplan.console.top.worker import in_a_process

    with contextlib.ExitStack() as stack:
        feed = stack.enter_context(in_a_process(Feed, client.location, client.shard))
        started = (in_a_process(Operator, client.location, client.shard) for _ in Operators._fields)
        operators = None if read_only else Operators(*map(stack.enter_context, started))
        app = Top(feed, operators, title or client.name)
        # Other commands collect garbage seldom, but one long collection would hold up a key.
        gc.freeze()
        gc.set_threshold(5_000)
        # Leaving the mouse alone keeps the terminal's own selection and copying working.
        app.run(mouse=False)
    click.get_current_context().exit(app.return_code or 0)
