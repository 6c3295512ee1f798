"""The service's log: the `vmplan` logger's lines, on standard error."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from vmplan import credentials, values

log = logging.getLogger("vmplan")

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


def _in_journal() -> bool:
    """Whether stderr goes to systemd's journal. JOURNAL_STREAM is inherited, so it must match."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
