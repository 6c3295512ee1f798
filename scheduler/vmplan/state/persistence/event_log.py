"""Numbers the events, adds them to their commit, and trims the old ones.

A number is never used twice. Where the database has lost events that a client may have seen, the
numbers skip and all older events are dropped, so that no client can resume across the loss.
"""

from vmplan.state.persistence.event_rows import Page, pages_of
from vmplan.state.persistence.rows import dump, reading
from vmplan.state.persistence.tables import (
    APPLICATIONS,
    EVENTS,
    HOSTS,
    PLANS,
    SETTINGS,
    VMS,
    Changes,
    Rows,
    setting,
)
from vmplan.state.queries.events import Journal

_SETTING = "events"
_TRIMS = 100
"""Events are trimmed in steps of this fraction of the retention, to spare most commits the cost."""


class EventLog:
    """The events' numbering. Like the state, it may be ahead of the disk by one commit."""

    def __init__(self, origin: str = "") -> None:
        self.origin = origin
        """The ID of this database and its copies. `load` replaces it with the stored ID, if any."""
        self.last = 0
        self.trimmed = 0
        """The events up to this number are no longer stored."""
        self.landed: list[Page] = []
        """The events of commits that reported failure, but were found in the database."""
        self._unconfirmed: list[Page] = []
        self._last_on_disk = 0
        self._written: object = None

    def load(self, stored: Rows) -> None:
        """Continue from what the database holds: at a start, and after a failed commit."""
        with reading():
            written = self._written = setting(stored, _SETTING)
            # What happened in a database from before events were stored counts as one lost event.
            used = any(stored[table] for table in (PLANS, HOSTS, VMS, APPLICATIONS))
            origin, trimmed = written or ("", used)
            self.origin, self.trimmed = origin or self.origin, int(trimmed)
            self.last = max([self.trimmed, *(int(row[0]) for row in stored[EVENTS])])
        if self._unconfirmed and self._unconfirmed[-1].row in stored[EVENTS]:
            self.landed += self._unconfirmed
        self._unconfirmed = []
        if self.last >= self._last_on_disk:
            self._last_on_disk = self.last
        else:  # The database has gone back in time.
            self.skip_to(self._last_on_disk + 1)

    def append(self, journal: Journal, retention: int, changes: Changes) -> None:
        """Add a batch's events to its transaction."""
        pages = self._unconfirmed = pages_of(journal, self.last)
        if pages:
            changes.put[EVENTS] = [page.row for page in pages]
            self.last = pages[-1].last
        if (excess := self.last - retention) > self.trimmed + retention // _TRIMS:
            self.trimmed = excess
        self.save(changes)

    def confirm(self) -> list[Page]:
        """Call this after a commit. Returns the events that have not been delivered yet."""
        pages = self.landed + self._unconfirmed
        self.landed, self._unconfirmed, self._last_on_disk = [], [], self.last
        return pages

    def skip_to(self, seq: int) -> None:
        """Drop every event, and continue after `seq`, which no event has had."""
        self.trimmed = self.last = seq
        self.landed = []

    def save(self, changes: Changes) -> None:
        """Add a trim or a skip to a transaction."""
        if (current := [self.origin, self.trimmed]) != self._written:
            changes.put.setdefault(SETTINGS, []).append((_SETTING, dump(current)))
            changes.trim[EVENTS] = self.trimmed
            self._written = current
