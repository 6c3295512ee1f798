"""The service's log: one line on standard error for each thing that happens."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from vmplan import credentials, values
from vmplan.cluster.record import VMState
from vmplan.plan.states import ActionState
from vmplan.runtime.streams import EventStream
from vmplan.state.queries.events import Event

log = logging.getLogger("vmplan")

_ACTION_LEVELS: dict[str, int] = {
    ActionState.WAITING: logging.DEBUG,
    ActionState.READY: logging.DEBUG,
    ActionState.ERROR: logging.WARNING,
    ActionState.TIMEOUT: logging.WARNING,
}
_SYSLOG = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


class _Formatter(logging.Formatter):
    """Redacts credentials in every record. For systemd's journal, it leaves out the time."""

    def __init__(self, journal: bool) -> None:
        super().__init__()
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        if self._journal:
            head = f"<{_SYSLOG.get(record.levelno, 3)}>"
        else:
            head = f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {record.levelname.lower()} "
        # Redact before splitting, because a private key spans many lines.
        lines = credentials.blanked(super().format(record)).split("\n")
        return "\n".join(head + values.remark(line) for line in lines)


@contextlib.contextmanager
def logging_at(level: str) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(_in_journal()))
    before = log.level
    log.setLevel(level.upper())
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        log.setLevel(before)


async def log_events(events: EventStream) -> None:
    missed = 0
    async for event in events:
        if events.missed > missed:
            log.warning("%d events were not logged", events.missed - missed)
            missed = events.missed
        if log.isEnabledFor(level := _level(event)):
            # A VM that is being tried again only repeats its last action's failure.
            repeats = event.kind == "vm" and event.state in (VMState.WAITING, VMState.STARTING)
            detail = f": {event.detail}" if event.detail and not repeats else ""
            log.log(level, "%s%s", _subject(event), detail)


def _level(event: Event) -> int:
    if event.kind == "action":
        return _ACTION_LEVELS.get(event.state, logging.INFO)
    return logging.DEBUG if event.kind == "plan" else logging.INFO


def _subject(event: Event) -> str:
    if event.action is not None:
        return f"{event.action}: {event.state}"
    if event.kind == "vm":
        return f"VM {event.vm}: {event.state}" + (f" on {event.host}" if event.host else "")
    if event.kind == "host":
        return f"host {event.host}: {event.state} ({event.change})"
    return f"{event.kind} {getattr(event, event.kind, '')}: {event.state}"


def _in_journal() -> bool:
    """Whether stderr goes to systemd's journal. JOURNAL_STREAM is inherited, so it must match."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
