"""Events in plain words, one line each."""

from typing import assert_never

from vmplan import values
from vmplan.cluster.resources import describe, shape_of
from vmplan.plan.action import route, subject, verb
from vmplan.state.queries.events import Event, in_words

_CHANGES_SIZE = "request", "adopt", "resize", "facts", "update"
"""The reasons of the events that say how large their VM is."""


def event_cells(event: Event) -> tuple[str, str, str, str]:
    """An event's kind, subject, state and details, as printable text."""
    name, where = "", ""
    state, why, detail = in_words(event)
    match event.kind:
        case "action":
            assert event.action is not None
            action = event.action
            name = subject(action)
            where = f"#{action.id} {verb(action)} {route(action)}"
        case "vm":
            name = event.vm or ""
            where = f"on {event.host}" if event.host and event.state != "gone" else ""
            if why in _CHANGES_SIZE and event.resources:
                where += f" with {describe(shape_of(event.resources))}"
        case "host" | "drain":
            name, where = event.host or "", f"for {event.vm}" if event.vm else ""
        case "plan":
            name = str(event.plan)
        case "application":
            name = event.application or ""
        case _:
            assert_never(event.kind)
    rest = f"{where.strip()} ({why})" if where and why else where or why
    rest = ": ".join(filter(None, [rest, detail]))
    return event.kind, values.printable(name), state, values.printable(rest)
