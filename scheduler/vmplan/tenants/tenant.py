"""A known application, and its gang's placeholders.

A placeholder is a claim in our own books, and needs no driver. While a VM is being swapped in for
it, the two together count as the placeholder did. The difference frees when the VM is confirmed.
"""

from collections import Counter
from typing import NamedTuple

import attrs

from vmplan.cluster.resources import Shape, shape_of
from vmplan.cluster.vm import VM
from vmplan.tenants.accounts import Account, Charge
from vmplan.tenants.application import NEW, Application, ApplicationState, TaskGroup, task_groups


class Placeholder(NamedTuple):
    task_group: str
    host: str | None = None
    taker: str | None = None
    """The VM that is being swapped in for it."""
    taken: Shape = ()
    """That VM's size."""
    in_place: bool = False
    """Whether that VM starts on the placeholder's own host."""

    @property
    def idle(self) -> bool:
        return self.host is not None and self.taker is None

    @property
    def pending(self) -> bool:
        return self.host is None and self.taker is None


@attrs.define(eq=False, kw_only=True)
class Tenant:
    application: Application
    order: int
    added_at: float
    state: ApplicationState = NEW
    detail: str = ""
    deadline: float | None = None
    """When it leaves its state, if time alone ends that."""
    group: str | None = None
    """The group that it is charged to."""
    tracked: bool = False
    """Whether it counts as a running application against the limits."""
    whole: bool = True
    """Whether its VMs may start: its gang has had room, or is given up."""
    started: bool = False
    """Whether a VM of it has had a host."""
    removed: bool = False
    gang_until: float | None = None
    placeholders: dict[int, Placeholder] = attrs.Factory(dict)
    replaced: int = 0
    timed_out: int = 0

    # The rest is not stored: it follows from the VMs.
    accounts: tuple[Account, ...] = ()
    vms: set[str] = attrs.Factory(set)
    waiting: set[str] = attrs.Factory(set)
    placed: int = 0
    task_groups: dict[str, TaskGroup] = attrs.Factory(
        lambda self: task_groups(self.application.gang), takes_self=True
    )

    @property
    def holds(self) -> bool:
        return bool(self.placed) or any(p.host for p in self.placeholders.values())

    @property
    def pends(self) -> bool:
        return bool(self.waiting) or any(p.pending for p in self.placeholders.values())

    def size(self, task_group: str) -> Shape:
        return shape_of(self.task_groups[task_group].resources)

    def charge(self, placeholder: Placeholder) -> tuple[Charge, Shape]:
        """What a placeholder counts for in the accounts, and on its host."""
        size = self.size(placeholder.task_group)
        if placeholder.host is None:
            return Charge(pending=size * placeholder.pending), ()
        rest = tuple((Counter(dict(size)) - Counter(dict(placeholder.taken))).items())
        return Charge(assumed=rest), rest if placeholder.in_place else size


def task_group_of(vm: VM, groups: dict[str, TaskGroup]) -> str | None:
    """A VM need not name its task group if the gang has only one."""
    return vm.task_group or (next(iter(groups)) if len(groups) == 1 else None)


def exceeds(shape: Shape, size: Shape) -> bool:
    room = dict(size)
    return any(units > room.get(name, 0) for name, units in shape)
