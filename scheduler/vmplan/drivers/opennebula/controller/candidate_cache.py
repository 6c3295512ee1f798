"""Caches what failed actions revealed about the hosts that oned allows a VM, for the next plan."""

from collections.abc import Collection
from typing import NamedTuple

import anyio

from vmplan import values
from vmplan.drivers.opennebula.model.records import OneVM

_CANDIDATES_TTL = 600.0
_REFUSAL_TTL = 90.0
"""Seconds. It exceeds the controller's default backoff, so that the next try goes elsewhere."""


class CachedCandidates(NamedTuple):
    hosts: tuple[str, ...]
    why: str
    source: int | None
    until: float


class CandidateCache:
    def __init__(self) -> None:
        self._entries: dict[int, CachedCandidates] = {}
        self.retry_now: set[int] = set()
        """VMs whose action failed only because their candidates were unknown. They skip backoff."""

    def get(self, vm: OneVM) -> CachedCandidates | None:
        """The VM's entry, unless it has expired or the VM has changed host since."""
        entry = self._entries.get(vm.id)
        if entry is None or entry.source != vm.host or entry.until < anyio.current_time():
            return None
        return entry

    def put(self, vm: OneVM, hosts: tuple[str, ...], why: str = "") -> None:
        """Cache the VM's candidates, after an action failed because its target was not one."""
        why = why or f"oned allows it only on {values.some(hosts)}"
        self._put(vm, hosts, why, _CANDIDATES_TTL)
        self.retry_now.add(vm.id)

    def put_none(self, vm: OneVM, why: str) -> None:
        """Cache that oned gave no host to migrate the VM to."""
        if vm.resident:
            self._put(vm, (), why, _REFUSAL_TTL)

    def over_quota(self, vm: OneVM, others: Collection[str], why: str) -> None:
        """After a quota refusal, prefer the hosts in other clusters that are still untried."""
        last = self.get(vm)
        untried = set(others).intersection(last.hosts if last else others)
        if untried:
            self._put(vm, tuple(sorted(untried)), why, _REFUSAL_TTL)
        else:
            self._entries.pop(vm.id, None)

    def _put(self, vm: OneVM, hosts: tuple[str, ...], why: str, ttl: float) -> None:
        now = anyio.current_time()
        self._entries = {other: old for other, old in self._entries.items() if old.until >= now}
        self._entries[vm.id] = CachedCandidates(hosts, why, vm.host, now + ttl)
