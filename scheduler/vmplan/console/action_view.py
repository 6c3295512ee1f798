"""Actions as a table with one line each, and the notes on an open action."""

import datetime
from collections.abc import Sequence

from rich.text import Text

from vmplan.console.layout import Row, table
from vmplan.console.styles import STYLES
from vmplan.plan.action import subject, without_host
from vmplan.plan.states import APPLYING, UNSENT, UNSETTLED, ActionRecord
from vmplan.state.queries.explain import time_left
from vmplan.state.queries.waits import why_unsent
from vmplan.state.state import State
from vmplan.values import span

CAUSE = "cause"
"""The head of the column that is dropped on a narrow screen."""


def ended_actions(records: Sequence[ActionRecord], now: float) -> list[Row]:
    rows = [
        (
            f"{datetime.datetime.fromtimestamp(record.changed_at):{_time_format(record, now)}}",
            *_action(record),
            span(record.changed_at - record.sent_at) if record.sent_at else "-",
            record.detail,
        )
        for record in records
    ]
    return table(("ended", *_heads(records), "took", "detail"), rows)


def open_actions(state: State, records: Sequence[ActionRecord], now: float) -> list[Row]:
    rows = [(*_action(r), span(now - r.changed_at), why_open(state, r, now)) for r in records]
    return table((*_heads(records), "for", "why"), rows)


def why_open(state: State, record: ActionRecord, now: float) -> str:
    """Why an action has not ended, in one line."""
    if record.state in UNSENT:
        why = why_unsent(state, record, now)[0].message
        return f"held: {why}" if record.action.id in state.ledger.held else why
    overdue = "overdue" if state.ledger.watchdog.overdue(record, now) else ""
    deadline = time_left(state, record, now) if record.state is APPLYING else ""
    return "; ".join(filter(None, [overdue, progress_note(record), deadline]))


def _heads(records: Sequence[ActionRecord]) -> tuple[str, ...]:
    about = "vm" if all(record.action.vm for record in records) else "vm/image"
    return "id", "plan", "operation", about, "host", CAUSE, "state"


def _time_format(record: ActionRecord, now: float) -> str:
    return "%H:%M:%S" if now - record.changed_at < 12 * 3600 else "%Y-%m-%d %H:%M"


def _action(record: ActionRecord) -> Row:
    action = record.action
    return (
        f"#{action.id}",
        str(record.plan),
        action.operation,
        Text(subject(action), "bold"),
        f"{action.source} -> {action.host}" if action.source else action.host,
        action.cause or "-",
        Text(record.state, STYLES.get(record.state, "")),
    )


def progress_note(record: ActionRecord) -> str:
    """The note on a sent action: a pending abort, the last fault, and the driver's progress."""
    abort = "abort asked" if record.aborting and record.state in UNSETTLED else ""
    detail = without_host(record.action, record.detail)
    return "; ".join(filter(None, [abort, detail, record.progress]))
