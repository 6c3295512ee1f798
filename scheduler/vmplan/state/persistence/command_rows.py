"""The rows of the commands table, as far as they can be read without knowing the commands."""

import json
from typing import Any

from vmplan import values
from vmplan.errors import InputError
from vmplan.state.persistence.tables import Row

WITHDRAW = "withdraw"
"""The kind of the command that withdraws all the commands queued before it."""


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        return values.instance(json.loads(text), dict, "they")
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the command's arguments cannot be read: {error}") from None


def count_withdrawn(pending: list[Row]) -> int:
    """How many of the pending commands, from the first on, are withdrawn by a later one."""
    return max((index for index, row in enumerate(pending) if row[1] == WITHDRAW), default=0)


def summaries(pending: list[Row]) -> list[str]:
    """The commands that are going to run, each in a few words."""
    to_run = pending[count_withdrawn(pending) :]
    return [_summary(kind, text) for _, kind, text, *_ in to_run if kind != WITHDRAW]


def _summary(kind: str, text: str) -> str:
    try:
        arguments = parse_arguments(text)
    except InputError:
        arguments = {}
    words = [kind]
    for key, value in arguments.items():
        if isinstance(value, list):
            words.append(f"({len(value)} {key})")
        elif value not in (None, False):
            words.append(str(value))
    return values.remark(" ".join(words))
