"""`vmplan events`: the stored events of every shard, and new ones as they are committed."""

import asyncio
import datetime
import heapq
from collections.abc import AsyncIterator, Sequence
from typing import get_args

import click
from rich.text import Text

from vmplan import values
from vmplan.console import completion
from vmplan.console.event_view import event_cells
from vmplan.console.output import UNCUT, console, in_shard, json_option, note, print_json
from vmplan.console.remote import db_option
from vmplan.console.styles import STYLES
from vmplan.errors import InputError, StoreError
from vmplan.state.queries.events import Event, EventKind
from vmplan.stores.client import DatabaseClient
from vmplan.stores.event_reader import EventQuery, Stretch, read_after, read_back

_DEFAULT_LIMIT = 50
_POLL_INTERVAL = 0.3

ShardEvents = list[tuple[str | None, Event]]
"""Events, each with its shard."""


@click.command()
@db_option
@click.option("--vm", metavar="VM", shell_complete=completion.vms, help="Only this VM's events.")
@click.option(
    "--host",
    metavar="HOST",
    shell_complete=completion.hosts,
    help="Only the events that involve this host.",
)
@click.option(
    "--kind",
    type=click.Choice(get_args(EventKind), case_sensitive=False),
    help="Only the events of this kind.",
)
@click.option(
    "--after",
    type=click.IntRange(0, values.MAX_NUMBER),
    metavar="SEQ",
    help="Begin after the event with this number.",
)
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(0, values.MAX_NUMBER),
    metavar="N",
    help="Show the last N events, or with --after the first N. [default: 50, or with --after all]",
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events, until Ctrl-C.")
@json_option
def events(
    client: DatabaseClient,
    after: int | None,
    limit: int | None,
    follow: bool,
    as_json: bool,
    **filters: str | None,
) -> None:
    """List the stored events, oldest first."""
    if follow and after is not None and limit is not None:
        raise click.UsageError("--follow shows every event --after a number; leave out --limit")
    try:
        asyncio.run(_show(client, EventQuery(**filters), after, limit, follow, as_json))
    except KeyboardInterrupt:
        if not follow:
            raise


async def _show(
    client: DatabaseClient,
    query: EventQuery,
    after: int | None,
    limit: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    cursors = [_EventCursor(shard, query) for shard in await client.shards()]
    if after is not None and len(cursors) > 1:
        raise InputError("each shard numbers its own events, so --after needs --shard")
    if after is None:
        count = _DEFAULT_LIMIT if limit is None else limit
        found = _merged([await cursor.last(count) for cursor in cursors])
        found = found[max(len(found) - count, 0) :]
    else:
        found = await cursors[0].first(after, limit)
    if as_json and not follow:
        print_json([in_shard(shard, event) for shard, event in found])
    else:
        _print(found, as_json, with_shards=len(cursors) > 1)
    if follow:
        async for batch in _poll(cursors):
            _print(batch, as_json, with_shards=len(cursors) > 1)
    elif not found:
        note("no events" if query == EventQuery() else "no event matches")


class _EventCursor:
    """A read position in one shard's events."""

    def __init__(self, client: DatabaseClient, query: EventQuery) -> None:
        self._client, self._query = client, query
        self._origin, self._seq = "", 0
        self.behind = False

    async def last(self, count: int) -> ShardEvents:
        head, found = await self._head(), ShardEvents()
        if count:
            async for event in read_back(self._client, self._query, head):
                found.append((self._client.shard, event))
                if len(found) == count:
                    break
            else:
                self._warn_of_gap(0, head.trimmed)
        return found[::-1]

    async def first(self, after: int, count: int | None) -> ShardEvents:
        if after > (last := (await self._head()).last):
            raise InputError(f"{self._client.name}: there is no event {after}; the last is {last}")
        self._seq, found = after, ShardEvents()
        while self._seq < last and (count is None or len(found) < count):
            found += await self.read_new()
            if not self.behind:
                break
        return found[:count]

    async def read_new(self) -> ShardEvents:
        stretch = await read_after(self._client, self._query, self._seq)
        if self._origin not in ("", stretch.origin) or stretch.last < self._seq:
            note(f"{self._client.name} was replaced; these are its events from the start")
            self._origin, self._seq, self.behind = stretch.origin, 0, True
            return []
        self._warn_of_gap(self._seq, stretch.trimmed)
        self._origin, self._seq = stretch.origin, stretch.until
        self.behind = stretch.until < stretch.last
        return [(self._client.shard, event) for event in stretch.events]

    async def _head(self) -> Stretch:
        head = await read_after(self._client, self._query, None)
        if not head.stored:
            note(f"{self._client.name} has no events until a controller of this version starts")
        self._origin, self._seq = head.origin, head.last
        return head

    def _warn_of_gap(self, after: int, trimmed: int) -> None:
        if trimmed > after:
            note(f"{self._client.name}: events {after + 1} to {trimmed} are no longer stored")


async def _poll(cursors: Sequence[_EventCursor]) -> AsyncIterator[ShardEvents]:
    """Yield the new events of each poll, for ever. An outage is reported once, and retried."""
    outages: dict[_EventCursor, str] = {}
    while True:
        found = []
        for cursor in cursors:
            try:
                found.append(await cursor.read_new())
                if outages.pop(cursor, None):
                    note("the database can be read again")
            # A file that is being replaced is missing for a moment, which counts as bad input.
            except (StoreError, InputError) as error:
                if outages.get(cursor) != str(error):
                    note(f"{error}; trying again")
                outages[cursor] = str(error)
        yield _merged(found)
        if outages or not any(cursor.behind for cursor in cursors):
            await asyncio.sleep(_POLL_INTERVAL)


def _merged(shards: Sequence[ShardEvents]) -> ShardEvents:
    """Merge by time, keeping each shard's own order, since its clock may have stepped."""
    return list(heapq.merge(*shards, key=lambda each: each[1].time))


def _print(found: ShardEvents, as_json: bool, *, with_shards: bool) -> None:
    """Print events in columns of fixed width, so that later lines align with earlier ones."""
    out = console(pipe_width=UNCUT)
    for shard, event in found:
        if as_json:
            print_json(in_shard(shard, event))
            continue
        kind, subject, state, rest = event_cells(event)
        when = f"{datetime.datetime.fromtimestamp(event.time):%m-%d %H:%M:%S}"
        place = f"{shard} " if with_shards else ""
        cells = [
            (f"{place}{event.seq:>5} {when} {kind:<6} ", "dim"),
            (f"{subject:<10} ", "bold"),
            (f"{state:<9} ", STYLES.get(state, "")),
            (rest, ""),
        ]
        if out.is_terminal:
            out.print(Text.assemble(*cells), soft_wrap=True)
        else:
            click.echo("".join(text for text, _ in cells))
