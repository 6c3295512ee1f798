"""Actions as a table of one line each, for reading and for `grep`."""

import datetime
from collections.abc import Iterable

from rich.text import Text

from vmplan.console.layout import Row, aligned
from vmplan.console.status_view import STYLES
from vmplan.plan.states import ActionRecord
from vmplan.state.explain import span

_ACTION = ("id", "plan", "operation", "vm", "host", "state")


def ended_actions(records: Iterable[ActionRecord]) -> list[Text]:
    rows = [
        (
            f"{datetime.datetime.fromtimestamp(record.changed_at):%m-%d %H:%M:%S}",
            *_action(record),
            span((record.sent_at or record.changed_at) - record.submitted_at),
            span(record.changed_at - record.sent_at) if record.sent_at else "-",
            record.detail,
        )
        for record in records
    ]
    return _table(("ended", *_ACTION, "waited", "took", "detail"), rows)


def open_actions(records: Iterable[tuple[ActionRecord, str]], now: float) -> list[Text]:
    rows = [(*_action(record), span(now - record.changed_at), why) for record, why in records]
    return _table((*_ACTION, "for", "why"), rows)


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


def _table(heads: Iterable[str], rows: Iterable[Row]) -> list[Text]:
    return aligned([[Text(head, "bold") for head in heads], *rows])
