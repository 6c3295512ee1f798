"""`vmplan status`, once or kept up to date, of every shard unless `--shard` names one."""

import asyncio
import contextlib
import itertools
import os
import select
import sys
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Group
from rich.live import Live
from rich.text import Text

from vmplan.console.output import (
    UNCUT,
    console,
    heading,
    in_shard,
    json_option,
    print_json,
    seconds,
)
from vmplan.console.remote import db_option
from vmplan.console.status_view import StatusView
from vmplan.errors import StoreError
from vmplan.state.persistence.command_rows import summaries
from vmplan.state.queries.status import Status, status_of
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient, StoredState
from vmplan.stores.tail import Tail

Statuses = dict[str | None, Status]
"""By shard. A SQLite file has no shards, so its key is None."""
Sleep = Callable[[float], None]


@click.command()
@db_option
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date until q or Ctrl-C.")
@click.option("--interval", type=seconds, default=1.0, help="Seconds between updates. [default: 1]")
@json_option
def status(client: DatabaseClient, watch: bool, interval: float, as_json: bool) -> None:
    """Show the controller, its plans, its slots and what waits."""
    out = console(pipe_width=UNCUT)
    try:
        if watch and out.is_interactive and not as_json:
            with _until_q() as sleep:
                updates = _statuses(client, interval, sleep)
                first = _screen(next(updates), out.height)
                with Live(first, console=out, screen=True, auto_refresh=False) as live:
                    live.refresh()
                    for update in updates:
                        live.update(_screen(update, out.height), refresh=True)
        else:
            for update in _statuses(client, interval if watch else None, time.sleep):
                if isinstance(update, StoreError):
                    click.echo(_outage(update).plain, err=True)
                elif as_json:
                    for shard, found in update.items():
                        print_json(in_shard(shard, found))
                else:
                    out.print(_screen(update))
                    if watch:
                        out.print()
    except KeyboardInterrupt:
        if not watch:
            raise


@contextlib.contextmanager
def _until_q() -> Iterator[Sleep]:
    """A sleep that the key q interrupts, as Ctrl-C does."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield time.sleep
        return
    import termios
    import tty

    def sleep(length: float) -> None:
        if select.select([sys.stdin], [], [], length)[0] and b"q" in os.read(0, 64):
            raise KeyboardInterrupt

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield sleep
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _screen(statuses: Statuses | StoreError, height: int | None = None) -> Group:
    """Each shard under its name, with an equal share of the height."""
    if isinstance(statuses, StoreError):
        return Group(_outage(statuses))
    if list(statuses) == [None]:
        return Group(StatusView(statuses[None], height))
    share = height and max(height // len(statuses) - 1, 1)
    return Group(
        *(Group(heading(shard), StatusView(found, share)) for shard, found in statuses.items())
    )


def _outage(error: StoreError) -> Text:
    return Text(f"{error}; trying again", "bold red")


def _statuses(
    client: DatabaseClient, interval: float | None, sleep: Sleep
) -> Iterator[Statuses | StoreError]:
    """The status once, or repeatedly. After the first look, an outage is yielded, not raised."""
    tails: dict[str | None, Tail] = {}

    async def read(shard: DatabaseClient) -> tuple[State, StoredState]:
        if interval is None:
            return (replica := await shard.replica()).state, replica
        tail = tails.setdefault(shard.shard, Tail(shard))
        update = await tail.look()
        return tail.state, update.stored

    async def look() -> Statuses:
        found = {}
        for each in await client.shards():
            state, stored = await read(each)
            queued = summaries(stored.commands, stored.now)
            found[each.shard] = status_of(state, stored.owner, stored.now, queued)
        return found

    for count in itertools.count():
        began = time.monotonic()
        try:
            yield asyncio.run(look())
        except StoreError as error:
            if not count:
                raise
            yield error
        if interval is None:
            return
        # On a large database, sleep long enough to leave the controller most of the processor.
        sleep(max(interval, 2 * (time.monotonic() - began)))
