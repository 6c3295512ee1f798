"""Applications, queues and quotas as rows and plain data, and back."""

import json
from collections.abc import Mapping
from typing import Any

from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import Row
from vmplan.tenants.application import Application, ApplicationState, Gang, TaskGroup
from vmplan.tenants.queues import Queue, Quota, Tree
from vmplan.tenants.record import ApplicationRecord, Placeholder

_PROGRESS = (
    *("detail", "deadline", "group", "tracked", "whole", "started", "removed"),
    *("gang_until", "replaced", "timed_out"),
)


def application_from(fields: Mapping[str, Any]) -> Application:
    if gang := fields.get("gang"):
        groups = [TaskGroup(**group) for group in gang.get("task_groups", ())]
        fields = {**fields, "gang": Gang(**{**gang, "task_groups": groups})}
    return Application(**fields)


def tree_text(tree: Tree) -> str:
    return dump({"queues": tree.given, "quotas": tree.quotas})


def tree_from(data: Mapping[str, Any]) -> Tree:
    return Tree([Queue(**q) for q in data["queues"]], [Quota(**q) for q in data["quotas"]])


def application_row(app: ApplicationRecord) -> Row:
    return (
        app.application.id,
        dump(app.application),
        app.order,
        app.added_at,
        str(app.state),
        dump({name: getattr(app, name) for name in _PROGRESS}),
        dump(list(app.placeholders.items())),
    )


def application_record(row: Row) -> ApplicationRecord:
    _, description, order, added_at, state, progress, placeholders = row
    return ApplicationRecord(
        application=application_from(json.loads(description)),
        order=order,
        added_at=added_at,
        state=ApplicationState(state),
        placeholders={
            index: Placeholder(group, host, taker, tuple(map(tuple, taken)), in_place)
            for index, (group, host, taker, taken, in_place) in json.loads(placeholders)
        },
        **json.loads(progress),
    )
