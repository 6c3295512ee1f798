"""What brings a cycle forward: freed room, an eased rule, the end of a backoff, a stuck host."""

import attrs

from vmplan.cluster.health import suspect
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.record import Errand
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.wakeups import Cadence
from vmplan.plan.action import Action
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Scope
from vmplan.plan.states import LIVE
from vmplan.state.stalls import Stalls, stalls
from vmplan.tenants.books import Tenants

_REVIEW_DELAY = 1.0
"""How long a VM that may break a rule can wait for a cycle to look at it."""
_PACKING_PATIENCE = 6
"""How much longer a packed host may be stuck, since a deploy that leaves it may open another."""


@attrs.define
class Triggers:
    cadence: Cadence
    ledger: Ledger
    inventory: Inventory
    lifecycle: Lifecycle
    tenants: Tenants
    tuning: Tuning
    packs: bool
    _openings: int = attrs.field(default=0, init=False)
    _stuck: set[str] = attrs.field(factory=set, init=False)

    def take_note(self, now: float) -> None:
        """Bring a cycle forward if something has happened that it could make use of."""
        inventory, cadence = self.inventory, self.cadence
        retries = bool(list(self.lifecycle.retries.due(now)))
        if retries or inventory.openings != self._openings:
            self._openings, cadence.stirred = inventory.openings, True
            waited = len(inventory.waiting) > len(inventory.unseen) or self.tenants.wants_room
            cadence.urgent |= waited or self.evacuating or (retries and bool(inventory.waiting))
        if inventory.to_recheck or (cadence.stirred and inventory.in_breach):
            cadence.by(now + _REVIEW_DELAY)

    def stalls(self, now: float) -> Stalls:
        factor = _PACKING_PATIENCE if self.packs else 1
        return stalls(self.ledger, self.tuning.stuck_after * factor, now)

    def stuck_deploys(self, now: float) -> list[Action]:
        """The deploys that we placed, and that wait for a host that is stuck or keeps failing."""
        books, tuning = self.inventory.hosts, self.tuning
        failing = {h for h in self.inventory.failing if suspect(books[h].status, tuning, now)}
        return [
            action
            for host in sorted(failing.union(self.stalls(now).hosts))
            for action in self.ledger.dispatcher.queued(books[host].host.cluster, host)
            if self.inventory.vms[action.vm].errand is Errand.PLACE
            and not self.ledger.records[action.id].sends
        ]

    @property
    def evacuating(self) -> bool:
        """Whether a drained host still has VMs."""
        return any(self.inventory.hosts[host].residents for host in self.inventory.draining)

    def watch_slots(self, now: float) -> None:
        """Start a cycle when a host gets stuck, or a slot comes free while one is."""
        ledger = self.ledger
        stuck: set[str] = set()
        if any(cap.wanted and cap.admits(0) for cap in ledger.caps.clusters) and not ledger.paused:
            found = self.stalls(now)
            stuck = {host for host in found.hosts if ledger.caps.get(Scope.HOST, host).wanted}
            self.cadence.by(found.next_at)
        if stuck - self._stuck or (stuck and any(r.state not in LIVE for r in ledger.journal)):
            self.cadence.urgent = True
        self._stuck = stuck
