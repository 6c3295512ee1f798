"""An application as users describe it, and its states. `TRANSITIONS` holds every change."""

from collections.abc import Collection
from typing import Annotated

import attrs

from vmplan import fields
from vmplan.cluster.hardware import CellCount
from vmplan.cluster.resources import Resources
from vmplan.cluster.vm import RequiredLabels, Size
from vmplan.errors import InputError, at
from vmplan.fields import Label, NonNegativeInt, PositiveFloat, PositiveInt
from vmplan.tenants.queues import DEFAULT_QUEUE, EVERYONE, QueueName
from vmplan.values import StateEnum

MAX_GANG = 1_000


@attrs.frozen(field_transformer=fields.checked("task group {self.name}"))
class TaskGroup:
    """The members of a gang that have the same size and host requirements.

    A VM joins it by giving its name as `task_group`.
    """

    name: Annotated[str, Label("a task group's name")]
    """Unique within its gang."""
    count: PositiveInt
    """How many members it has."""
    resources: Size = attrs.field(hash=False)
    """The size of each member."""
    cluster: str | None = attrs.field(default=None, kw_only=True)
    """The only cluster in which its room is reserved. None is any."""
    requires: RequiredLabels | None = attrs.field(default=None, kw_only=True, hash=False)
    """The labels that its hosts must have, as in `VM.requires`."""
    per_host: PositiveInt | None = attrs.field(default=None, kw_only=True)
    """The most placeholders of this task group on one host. None is any number."""
    cells: CellCount | None = attrs.field(default=None, kw_only=True)
    """The number of NUMA cells over which each member is split. None binds it to no cell."""


@attrs.frozen(kw_only=True, field_transformer=fields.checked("gang"))
class Gang:
    """Room that must all be reserved for an application before any of its VMs starts.

    Give `count`, `resources` and any `cells` if its members have one size, or else `task_groups`.
    """

    count: NonNegativeInt = 0
    """How many members it has, if they all have one size."""
    resources: Resources = attrs.field(factory=dict, hash=False)
    """The size of each member."""
    cells: CellCount | None = None
    """The number of NUMA cells over which each member is split. None binds it to no cell."""
    task_groups: Collection[TaskGroup] = ()
    """Its members by size, in place of `count`, `resources` and `cells`."""
    timeout: PositiveFloat = 900
    """Seconds from the application's submission until the gang must have all its room."""
    hard: bool = False
    """At the timeout, a hard gang fails its application. A soft one lets the VMs start singly."""

    def __attrs_post_init__(self) -> None:
        with at("gang"):
            if bool(self.task_groups) == bool(self.count or self.resources or self.cells):
                raise InputError("give either count and resources, or task_groups")
            groups = task_groups(self)
            if len(groups) < len(self.task_groups):
                raise InputError("task_groups has a name twice")
            if (size := sum(group.count for group in groups.values())) > MAX_GANG:
                raise InputError(f"it has {size:,} members; the limit is {MAX_GANG:,}")


def task_groups(gang: Gang | None) -> dict[str, TaskGroup]:
    if gang is None:
        return {}
    groups = gang.task_groups or [
        TaskGroup("members", gang.count, gang.resources, cells=gang.cells)
    ]
    return {group.name: group for group in groups}


@attrs.frozen(field_transformer=fields.checked("application {self.id}"))
class Application:
    """A set of VMs with one owner and one queue, to which quotas and queue limits apply.

    Add it with `Controller.add_application`. A VM joins it by giving its ID as `application`.
    """

    id: Annotated[str, Label("an application's id")]
    """Unique among the applications that have not finished."""
    user: str | None = attrs.field(default=None, kw_only=True)
    """The user whose quotas apply to it."""
    groups: Collection[str] = attrs.field(default=(), kw_only=True)
    """The groups that its user belongs to. It is charged to the first that has a quota."""
    queue: QueueName = attrs.field(default=DEFAULT_QUEUE, kw_only=True)
    """The leaf queue that it is in."""
    gang: Gang | None = attrs.field(default=None, kw_only=True)
    """Room to reserve before any of its VMs starts. None lets each VM start by itself."""

    def __attrs_post_init__(self) -> None:
        if EVERYONE in (self.user, *self.groups):
            raise InputError(
                f"application {self.id}: {EVERYONE} stands for everyone, and only in a quota"
            )


class ApplicationState(StateEnum):
    """Where an application is in its life."""

    NEW = "new"
    """It has been added, and no VM has been requested."""
    ACCEPTED = "accepted"
    """Its VMs or its gang wait for room."""
    RUNNING = "running"
    """One of its VMs has got a host, or its whole gang has room."""
    COMPLETING = "completing"
    """It has no VMs left, and waits 30 seconds for another request."""
    COMPLETED = "completed"
    """It has finished, and accepts no more VMs."""
    RESUMING = "resuming"
    """Its soft gang has timed out. It is accepted again at once, and its VMs start singly."""
    FAILING = "failing"
    """Its hard gang has timed out. It fails at once."""
    FAILED = "failed"
    """It has finished without its gang's room, and its VMs are parked."""
    EXPIRED = "expired"
    """It is forgotten. Only events show this state."""


NEW, ACCEPTED, RUNNING, COMPLETING, COMPLETED, RESUMING, FAILING, FAILED, EXPIRED = ApplicationState

TRANSITIONS: dict[tuple[ApplicationState, ApplicationState], str] = {
    (NEW, ACCEPTED): "its first request, or it has a gang",
    (NEW, COMPLETING): "it is removed",
    (ACCEPTED, RUNNING): "its first VM has a host, or its whole gang has room",
    (ACCEPTED, COMPLETING): "it has no VMs left",
    (RUNNING, COMPLETING): "it has no VMs left",
    (COMPLETING, RUNNING): "a new request",
    (COMPLETING, COMPLETED): "30 s have passed, or it is removed",
    (ACCEPTED, RESUMING): "its soft gang timed out",
    (RESUMING, ACCEPTED): "its placeholders are gone",
    (ACCEPTED, FAILING): "its hard gang timed out",
    (RUNNING, FAILING): "its hard gang lost a host before any VM started, and timed out",
    (FAILING, FAILED): "its placeholders are gone",
    (COMPLETED, EXPIRED): "3 days have passed, or it is removed",
    (FAILED, EXPIRED): "3 days have passed, or it is removed",
}

FINISHED = frozenset({COMPLETED, FAILED})
