"""Reads the stored events from a process that does not own the database, some pages at a time."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

import attrs

from vmplan.errors import at
from vmplan.state.persistence.event_log import EventLog
from vmplan.state.persistence.event_rows import Page
from vmplan.state.persistence.tables import EVENTS, SETTINGS, Row, Rows
from vmplan.state.queries.events import Event
from vmplan.stores import schema
from vmplan.stores.client import DatabaseClient
from vmplan.stores.queries import Reader

STRETCH = 10_000
"""About how many events one transaction reads."""


@attrs.frozen(kw_only=True)
class EventQuery:
    vm: str | None = None
    host: str | None = None
    kind: str | None = None

    def matches(self, event: Event) -> bool:
        return (
            self.kind in (None, event.kind)
            and self.vm in (None, event.vm)
            and self.host in (None, event.host, event.action and event.action.source)
        )

    def may_match(self, page: Row) -> bool:
        """Whether a page may have a match.

        It decodes nothing, so it is far quicker than `matches`.
        """
        return all(json.dumps(word) in page[-1] for word in attrs.astuple(self) if word)


class Stretch(NamedTuple):
    """The matching events in a range of numbers, and the range that was stored at that time."""

    events: list[Event]
    until: int
    """The last number that was read."""
    origin: str
    trimmed: int
    """The events up to this number are no longer stored."""
    last: int
    stored: bool
    """False for a database whose format has no events."""


async def read_head(reader: Reader) -> Rows:
    """The rows from which `log_of` tells where the stored events begin and end."""
    return {SETTINGS: await reader.table(SETTINGS), EVENTS: await reader.last_events(0)}


def log_of(stored: Rows) -> EventLog:
    log = EventLog()
    log.load(defaultdict(list, stored))
    return log


def events_of(pages: Iterable[Row], after: int) -> list[Event]:
    return [event for page in map(Page, pages) for event in page.events if event.seq > after]


async def read_after(client: DatabaseClient, query: EventQuery, after: int | None) -> Stretch:
    """Read the next stretch of events. With None, read only the stored range."""
    log, pages = EventLog(), list[Row]()
    start = end = 0

    async def tables(reader: Reader) -> Rows:
        nonlocal log, start, end
        found = await read_head(reader)
        with at(client.name):
            log = log_of(found)
        start = log.last if after is None else max(after, log.trimmed)
        end = min(start + STRETCH, log.last)
        if start < end:
            pages.extend(await reader.events(start, end))
        return found

    stored = await client.read(tables)
    with at(client.name):
        decoded = events_of(filter(query.may_match, pages), start)
        events = [event for event in decoded if query.matches(event)]
    # A page that reaches past the end is left for the next stretch.
    until = pages[-1][0] if pages else max(start, end)
    has_events = bool(schema.columns(stored.format, EVENTS.name))
    return Stretch(events, until, log.origin, log.trimmed, log.last, has_events)


async def read_back(
    client: DatabaseClient, query: EventQuery, head: Stretch
) -> AsyncIterator[Event]:
    """The stored events up to `head.last`, newest first."""
    end = head.last
    while end > head.trimmed:
        # Half a stretch, so that the page which holds `end` is surely read.
        start = max(end - STRETCH // 2, 0)
        for event in reversed((await read_after(client, query, start)).events):
            if event.seq <= end:
                yield event
        end = start
