"""Streams of events. They see only what is committed.

A stream is a position in the sequence of events. It keeps the latest commits' pages in memory, and
reads any others from the database. So a slow reader never holds up the writer.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Self

import anyio

from vmplan import values
from vmplan.errors import Closed, DatabaseInUse, EventsLost, StoreError
from vmplan.runtime.writer import Commit, Writer
from vmplan.state.persistence.event_rows import PAGE_SIZE, Page
from vmplan.state.queries.events import Event
from vmplan.stores.store import Store

_BUFFER = 10_000
"""How many unread events a stream keeps in memory, by default."""
_READ_AHEAD = 4 * PAGE_SIZE


class EventStream:
    """The events that `events()` returns. Iterate over it with `async for`.

    The iteration ends once the stream, or its controller or executor, is closed. A stream that was
    made with `after` raises `EventsLost` if it falls behind the stored events, and `DatabaseInUse`
    if another process takes over.
    """

    def __init__(self, source: "Streams", after: int, buffer: int | None, *, exact: bool) -> None:
        self.seq = after
        """The number of the last event that it has yielded or skipped."""
        self.origin = source.origin
        """The ID of the database that the numbers belong to. Store it with `seq`, to resume."""
        self.missed = 0
        """How many events it has skipped. A stream made with `after` raises instead."""
        self._source = source
        self._exact = exact
        self._drops = buffer is not None and not exact
        self._buffer = buffer or _BUFFER
        self._end = after
        """The number of the last event that is available to it."""
        self._live: deque[Page] = deque()
        self._replayed: deque[Page] = deque()
        self._more = anyio.Event()
        self._closed = False

    def close(self) -> None:
        """Take no new events. The earlier ones can still be read."""
        self._closed = True
        self._more.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while True:
            if self.seq >= self._end:
                await self._wait()
            elif page := self._next_page():
                event = page.events[self.seq + 1 - page.first]
                self.seq += 1
                return event
            else:
                await self._replay()

    def _next_page(self) -> Page | None:
        """The page with the next event, if it is in memory."""
        for pages in self._replayed, self._live:
            while pages and pages[0].last <= self.seq:
                pages.popleft()
            if pages and pages[0].first <= self.seq + 1:
                return pages[0]
        return None

    async def _replay(self) -> None:
        source = self._source
        try:
            self._replayed = deque(await source.read(self.seq))
        except (EventsLost, Closed, StoreError) as error:
            if self._exact:
                raise
            in_memory = self._live[0].first - 1 if self._live else self._end
            in_store = error.oldest - 1 if isinstance(error, EventsLost) else self._end
            self._skip_to(min(in_memory, in_store))

    async def _wait(self) -> None:
        if self._closed:
            raise StopAsyncIteration
        if self._exact:
            self._source.check_owner()
        if self._more.is_set():
            self._more = anyio.Event()
        self._source.awaited.add(self)
        try:
            await self._more.wait()
        finally:
            self._source.awaited.discard(self)

    def _skip_to(self, seq: int) -> None:
        if seq > self.seq:
            self.missed += seq - self.seq
            self.seq = seq

    def _feed(self, pages: Sequence[Page], end: int) -> None:
        if self._closed:
            return
        self._end = end
        self._live.extend(pages)
        while self._live and self._live[0].last <= end - self._buffer:
            self._live.popleft()
        if self._drops:
            self._skip_to(end - self._buffer)
        self._more.set()


class Streams:
    def __init__(self, writer: Writer, store: Store) -> None:
        self.origin = writer.events.origin
        self.last = writer.events.last
        """The number of the last committed event."""
        self.awaited: set[EventStream] = set()
        """The streams being awaited, held strongly: their tasks may have no other reference."""
        self._writer = writer
        self._store = store
        self._trimmed = writer.events.trimmed
        self._streams: weakref.WeakSet[EventStream] = weakref.WeakSet()
        self._opening: tuple[int, list[Page]] | None = self.last, []
        """Until the `async with` block starts: the last event before `open`, and later pages."""
        self._deposed: DatabaseInUse | None = None

    def stream(self, buffer: int | None, after: int | None, origin: str | None) -> EventStream:
        if buffer is not None:
            buffer = values.integer(buffer, "buffer", least=1)
        if after is not None:
            after = values.integer(after, "after", least=0)
        self._writer.check_open()
        if origin is not None and values.name(origin, "origin") != self.origin:
            raise self._lost(f"the origin {origin} is another database's")
        start, pages = self._opening or (self.last, [])
        if after is not None:
            self._check_resumable(start := after)
        stream = EventStream(self, start, buffer, exact=after is not None)
        stream._feed(pages, self.last)
        self._streams.add(stream)
        return stream

    async def read(self, after: int) -> list[Page]:
        """Read some stored pages. The first has the event that follows `after`."""
        await anyio.lowlevel.checkpoint()  # A store in memory would never let other tasks run.
        self._writer.check_open()
        self._check_retained(after)
        pages = [Page(row) for row in await self._store.events(after, after + _READ_AHEAD)]
        if not pages or pages[0].first > after + 1:
            # A commit that the streams have not been told of yet may have trimmed it.
            oldest = pages[0].first if pages else max(after + 1, self._writer.events.trimmed) + 1
            raise self._lost(f"event {after + 1} is no longer stored", oldest)
        return pages

    def check_owner(self) -> None:
        if self._deposed is not None:
            raise DatabaseInUse(*self._deposed.args)

    def opened(self) -> None:
        """The `async with` block has started, so new streams begin at the latest event."""
        self._opening = None

    def committed(self, commit: Commit) -> None:
        log = self._writer.events
        self._trimmed = log.trimmed
        if log.last == self.last:
            return
        self.last = log.last
        if self._opening is not None:
            self._opening[1].extend(commit.events)
        for stream in self._streams:
            stream._feed(commit.events, self.last)

    def deposed(self, error: DatabaseInUse) -> None:
        """Tell the streams that another process has taken the database, so no events will come."""
        self._deposed = error
        for stream in self._streams:
            stream._more.set()

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _check_resumable(self, after: int) -> None:
        self.check_owner()
        if after > self.last:
            if not self._writer.lease.held:  # The number may be from the next owner.
                raise StoreError(f"{self._store.name}: the lease has run out")
            raise self._lost(
                f"there is no event {after}, since the latest is {self.last}; "
                "the number may be another database's"
            )
        self._check_retained(after)

    def _check_retained(self, after: int) -> None:
        if after < self._trimmed:
            raise self._lost(
                f"event {after + 1} is no longer stored: it is older than Limits.events allows, "
                "or than a restore or an upgrade of the database"
            )

    def _lost(self, why: str, oldest: int | None = None) -> EventsLost:
        oldest = oldest or self._trimmed + 1
        return EventsLost(
            f"{self._store.name}: {why}. The stored events begin at {oldest}. "
            f"Start again from checkpoint(), or take what is left with after={oldest - 1}",
            oldest,
        )
