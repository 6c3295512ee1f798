"""A known application, and its gang's placeholders.

A placeholder is a claim in our own books, and needs no driver. While a VM is being swapped in for
it, the two together count as the placeholder did. The difference frees when the VM is confirmed.
"""

from collections import Counter
from typing import NamedTuple

import attrs

from vmplan.cluster.record import VMRecord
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
class ApplicationRecord:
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
    """Whether its VMs may start: its gang has room, has begun to start, or is given up."""
    started: bool = False
    """Whether a VM of it has been confirmed on a host."""
    removed: bool = False
    gang_until: float | None = None
    placeholders: dict[int, Placeholder] = attrs.Factory(dict)
    replaced: int = 0
    timed_out: int = 0

    # The rest is not stored: it follows from the VMs and the placeholders.
    accounts: tuple[Account, ...] = ()
    vms: set[str] = attrs.Factory(set)
    waiting: set[str] = attrs.Factory(set)
    placed: int = 0
    held: int = 0
    """How many of its placeholders have a host."""
    wanted: int = 0
    """How many wait for one."""
    takers: dict[str, int] = attrs.Factory(dict)
    """The VMs that are being swapped in, with their placeholders."""
    task_groups: dict[str, TaskGroup] = attrs.Factory(
        lambda self: task_groups(self.application.gang), takes_self=True
    )

    @property
    def holds(self) -> bool:
        return bool(self.placed or self.held)

    @property
    def pends(self) -> bool:
        return bool(self.waiting or self.wanted)

    def size(self, task_group: str) -> Shape:
        return shape_of(self.task_groups[task_group].resources)

    def task_group_for(self, record: VMRecord) -> str | None:
        """The task group whose placeholders a VM can take: its own, unless it is larger."""
        group = task_group_of(record.vm, self.task_groups)
        return None if group is None or exceeds(record.shape, self.size(group)) else group

    def placeholder_for(self, record: VMRecord, host: str) -> int | None:
        """The placeholder that a VM is taking, or else the nearest that it could take."""
        if record.vm.id in self.takers or len(self.takers) == len(self.placeholders):
            return self.takers.get(record.vm.id)
        group = self.task_group_for(record)
        free = {
            p.host: index
            for index, p in self.placeholders.items()
            if p.taker is None and p.task_group == group
        }
        return free.get(host, next((free[h] for h in free if h is not None), free.get(None)))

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
