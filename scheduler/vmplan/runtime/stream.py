"""A bounded stream of events. A slow reader loses the oldest ones and never holds up the writer."""

from collections import deque
from collections.abc import Sequence
from typing import Self

import anyio

from vmplan.state.queries.events import Event


class EventStream:
    """Iterate with `async for`. The iteration ends once the stream or its owner is closed."""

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


def feed(stream: EventStream, events: Sequence[Event]) -> None:
    """Append events. This is no method, because `EventStream` is public."""
    if events and not stream._closed:
        expected = len(stream._events) + len(events)
        stream._events.extend(events)
        stream.missed += expected - len(stream._events)
        stream._more.set()
