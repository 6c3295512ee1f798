"""What failed actions have shown about where oned will let each VM go, for the next plan."""

from collections.abc import Collection
from typing import NamedTuple

import anyio

from vmplan import values
from vmplan.drivers.opennebula.model.records import OneVM

_LIST_LASTS = 600.0
_REFUSAL_LASTS = 90.0
"""Longer than the controller's backoff as shipped, so that the next try goes elsewhere."""


class Lesson(NamedTuple):
    hosts: tuple[str, ...]
    why: str
    home: int | None
    until: float


class Lessons:
    def __init__(self) -> None:
        self._lessons: dict[int, Lesson] = {}
        self.misled: set[int] = set()
        """The VMs whose plan failed only for want of oned's list. They need not back off."""

    def of(self, vm: OneVM) -> Lesson | None:
        """None if the VM has moved since, or that was long ago."""
        lesson = self._lessons.get(vm.id)
        if lesson is None or lesson.home != vm.host or lesson.until < anyio.current_time():
            return None
        return lesson

    def listed(self, vm: OneVM, hosts: tuple[str, ...], why: str = "") -> None:
        """oned allows it these hosts, and the plan has failed for not knowing that."""
        why = why or f"oned allows it only on {values.some(hosts)}"
        self._learn(vm, hosts, why, _LIST_LASTS)
        self.misled.add(vm.id)

    def unlisted(self, vm: OneVM, why: str) -> None:
        """oned gave no host to migrate it to."""
        if vm.resident:
            self._learn(vm, (), why, _REFUSAL_LASTS)

    def over_quota(self, vm: OneVM, others: Collection[str], why: str) -> None:
        """oned refused it in one cluster. Its hosts in other clusters go first, each once."""
        last = self.of(vm)
        untried = set(others).intersection(last.hosts if last else others)
        if untried:
            self._learn(vm, tuple(sorted(untried)), why, _REFUSAL_LASTS)
        else:
            self._lessons.pop(vm.id, None)

    def _learn(self, vm: OneVM, hosts: tuple[str, ...], why: str, lasts: float) -> None:
        now = anyio.current_time()
        self._lessons = {other: old for other, old in self._lessons.items() if old.until >= now}
        self._lessons[vm.id] = Lesson(hosts, why, vm.host, now + lasts)
