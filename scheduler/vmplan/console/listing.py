"""Actions as a table of one line each, for reading and for `grep`."""

import datetime
from collections.abc import Iterable

from rich.text import Text

from vmplan.console.layout import Row, table
from vmplan.console.status_view import STYLES
from vmplan.plan.states import ActionRecord
from vmplan.values import span

_ACTION = ("id", "plan", "operation", "vm", "host", "state")


def ended_actions(records: Iterable[ActionRecord], now: float) -> list[Row]:
    rows = [
        (
            f"{datetime.datetime.fromtimestamp(record.changed_at):{_time_format(record, now)}}",
            *_action(record),
            span(record.changed_at - record.sent_at) if record.sent_at else "-",
            record.detail,
        )
        for record in records
    ]
    return table(("ended", *_ACTION, "took", "detail"), rows)


def open_actions(records: Iterable[tuple[ActionRecord, str]], now: float) -> list[Row]:
    rows = [(*_action(record), span(now - record.changed_at), why) for record, why in records]
    return table((*_ACTION, "for", "why"), rows)


def _time_format(record: ActionRecord, now: float) -> str:
    return "%H:%M:%S" if now - record.changed_at < 12 * 3600 else "%Y-%m-%d %H:%M"


def _action(record: ActionRecord) -> Row:
    action = record.action
    return (
        f"#{action.id}",
        str(record.plan),
        action.operation,
        Text(action.vm, "bold"),
        f"{action.source} -> {action.host}" if action.source else action.host,
        Text(record.state, STYLES.get(record.state, "")),
    )
