"""Tells a broken host from broken VMs.

A failure alone proves nothing against a host, or thirty corrupt images would disable a cloud. A
failure counts as a *strike* only once the same VM has succeeded elsewhere. After enough strikes the
host takes no VMs for a while, its *rest*, and shows as "set aside". Any success on it clears its
strikes. A host that keeps failing without strikes is merely the last choice.
"""

from collections.abc import Iterator

from vmplan.backoff import backoff
from vmplan.cluster.host_status import HostStatus
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import VMRecord
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.wakeups import Timer

_MAX_REST_FACTOR = 64


def suspect(status: HostStatus, tuning: Tuning, now: float) -> bool:
    """Whether a host has failed so often lately that it is the last choice."""
    return status.failures >= tuning.strikes and now < status.failed_at + tuning.rest


class Health:
    def __init__(self, inventory: Inventory, tuning: Tuning) -> None:
        self._inventory = inventory
        self._tuning = tuning

    def failed(self, host: str, error: str, now: float) -> None:
        status = self._inventory.hosts[host].status
        if not status.resting_until:
            self._inventory.set_status(
                host, failures=status.failures + 1, failed_at=now, error=error
            )

    def succeeded(self, record: VMRecord, host: str, now: float) -> Iterator[str]:
        """Record that a VM has arrived on a host. Yields the hosts whose rest this starts."""
        inventory = self._inventory
        book = inventory.hosts[host]
        if book.status.failures and not book.status.resting_until:
            inventory.set_status(host, failures=0, failed_at=0, error="", strikes=0, rests=0)
        for other in dict.fromkeys(record.failed_on):
            if other in inventory.failing and self._strike(other, now):
                yield other

    def end_rest(self, host: str) -> None:
        """Let a host take VMs again, on probation: one more strike starts another rest."""
        if host in self._inventory.hosts:
            self._inventory.set_status(host, resting_until=0, failed_at=0)

    def clear_failures(self, host: str) -> None:
        """Forget a host's failures, and end its rest."""
        self._inventory.wakeups.clear_timer(Timer.HOST_REST, host)
        self._inventory.set_status(host, failures=0, error="", strikes=0, rests=0, resting_until=0)

    def _strike(self, host: str, now: float) -> bool:
        """Count a failure as the host's own fault. Returns whether that starts a rest."""
        status = self._inventory.hosts[host].status
        # After a rest, only a new failure counts.
        if status.resting_until or (status.rests and not status.failed_at):
            return False
        # `failed_on` also lists hosts that the driver did not blame. Those get no strike.
        if status.strikes >= status.failures:
            return False
        self._inventory.set_status(host, strikes=status.strikes + 1)
        if status.strikes + 1 < self._tuning.strikes:
            return False
        rest = self._tuning.rest
        until = now + backoff(status.rests, first=rest, longest=rest * _MAX_REST_FACTOR)
        self._inventory.set_status(host, rests=status.rests + 1, resting_until=until)
        self._inventory.wakeups.set_timer(Timer.HOST_REST, host, until)
        return True
