"""The open fence actions, and how continuously this owner has received inventories.

`state/failover.py` decides from these. None of it is stored, so a new owner starts afresh.
"""

import math

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.wakeups import Timer
from vmplan.plan.states import APPLYING, DONE, FINAL, LIVE, UNSETTLED, ActionRecord, ActionState


class Fences:
    def __init__(self, inventory: Inventory) -> None:
        self.open: dict[str, dict[int, ActionState]] = {}
        """The state of each open fence, by its host and then by its ID, oldest first."""
        self.results: list[tuple[ActionState | None, ActionRecord]] = []
        """The fences that have just ended or left APPLYING, each with its previous state."""
        self.started_at = -math.inf
        """When this owner loaded its state."""
        self.heard_at = -math.inf
        """When the newest inventory since then began."""
        self.watched_from = math.inf
        """The time since which inventories have come without a gap."""
        self._inventory = inventory

    def review_soon(self) -> None:
        """Have `failover.review` run before the next dispatch."""
        self._inventory.wakeups.set_timer(Timer.FAILOVER, "", -math.inf)

    def index(self, record: ActionRecord) -> None:
        """Update `open` for a fence. While a fence may take effect, its host gets no actions."""
        action, host = record.action, record.action.host
        states = self.open.setdefault(host, {})
        states[action.id] = record.state
        if record.state in FINAL:
            del states[action.id]
        if not states:
            del self.open[host]
        if record.state is not DONE:  # After DONE, `take_results` marks the host once it is fenced.
            self.mark(host)

    def mark(self, host: str) -> None:
        """Set a host's `fencing` status: whether a fence may still take effect."""
        states = self.open.get(host, {}).values()
        self._inventory.set_status(host, fencing=not UNSETTLED.isdisjoint(states))

    def observe(self, old: ActionState | None, record: ActionRecord) -> None:
        """Follow one change of a fence's state."""
        self.index(record)
        if record.state not in LIVE or old is APPLYING:
            self.results.append((old, record))
        self.review_soon()
