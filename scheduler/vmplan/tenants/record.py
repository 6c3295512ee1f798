"""The record of a known application, and its gang's placeholders.

A placeholder holds room on a host for one member of a gang. It exists only in vmplan's state, and
no driver sees it. One that finds no room may reserve a host.

While a VM starts in a placeholder's stead (a *swap*), the two together are charged the
placeholder's size. Any surplus comes free when the VM is confirmed.
"""

from typing import NamedTuple

import attrs

from vmplan.cluster.record import Expiry, VMRecord, VMState
from vmplan.cluster.resources import Shape, excess, shape_of
from vmplan.cluster.vm import VM
from vmplan.tenants.accounts import Account, Charge
from vmplan.tenants.application import NEW, Application, ApplicationState, TaskGroup, task_groups
from vmplan.values import MAX_NAME


class Placeholder(NamedTuple):
    task_group: str
    host: str | None = None
    taker: str | None = None
    """The VM that is being swapped in for this placeholder."""
    taken: Shape = ()
    """That VM's footprint."""
    in_place: bool = False
    """Whether that VM starts on the placeholder's own host."""
    reserved: str | None = None
    """While it has no host: the one on which the room that comes free is kept for it."""
    grown: Shape = ()
    """Its size, if it has grown for a member that is larger than its task group says."""
    parts: Shape = ()
    """The cells and devices that it holds on its host, or waits for on the reserved one."""

    @property
    def room(self) -> tuple[str | None, str | None, Shape, Shape]:
        """The fields that decide which room the placeholder keeps from other VMs."""
        return self.host, self.reserved, self.grown, self.parts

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
    """When the present state times out, if it does."""
    group: str | None = None
    """The user group that the application is charged to."""
    tracked: bool = False
    """Whether the application counts as running against the limits."""
    whole: bool = True
    """Whether its VMs may start: its gang has all its room, has begun, or has timed out."""
    started: bool = False
    """Whether any of its VMs has ever been confirmed on a host."""
    removed: bool = False
    gang_until: float | None = None
    placeholders: dict[int, Placeholder] = attrs.Factory(dict)
    replaced: int = 0
    timed_out: int = 0
    regrouped: bool = False
    """Whether its gang has run, has lost every host, and has got placeholders again."""
    reserved_limit: str = ""
    """This and the next three are the gang's reservation, as in a `VMRecord`."""
    reserved_until: float = 0
    reserved_lack: float = 0
    lapses: int = 0

    # The rest is not stored: it follows from the VMs and the placeholders.
    accounts: tuple[Account, ...] = ()
    vms: set[str] = attrs.Factory(set)
    waiting: set[str] = attrs.Factory(set)
    placed: int = 0
    """How many of its VMs have a host."""
    evicting: int = 0
    """How many of those are being preempted."""
    held: int = 0
    """How many of its placeholders have a host."""
    wanted: int = 0
    """How many of its placeholders wait for a host."""
    reserving: int = 0
    """How many of those have reserved one."""
    takers: dict[str, int] = attrs.Factory(dict)
    """The VMs that are being swapped in, each with the index of its placeholder."""
    task_groups: dict[str, TaskGroup] = attrs.Factory(
        lambda self: task_groups(self.application.gang), takes_self=True
    )

    @property
    def counts(self) -> dict[str, int]:
        """The number of members in each task group of its gang."""
        return {name: group.count for name, group in self.task_groups.items()}

    @property
    def holds_resources(self) -> bool:
        return bool(self.placed or self.held)

    @property
    def gang_waits(self) -> bool:
        """Whether its gang has placeholders, and is yet to start."""
        return bool(self.placeholders) and not (self.started or self.placed)

    @property
    def reserves(self) -> bool:
        return bool(self.reserving or self.reserved_limit)

    @property
    def expiry(self) -> Expiry:
        return Expiry(self.reserved_until, self.reserved_lack, self.lapses)

    def why_over_limit(self, shape: Shape) -> str:
        """Which limit keeps the application from taking more resources. Empty if none does."""
        for account in self.accounts:
            if why := account.why_over_limit(shape, not self.tracked):
                return why
        return ""

    def size(self, task_group: str) -> Shape:
        return shape_of(self.task_groups[task_group].resources)

    def size_of(self, placeholder: Placeholder) -> Shape:
        return placeholder.grown or self.size(placeholder.task_group)

    def room_of(self, placeholder: Placeholder) -> Shape:
        return self.size_of(placeholder) + placeholder.parts

    def stand_in(self, task_group: str) -> VMRecord:
        """A VM record to place for a placeholder. No other VM's rules match its odd ID."""
        group, name = self.task_groups[task_group], f"\N{EMPTY SET} {task_group}"[:MAX_NAME]
        vm = VM(
            name, group.resources, cluster=group.cluster, requires=group.requires, cells=group.cells
        )
        return VMRecord(vm, self.size(task_group), VMState.WAITING, None, self.added_at, 0)

    def task_group_for(self, record: VMRecord) -> str | None:
        """The task group whose placeholders a VM can take. None if the VM is too large for them."""
        group = task_group_of(record.vm, self.task_groups)
        return None if group is None or exceeds(record.shape, self.size(group)) else group

    def placeholder_for(self, record: VMRecord, host: str) -> int | None:
        """The index of the placeholder that a VM is taking, or else of the best free one.

        The best is on `host`, the next best on any other host, and the last choice has no host.
        """
        if record.vm.id in self.takers or len(self.takers) == len(self.placeholders):
            return self.takers.get(record.vm.id)
        group = self.task_group_for(record)
        free = {
            p.host: index
            for index, p in self.placeholders.items()
            if p.taker is None and p.task_group == group
        }
        if host in free:
            return free[host]
        return next((index for other, index in free.items() if other is not None), free.get(None))

    def charge(self, placeholder: Placeholder) -> tuple[Charge, Shape]:
        """What a placeholder is charged in the accounts, and the room that it holds on its host."""
        size = self.size_of(placeholder)
        if placeholder.host is None:
            return Charge(pending=size if placeholder.pending else ()), ()
        room = excess(self.room_of(placeholder), placeholder.taken if placeholder.in_place else ())
        return Charge(assumed=excess(size, placeholder.taken)), room


def urgency(record: VMRecord) -> tuple[int, int]:
    """Sorts waiting VMs by priority, highest first, and then by age."""
    return -record.vm.priority, record.order


def task_group_of(vm: VM, groups: dict[str, TaskGroup]) -> str | None:
    """A VM's task group. It need not name one if the gang has only one."""
    return vm.task_group or (next(iter(groups)) if len(groups) == 1 else None)


def exceeds(shape: Shape, size: Shape) -> bool:
    room = dict(size)
    return any(units > room.get(name, 0) for name, units in shape)
