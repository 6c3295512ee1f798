"""Streams of events. They see only what is committed."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Self

import anyio

from vmplan.runtime.writer import Commit, Writer
from vmplan.state.queries.events import Event


class EventStream:
    """Iterate with `async for`. The iteration ends once the stream or its owner is closed.

    A slow reader loses the oldest events, and never holds up the writer.
    """

    def __init__(self, buffer: int, awaited: set["EventStream"]) -> None:
        self.missed = 0
        """How many events were dropped because the buffer was full."""
        self._events: deque[Event] = deque(maxlen=buffer)
        self._more = anyio.Event()
        self._closed = False
        self._awaited = awaited

    def close(self) -> None:
        """Take no new events. Those in the buffer can still be read."""
        self._closed = True
        self._more.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._closed:
                raise StopAsyncIteration
            if self._more.is_set():
                self._more = anyio.Event()
            self._awaited.add(self)
            try:
                await self._more.wait()
            finally:
                self._awaited.discard(self)
        return self._events.popleft()

    def _feed(self, events: Sequence[Event]) -> None:
        if events and not self._closed:
            expected = len(self._events) + len(events)
            self._events.extend(events)
            self.missed += expected - len(self._events)
            self._more.set()


class Streams:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._streams: weakref.WeakSet[EventStream] = weakref.WeakSet()
        self._awaited: set[EventStream] = set()
        """The streams being awaited, held strongly: their tasks may have no other reference."""

    def stream(self, buffer: int) -> EventStream:
        self._writer.check_open()
        self._streams.add(stream := EventStream(buffer, self._awaited))
        return stream

    def committed(self, commit: Commit) -> None:
        if self._streams:
            events = list(commit.journal.events())
            for stream in self._streams:
                stream._feed(events)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
