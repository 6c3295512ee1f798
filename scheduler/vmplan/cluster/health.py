"""Telling a broken host from broken VMs.

A failure alone proves nothing against a host, or thirty corrupt images would disable a cloud. It
counts as a strike only once the same VM has succeeded elsewhere, and any success on the host wipes
its record. Until then a host that keeps failing is merely the last choice.
"""

from collections.abc import Iterator

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import VMRecord
from vmplan.cluster.standing import Standing
from vmplan.cluster.tuning import Tuning
from vmplan.plan.deadlines import Deadlines

_IMAGES = 64
_MOST_DOUBLINGS = 6


def suspect(standing: Standing, tuning: Tuning, now: float) -> bool:
    return standing.failures >= tuning.strikes and now < standing.failed_at + tuning.rest


class Health:
    def __init__(self, inventory: Inventory, tuning: Tuning) -> None:
        self._inventory = inventory
        self._tuning = tuning
        self.rests: Deadlines[str] = Deadlines()
        """When each host that is set aside is tried again."""

    def failed(self, host: str, error: str, now: float) -> None:
        standing = self._inventory.hosts[host].standing
        if not standing.resting_until:
            self._inventory.restand(
                host, failures=standing.failures + 1, failed_at=now, error=error
            )

    def succeeded(self, record: VMRecord, host: str, now: float) -> Iterator[str]:
        """Note a VM's arrival. Yields the hosts that this sets aside."""
        inventory, image = self._inventory, record.vm.image
        book = inventory.hosts[host]
        if book.standing.failures and not book.standing.resting_until:
            inventory.restand(host, failures=0, failed_at=0, error="", strikes=0, rests=0)
        if image and image not in book.host.images and image not in book.standing.fetched:
            inventory.restand(host, fetched=(*book.standing.fetched, image)[-_IMAGES:])
        for other in dict.fromkeys(record.failed_on):
            if other in inventory.failing and self._strike(other, now):
                yield other

    def wake(self, now: float) -> None:
        """Put on trial the hosts whose rest is over: one more strike sets them aside again."""
        for host in self.rests.due(now):
            if host in self._inventory.hosts:
                self._inventory.restand(host, resting_until=0, failed_at=0)

    def pardon(self, host: str) -> None:
        self.rests.clear(host)
        self._inventory.restand(host, failures=0, error="", strikes=0, rests=0, resting_until=0)

    def _strike(self, host: str, now: float) -> bool:
        standing = self._inventory.hosts[host].standing
        # On trial, only a failure since its rest counts.
        if standing.resting_until or (standing.rests and not standing.failed_at):
            return False
        # A VM avoids a host that has refused it even where the driver did not blame that host.
        if standing.strikes >= standing.failures:
            return False
        self._inventory.restand(host, strikes=standing.strikes + 1)
        if standing.strikes + 1 < self._tuning.strikes:
            return False
        until = now + self._tuning.rest * 2 ** min(standing.rests, _MOST_DOUBLINGS)
        self._inventory.restand(host, rests=standing.rests + 1, resting_until=until)
        self.rests.set(host, until)
        return True
