"""The limits of queues, users and groups, as the simulated fleet keeps them.

Like the referee's, these books follow the actions alone and share no code with a scheduler. A VM
counts from the start of its deploy until it is gone, which is never longer than a scheduler's
books must count it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import attrs

from vmplan.cluster.vm import VM
from vmplan.formats.scenario import Scenario
from vmplan.simulation.clock import now
from vmplan.simulation.referee import thousandths
from vmplan.tenants.application import Application


@attrs.define
class Stay:
    """A spell in which an application's VM held its resources."""

    vm: VM
    start: float
    end: float | None = None


@attrs.define
class _Allowance:
    name: str
    resources: Mapping[str, float]
    applications: int
    used: Counter[str] = attrs.Factory(Counter)
    vms: Counter[str | None] = attrs.Factory(Counter)
    """Of each application that has any."""


class Allowances:
    def __init__(self, scenario: Scenario) -> None:
        self.stays: list[Stay] = []
        self._open: dict[str, Stay] = {}
        self._queues = {queue.name: queue for queue in scenario.queues}
        self._quotas = {(q.queue, q.user, q.group): q for q in scenario.quotas}
        shared: dict[str, _Allowance] = {}
        self._of: dict[str | None, list[_Allowance]] = {None: []}
        for application in scenario.applications:
            self._of[application.id] = [
                shared.setdefault(each.name, each) for each in self._binding(application)
            ]

    def objection(self, vm: VM) -> str | None:
        """Why a VM may not be deployed now."""
        for each in self._of[vm.application]:
            if vm.application not in each.vms and 0 < each.applications <= len(each.vms):
                return f"{each.name} is at its limit of applications"
            for name, most in each.resources.items():
                need = thousandths(vm.resources.get(name, 0))
                if need and each.used[name] + need > thousandths(most):
                    return f"{each.name} would pass its limit of {name}"
        return None

    def take(self, vm: VM, start: float) -> None:
        if vm.application is not None:
            self._open[vm.id] = Stay(vm, start)
            self.stays.append(self._open[vm.id])
            self._count(vm, +1)

    def give_back(self, vm: VM) -> None:
        if vm.application is not None:
            self._open.pop(vm.id).end = now()
            self._count(vm, -1)

    def _count(self, vm: VM, sign: int) -> None:
        for each in self._of[vm.application]:
            for name in each.resources:
                each.used[name] += sign * thousandths(vm.resources.get(name, 0))
            each.vms[vm.application] += sign
            if not each.vms[vm.application]:
                del each.vms[vm.application]

    def _binding(self, application: Application) -> Iterator[_Allowance]:
        parts = application.queue.split(".")
        path = [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)] + ["root"]
        quotas, user, group = self._quotas, application.user, self._group(application, path)
        for level in path:
            if queue := self._queues.get(level):
                yield _Allowance(f"queue {level}", queue.maximum, queue.applications)
            if user and (quota := quotas.get((level, user, None), quotas.get((level, "*", None)))):
                yield _Allowance(f"user {user!r} in {level}", quota.resources, quota.applications)
            if group and (quota := quotas.get((level, None, group))):
                yield _Allowance(f"group {group!r} in {level}", quota.resources, quota.applications)

    def _group(self, application: Application, path: list[str]) -> str | None:
        """The one that it is charged to: its first with a quota, or else the pool, leaf first."""
        for level in path:
            limited = [group for queue, _, group in self._quotas if queue == level and group]
            own = [group for group in limited if group in application.groups]
            if own or "*" in limited:
                return own[0] if own else "*"
        return None
