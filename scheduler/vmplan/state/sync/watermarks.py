"""How new the inventories were that have been taken in, so that an older one undoes none of them.

Even one that changed nothing has shown that the books were right at its time.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

SLACK = 1.0
"""An age is only so exact. Inventories that began within this many seconds count as they arrive."""


class Watermarks(NamedTuple):
    newest: float | None = None
    """When the newest inventory began."""
    behind: Mapping[str, float | None] = {}
    """For each host whose VMs that one did not list, when the newest began that did."""

    def supersedes(self, began_at: float, now: float, host: str | None = None) -> bool:
        """Whether an inventory that began later has been taken in, or has listed a host's VMs."""
        latest = self.newest if host is None else self.behind.get(host, self.newest)
        # A time in the future says only that the clock has been set back.
        return latest is not None and began_at + SLACK < latest <= now

    def has_listed(self, host: str, since: float) -> bool:
        """Whether an inventory that began no earlier than some time has listed a host's VMs."""
        latest = self.behind.get(host, self.newest)
        return latest is not None and latest >= since

    def after(
        self, began_at: float, now: float, hosts: Iterable[str], listed: Container[str]
    ) -> "Watermarks":
        """With one more inventory, which lists the VMs of some of the hosts."""

        def later(time: float | None) -> float:
            return time if time is not None and began_at < time <= now else began_at

        newest, behind = later(self.newest), {}
        for host in hosts:
            time = self.behind.get(host, self.newest)
            if host in listed:
                time = later(time)
            if time != newest:
                behind[host] = time
        return Watermarks(newest, behind)
