"""The order of dispatch among tenants, so that one's burst does not hold up another's VM.

Each user of each queue has a line of READY actions, and the lines take turns. An action's turn is
one after the last in its line, or the present round if its line is empty. Without applications
every turn is zero, and age alone decides.
"""

from collections import Counter

from vmplan.cluster.inventory import Inventory
from vmplan.plan.action import Action
from vmplan.tenants.books import Tenants

_Line = tuple[str, str | None] | None


class RoundRobin:
    def __init__(self, tenants: Tenants, inventory: Inventory) -> None:
        self._tenants = tenants
        self._inventory = inventory
        self._round = 0.0
        self._last: dict[_Line, float] = {}
        self._lengths: Counter[_Line] = Counter()
        self._lines: dict[int, _Line] = {}

    def take(self, action: Action) -> float:
        if not self._tenants.applications:
            return 0
        record = self._inventory.vms.get(action.vm)
        app = record and self._tenants.of(record.vm)
        line = (app.application.queue, app.application.user) if app else None
        self._lines[action.id] = line
        self._lengths[line] += 1
        self._last[line] = max(self._last.get(line, 0), self._round) + 1
        return self._last[line]

    def leave(self, action: Action, sent: bool) -> None:
        if action.id in self._lines:
            line = self._lines.pop(action.id)
            self._round += sent / len(self._lengths)
            self._lengths[line] -= 1
            if not self._lengths[line]:
                del self._lengths[line], self._last[line]
