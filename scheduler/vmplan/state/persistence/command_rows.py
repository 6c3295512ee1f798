"""The rows of the commands table, as far as they can be read without knowing the commands."""

import json
from typing import Any

from vmplan import values
from vmplan.errors import InputError
from vmplan.state.persistence.tables import Row

WITHDRAW = "withdraw"
"""The kind of the command that withdraws all the commands queued before it."""
LIFETIME = 600.0
"""Seconds for which a destructive command may wait. After that it may no longer be wanted."""
_EXPIRING = "release", "remove_application", "stop", "reboot", "fence", "decommission", "resolve"
"""The commands that expire. An abort does not: dropping it would let its action continue."""
_DISRUPTIVE = "terminate", "poweroff", "reboot", "fence"
"""The operations that make a plan expire."""


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        return values.instance(json.loads(text), dict, "they")
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the command's arguments cannot be read: {error}") from None


def count_withdrawn(pending: list[Row]) -> int:
    """How many of the pending commands, from the first on, are withdrawn by a later one."""
    return max((index for index, row in enumerate(pending) if row[1] == WITHDRAW), default=0)


def expires_at(row: Row) -> float | None:
    """When a command is dropped if no owner has taken it. None if it may run however late."""
    _, kind, text, queued_at, _ = row
    if kind == "apply":
        actions = _arguments(text).get("actions")
        listed = actions if isinstance(actions, list) else []
        expires = any(isinstance(a, dict) and a.get("operation") in _DISRUPTIVE for a in listed)
    else:
        expires = kind in _EXPIRING
    return float(queued_at) + LIFETIME if expires else None


def summaries(pending: list[Row], now: float) -> list[str]:
    """The commands that are going to run, each in a few words."""
    found = []
    for row in pending[count_withdrawn(pending) :]:
        if (end := expires_at(row)) is None:
            if row[1] != WITHDRAW:
                found.append(summary(row))
        elif now <= end:
            found.append(f"{summary(row)} (expires in {values.span(end - now)})")
    return found


def summary(row: Row) -> str:
    """A command in a few words. A nested value may hold users' data, so only its size is shown."""
    _, kind, text, *_ = row
    words = [kind]
    for key, value in _arguments(text).items():
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            words.append(("unset " if key == "unset" else "") + values.some(value))
        elif isinstance(value, list):
            words.append(f"({len(value)} {key})")
        elif value not in (None, False) and not isinstance(value, dict) and key != "data":
            words.append(str(value))
    return values.remark(" ".join(words))


def _arguments(text: str) -> dict[str, Any]:
    try:
        return parse_arguments(text)
    except InputError:
        return {}
