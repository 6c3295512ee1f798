"""Applications, queues and quotas as rows and plain data, and back."""

import json
from collections.abc import Mapping
from typing import Any

from vmplan.state.persistence.codec import decode
from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import Row
from vmplan.tenants.application import Application, ApplicationState
from vmplan.tenants.queues import Queue, Quota, Tree
from vmplan.tenants.record import ApplicationRecord, Placeholder

_PROGRESS = (
    *("detail", "deadline", "group", "tracked", "whole", "started", "removed"),
    *("gang_until", "replaced", "timed_out"),
)
"""The fields of an `ApplicationRecord` that are stored together, as one JSON object."""


def tree_text(tree: Tree) -> str:
    return dump({"queues": tree.given, "quotas": tree.quotas})


def queue_tree(stored: Mapping[str, Any]) -> Tree:
    return Tree(decode(stored["queues"], list[Queue]), decode(stored["quotas"], list[Quota]))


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
        application=decode(json.loads(description), Application),
        order=order,
        added_at=added_at,
        state=ApplicationState(state),
        placeholders={
            index: Placeholder(group, host, taker, tuple(map(tuple, taken)), in_place)
            for index, (group, host, taker, taken, in_place) in json.loads(placeholders)
        },
        **json.loads(progress),
    )
