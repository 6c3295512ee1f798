"""A database that another has outrun: a backup, or the source of a copy.

It knows nothing of what the other has done since. So the source of a copy refuses to start, and a
restored database starts paused, past any action ID, plan ID or epoch that the other can have used.
"""

import attrs

from vmplan.state.persistence.rows import dump, reading
from vmplan.state.persistence.tables import COMMANDS, SETTINGS, Changes, Row, Rows, setting

MARK = "stale"
"""The name of its row among the settings. The first start after a restore removes it."""

_LEAST_SKIP = 1_000_000
_SKIP_A_SECOND = 1000
"""Growing with time, the skip also clears an earlier restore of the same backup."""
_LONGEST_AGE = 10 * 365 * 86400
"""A greater age is put down to a wrong clock. It would use up the IDs."""
_WHY_PAUSED = (
    "the database was restored from an earlier state; "
    "compare it with the hosts, then run `vmplan resume`"
)


@attrs.frozen
class StaleMark:
    since: float
    """When it was last current, by the wall clock."""
    copied_to: str | None = None
    """Where the work went on. None for a backup, or once an operator has restored it."""

    @property
    def row(self) -> Row:
        return MARK, dump(self)

    @property
    def refusal(self) -> str:
        """Why nobody may use it; empty if they may."""
        if self.copied_to is None:
            return ""
        return (
            f"it was copied to {self.copied_to}, so use that. If the copy is given up for good, "
            "`vmplan restore` puts this one back in use, without what the copy has done since"
        )

    def skip(self, now: float) -> int:
        """How many IDs and epochs a start passes over."""
        age = now - self.since
        return _LEAST_SKIP + (int(age * _SKIP_A_SECOND) if 0 < age < _LONGEST_AGE else 0)


def mark_of(stored: Rows) -> StaleMark | None:
    with reading():
        if (fields := setting(stored, MARK)) is None:
            return None
        return StaleMark(float(fields["since"]), fields["copied_to"])


def starts_paused(stored: Rows) -> bool:
    """Whether it is restored and unused. A version that knows no marks may have resumed it."""
    return mark_of(stored) is not None and bool(setting(stored, "paused"))


def refusal(stored: Rows) -> str:
    """Why no controller may start on a database; empty if one may."""
    stale = mark_of(stored)
    return stale.refusal if stale else ""


def restored(stored: Rows, queued: list[Row], since: float) -> Changes:
    """What makes a database start as a restored one. `since` counts if it has no mark yet."""
    mark = StaleMark(earlier.since if (earlier := mark_of(stored)) else since)
    settings = [mark.row, ("paused", dump(True)), ("why_paused", dump(_WHY_PAUSED))]
    # A `resume` that was queued back then must not end this pause.
    answer = dump({"ok": False, "message": "the command is older than the restore"})
    resumes = [(*row[:-1], answer) for row in queued if row[1] == "resume"]
    return Changes(put={SETTINGS: settings, COMMANDS: resumes})


def first_start(stored: Rows, skip: int) -> list[Row]:
    """The settings after a restore: the counters moved on, and which actions are from before."""
    with reading():
        action, plan = (setting(stored, name) or 1 for name in ("next_action", "next_plan"))
        settings = {
            "next_action": action + skip,
            "next_plan": plan + skip,
            "restored_below": action,
        }
    return [(name, dump(value)) for name, value in settings.items()]
