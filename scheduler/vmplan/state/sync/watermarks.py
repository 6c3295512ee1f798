"""The start times of the newest inventories accepted, so that an older one cannot undo them.

An inventory that changed nothing counts too: it showed that the records were right at its time.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

SLACK = 1.0
"""Ages are inexact, so inventories that began this close together count in order of arrival."""


class Watermarks(NamedTuple):
    newest: float | None = None
    """When the newest inventory began."""
    behind: Mapping[str, float | None] = {}
    """For hosts that the newest inventory left out: when the last one to list their VMs began."""

    def supersedes(self, began_at: float, now: float, host: str | None = None) -> bool:
        """Whether a later inventory was accepted. With `host`, one that listed its VMs."""
        latest = self.newest if host is None else self.behind.get(host, self.newest)
        # A time in the future means only that the clock has been set back.
        return latest is not None and began_at + SLACK < latest <= now

    def has_listed(self, host: str, since: float) -> bool:
        """Whether an inventory that began at or after `since` has listed the host's VMs."""
        latest = self.behind.get(host, self.newest)
        return latest is not None and latest >= since

    def after(
        self, began_at: float, now: float, hosts: Iterable[str], listed: Container[str]
    ) -> "Watermarks":
        """The watermarks after one more inventory, which lists the VMs of the `listed` hosts."""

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
