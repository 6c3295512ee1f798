"""Alerts: messages for the operator, from back ends or vmplan itself, shown in the status."""

import attrs

from vmplan import fields, values
from vmplan.state.commands.base import Command
from vmplan.state.state import State


def _text(text: str | None) -> str:
    return values.remark(text or "")


@attrs.frozen(field_transformer=fields.checked())
class Alert(Command[bool]):
    """Replace a source's alert. An empty text, or None, clears it. Returns whether it changed."""

    source: str
    text: str = attrs.field(converter=_text)

    def run(self, state: State, now: float) -> bool:
        changed = state.alerts.get(self.source, "") != self.text
        set_alert(state, self.source, self.text)
        return changed


def set_alert(state: State, source: str, text: str) -> None:
    """Set or clear an alert of vmplan's own. Unlike in `Alert`, the text is stored as it is."""
    state.alerts.pop(source, None)
    if text:
        state.alerts[source] = text
