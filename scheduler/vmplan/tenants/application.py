"""An application as users describe it, and its states. `TRANSITIONS` holds every change."""

from collections.abc import Collection, Mapping
from enum import StrEnum

import attrs

from vmplan import values
from vmplan.cluster.resources import checked
from vmplan.cluster.vm import MAX_RULES, VM
from vmplan.errors import InputError, at
from vmplan.tenants.queues import DEFAULT_QUEUE, EVERYONE, queue_name

MAX_GANG = 1_000


@attrs.frozen
class TaskGroup:
    """The members of a gang that have one size."""

    name: str
    count: int
    resources: Mapping[str, float] = attrs.field(hash=False)
    cluster: str | None = attrs.field(default=None, kw_only=True)
    requires: Mapping[str, str | Collection[str]] | None = attrs.field(
        default=None, kw_only=True, hash=False
    )
    per_host: int | None = attrs.field(default=None, kw_only=True)
    """How many of its placeholders may share a host."""

    def __attrs_post_init__(self) -> None:
        values.name(self.name, "a task group's name")
        try:
            member = member_of(self)
        except InputError as error:
            raise InputError("task group" + str(error).removeprefix("VM")) from None
        with at(f"task group {self.name}"):
            object.__setattr__(self, "count", values.integer(self.count, "count", least=1))
            if self.per_host is not None:
                most = values.integer(self.per_host, "per_host", least=1)
                object.__setattr__(self, "per_host", most)
        object.__setattr__(self, "resources", member.resources)
        object.__setattr__(self, "requires", member.requires)


def member_of(group: TaskGroup) -> VM:
    """The VM that a placeholder stands for."""
    return VM(group.name, group.resources, cluster=group.cluster, requires=group.requires)


@attrs.frozen(kw_only=True)
class Gang:
    """Room that an application needs whole before any of its VMs starts.

    Give `count` and `resources` if its members have one size, or else `task_groups`.
    """

    count: int = 0
    resources: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    task_groups: Collection[TaskGroup] = ()
    timeout: float = 900
    """From its submission."""
    hard: bool = False
    """If it is not whole by then, the application fails. Otherwise its VMs start as they can."""

    def __attrs_post_init__(self) -> None:
        with at("gang"):
            found = {
                "count": values.integer(self.count, "count", least=0),
                "resources": checked(self.resources),
                "task_groups": values.list_of(self.task_groups, TaskGroup, "task_groups"),
                "timeout": values.number(self.timeout, "timeout", positive=True),
                "hard": values.instance(self.hard, bool, "hard"),
            }
            for key, value in found.items():
                object.__setattr__(self, key, value)
            if bool(self.task_groups) == bool(self.count or self.resources):
                raise InputError("give either count and resources, or task_groups")
            groups = task_groups(self)
            if len(groups) < len(self.task_groups):
                raise InputError("task_groups has a name twice")
            if (size := sum(group.count for group in groups.values())) > MAX_GANG:
                raise InputError(f"it has {size:,} members; the limit is {MAX_GANG:,}")


def task_groups(gang: Gang | None) -> dict[str, TaskGroup]:
    if gang is None:
        return {}
    groups = gang.task_groups or [TaskGroup("members", gang.count, gang.resources)]
    return {group.name: group for group in groups}


@attrs.frozen
class Application:
    """A set of VMs with one owner and one queue."""

    id: str
    user: str | None = attrs.field(default=None, kw_only=True)
    groups: Collection[str] = attrs.field(default=(), kw_only=True)
    """The groups that its user belongs to."""
    queue: str = attrs.field(default=DEFAULT_QUEUE, kw_only=True)
    gang: Gang | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        values.name(self.id, "an application's id")
        with at(f"application {self.id}"):
            if self.user is not None:
                values.name(self.user, "user")
            object.__setattr__(self, "groups", values.names(self.groups, "groups", MAX_RULES))
            object.__setattr__(self, "queue", queue_name(self.queue))
            if EVERYONE in (self.user, *self.groups):
                raise InputError(f"{EVERYONE} stands for everyone, and only in a quota")
            if self.gang is not None:
                values.instance(self.gang, Gang, "gang")


class ApplicationState(StrEnum):
    NEW = "new"
    ACCEPTED = "accepted"
    RUNNING = "running"
    COMPLETING = "completing"
    COMPLETED = "completed"
    RESUMING = "resuming"
    FAILING = "failing"
    FAILED = "failed"
    EXPIRED = "expired"
    """It is forgotten."""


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
