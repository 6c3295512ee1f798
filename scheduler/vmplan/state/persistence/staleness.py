"""The mark on a stale database: a backup, or the source of a copy.

A stale database knows nothing of what its live counterpart has done since. So no controller starts
on the source of a copy. A restored backup starts paused, and skips every action ID, plan ID,
epoch and event number that the live database can have used.
"""

import attrs

from vmplan.state.persistence.command_rows import expires_at
from vmplan.state.persistence.rows import dump, reading
from vmplan.state.persistence.tables import COMMANDS, SETTINGS, VMS, Changes, Row, Rows, setting

MARK = "stale"
"""The mark's row in the settings table. The first start after a restore removes it."""
EVENTS_PER_ID = 100
"""Event numbers skip this many times as far as IDs, since there are more events."""

_MIN_SKIP = 1_000_000
_SKIP_A_SECOND = 1000
"""The skip grows with time, to pass the IDs of an earlier restore of the same backup."""
_LONGEST_AGE = 10 * 365 * 86400
"""A greater age is taken to be a wrong clock, and ignored, since it would use up the IDs."""
_WHY_PAUSED = (
    "the database was restored from an earlier state; "
    "compare it with the hosts, then run `vmplan resume`"
)


@attrs.frozen
class StaleMark:
    since: float
    """When the database was last up to date, by the wall clock."""
    copied_to: str | None = None
    """Where the live database is. None for a backup, or once an operator has restored it."""

    @property
    def row(self) -> Row:
        return MARK, dump(self)

    def skip(self, now: float) -> int:
        """How many IDs and epochs the first start after a restore skips."""
        age = now - self.since
        return _MIN_SKIP + (int(age * _SKIP_A_SECOND) if 0 < age < _LONGEST_AGE else 0)


def mark_of(stored: Rows) -> StaleMark | None:
    with reading():
        if (fields := setting(stored, MARK)) is None:
            return None
        return StaleMark(float(fields["since"]), fields["copied_to"])


def starts_paused(stored: Rows) -> bool:
    """Whether a database is restored and unused. An older vmplan may have resumed it since."""
    return mark_of(stored) is not None and bool(setting(stored, "paused"))


def refusal(stored: Rows) -> str:
    """Why no controller may start on a database; empty if one may."""
    if (stale := mark_of(stored)) is None or stale.copied_to is None:
        return ""
    return (
        f"it was copied to {stale.copied_to}, so use that. If the copy is given up for good, "
        "`vmplan restore` puts this one back in use, without what the copy has done since"
    )


def restored(stored: Rows, queued: list[Row], since: float) -> Changes:
    """The changes that mark a database as restored. An existing mark keeps its own `since`."""
    mark = StaleMark(earlier.since if (earlier := mark_of(stored)) else since)
    settings = [mark.row, ("paused", dump(True)), ("why_paused", dump(_WHY_PAUSED))]
    # A queued `resume` must not end this pause, nor a destructive command hit a newer VM.
    answer = dump({"ok": False, "message": "the command is older than the restore"})
    dropped = (row for row in queued if row[1] == "resume" or expires_at(row) is not None)
    return Changes(put={SETTINGS: settings, COMMANDS: [(*row[:-1], answer) for row in dropped]})


def first_start(stored: Rows, skip: int) -> list[Row]:
    """Settings for the first start after a restore: the ID counters, and what the backup had."""
    released = VMS.columns.index("released")
    with reading():
        action, plan = (setting(stored, name) or 1 for name in ("next_action", "next_plan"))
        settings = {
            "next_action": action + skip,
            "next_plan": plan + skip,
            "restored_below": action,
            "restored_releases": sorted(row[0] for row in stored[VMS] if row[released]),
        }
    return [(name, dump(value)) for name, value in settings.items()]
