"""Writes a line to the `vmplan` logger for each event, with the event's IDs as fields."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import assert_never

from vmplan import values
from vmplan.state.persistence.event_rows import PAGE_SIZE, Page
from vmplan.state.queries.events import Event, EventKind, in_words

log = logging.getLogger("vmplan")

_TROUBLE: dict[EventKind, set[str]] = {
    "action": {"error", "timeout"},
    "vm": {"paused", "parked", "lost", "crashed", "deadline"},
    "host": {"fence", "unreachable", "failing", "outage", "no_inventory", "no_agent", "late"},
    "application": {"failed"},
    "drain": {"blocked"},
}
"""The states and reasons that make an event a warning."""
_ANY_TROUBLE = frozenset[str]().union(*_TROUBLE.values())
_ROUTINE: dict[EventKind, set[str]] = {
    "action": {"waiting", "ready"},
    "host": {"occupied", "images"},
}
"""The states and reasons that are only worth a debug line, as are all events of plans."""


class EventLogger:
    """Logs in the loop's own callbacks, so that a faulty handler cannot stop the writer."""

    def __init__(self) -> None:
        self._pages: deque[Page] = deque()

    def add(self, pages: Sequence[Page]) -> None:
        # With no handler, Python would print every failure of every VM to standard error.
        if not (pages and log.isEnabledFor(logging.WARNING) and log.hasHandlers()):
            return
        if not log.isEnabledFor(logging.INFO):
            pages = [page for page in pages if page.mentions(_ANY_TROUBLE)]
        if pages and not self._pages:
            asyncio.get_running_loop().call_soon(self._log_some)
        self._pages.extend(pages)

    async def flush(self) -> None:
        while self._pages:
            await asyncio.sleep(0)

    def _log_some(self) -> None:
        """Log a few hundred events, so that a large commit does not hold up the loop."""
        pages = [self._pages.popleft()]
        while self._pages and self._pages[0].last < pages[0].first + PAGE_SIZE:
            pages.append(self._pages.popleft())
        if self._pages:
            asyncio.get_running_loop().call_soon(self._log_some)
        for page in pages:
            for event in page.events:
                if log.isEnabledFor(level := _level(event)):
                    log.log(level, "%s", _line(event), extra=_fields(event))


def _level(event: Event) -> int:
    words = event.state, event.reason
    if not _TROUBLE.get(event.kind, set()).isdisjoint(words):
        return logging.WARNING
    if event.kind == "plan" or not _ROUTINE.get(event.kind, set()).isdisjoint(words):
        return logging.DEBUG
    return logging.INFO


def _line(event: Event) -> str:
    state, reason, detail = in_words(event)
    line = f"{_subject(event)}: {state}"
    if event.kind == "vm" and event.host and event.state != "gone":
        line += f" on {event.host}"
    if reason:
        line += f" ({reason})"
    # Omit the detail of a VM that is being retried: it only repeats its action's failure.
    repeats = event.kind == "vm" and (event.state == "starting" or event.reason == "failed")
    if detail and (event.state == "parked" or not repeats):
        line += f": {detail}"
    return values.printable(line)


def _subject(event: Event) -> str:
    match event.kind:
        case "action":
            return str(event.action)
        case "vm":
            return f"VM {event.vm}"
        case "host":
            return f"host {event.host}" + (f" for {event.vm}" if event.vm else "")
        case "drain":
            return f"drain of {event.host}"
        case "plan":
            return f"plan {event.plan}"
        case "application":
            return f"application {event.application}"
        case _:
            assert_never(event.kind)


def _fields(event: Event) -> dict[str, object]:
    action = event.action
    return {
        "seq": event.seq,
        "kind": event.kind,
        "state": str(event.state),
        "reason": event.reason,
        "vm": event.vm,
        "host": event.host,
        "action": action and action.id,
        "operation": action and str(action.operation),
        "plan": event.plan,
        "application": event.application,
    }
