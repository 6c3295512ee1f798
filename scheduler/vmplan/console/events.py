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

_USUAL_LIMIT = 50
_LOOK_EVERY = 0.3

Found = list[tuple[str | None, Event]]
"""Events, each with its shard."""


@click.command()
@db_option
@click.option("--vm", metavar="VM", shell_complete=completion.vms, help="Only this VM's.")
@click.option(
    "--host", metavar="HOST", shell_complete=completion.hosts, help="Only those on, to or from it."
)
@click.option("--kind", type=click.Choice(get_args(EventKind), case_sensitive=False))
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
    help="The last N, or with --after the first N. [default: 50, or with --after all]",
)
@click.option("--follow", "-f", is_flag=True, help="Go on with new events, until Ctrl-C.")
@json_option
def events(
    client: DatabaseClient,
    after: int | None,
    limit: int | None,
    follow: bool,
    as_json: bool,
    **filters: str | None,
) -> None:
    """List what has happened, oldest first."""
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
    feeds = [_Feed(shard, query) for shard in await client.shards()]
    if after is not None and len(feeds) > 1:
        raise InputError("each shard numbers its own events, so --after needs --shard")
    if after is None:
        count = _USUAL_LIMIT if limit is None else limit
        found = _in_order([await feed.last(count) for feed in feeds])
        found = found[max(len(found) - count, 0) :]
    else:
        found = await feeds[0].first(after, limit)
    if as_json and not follow:
        print_json([in_shard(shard, event) for shard, event in found])
    else:
        _print(found, as_json, with_shards=len(feeds) > 1)
    if follow:
        async for news in _news(feeds):
            _print(news, as_json, with_shards=len(feeds) > 1)
    elif not found:
        note("no events" if query == EventQuery() else "no event matches")


class _Feed:
    """One shard's events, and how far they have been read."""

    def __init__(self, client: DatabaseClient, query: EventQuery) -> None:
        self._client, self._query = client, query
        self._origin, self._seq = "", 0
        self.behind = False

    async def last(self, count: int) -> Found:
        head, found = await self._head(), Found()
        if count:
            async for event in read_back(self._client, self._query, head):
                found.append((self._client.shard, event))
                if len(found) == count:
                    break
            else:
                self._note_loss(0, head.trimmed)
        return found[::-1]

    async def first(self, after: int, count: int | None) -> Found:
        if after > (last := (await self._head()).last):
            raise InputError(f"{self._client.name}: there is no event {after}; the last is {last}")
        self._seq, found = after, Found()
        while self._seq < last and (count is None or len(found) < count):
            found += await self.news()
            if not self.behind:
                break
        return found[:count]

    async def news(self) -> Found:
        stretch = await read_after(self._client, self._query, self._seq)
        if self._origin not in ("", stretch.origin) or stretch.last < self._seq:
            note(f"{self._client.name} was replaced; these are its events from the start")
            self._origin, self._seq, self.behind = stretch.origin, 0, True
            return []
        self._note_loss(self._seq, stretch.trimmed)
        self._origin, self._seq = stretch.origin, stretch.until
        self.behind = stretch.until < stretch.last
        return [(self._client.shard, event) for event in stretch.events]

    async def _head(self) -> Stretch:
        head = await read_after(self._client, self._query, None)
        if not head.stored:
            note(f"{self._client.name} has no events until a controller of this version starts")
        self._origin, self._seq = head.origin, head.last
        return head

    def _note_loss(self, after: int, trimmed: int) -> None:
        if trimmed > after:
            note(f"{self._client.name}: events {after + 1} to {trimmed} are no longer stored")


async def _news(feeds: Sequence[_Feed]) -> AsyncIterator[Found]:
    """Each look's new events, for ever. An outage is told once, and sat out."""
    outages: dict[_Feed, str] = {}
    while True:
        found = []
        for feed in feeds:
            try:
                found.append(await feed.news())
                if outages.pop(feed, None):
                    note("the database can be read again")
            # A file that is being replaced is missing for a moment, which counts as bad input.
            except (StoreError, InputError) as error:
                if outages.get(feed) != str(error):
                    note(f"{error}; trying again")
                outages[feed] = str(error)
        yield _in_order(found)
        if outages or not any(feed.behind for feed in feeds):
            await asyncio.sleep(_LOOK_EVERY)


def _in_order(shards: Sequence[Found]) -> Found:
    """By time, but never against a shard's own numbers, since its clock may have stepped."""
    return list(heapq.merge(*shards, key=lambda each: each[1].time))


def _print(found: Found, as_json: bool, *, with_shards: bool) -> None:
    """The columns have fixed widths, so that later lines fit under earlier ones."""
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
