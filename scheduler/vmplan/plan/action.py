"""An action: one operation on a VM or on a host. It is validated when it is made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import attrs

from vmplan import values
from vmplan.errors import InputError

if TYPE_CHECKING:
    from vmplan.cluster.facts import Facts
    from vmplan.cluster.vm import VM

DEFAULT_CLUSTER = "default"
_NO_ALLOCATION: Mapping[str, tuple[int, ...]] = {}


class Operation(StrEnum):
    """The built-in kinds of action. A driver may declare others, as plain strings."""

    DEPLOY = "deploy"
    """Create a VM on `host`, and start it."""
    MIGRATE = "migrate"
    """Move a VM from `source` to `host`."""
    TERMINATE = "terminate"
    """Destroy a VM."""
    POWEROFF = "poweroff"
    """Stop a VM, which stays on its host."""
    RESUME = "resume"
    """Start a VM that is off, or wake one that is paused."""
    REBOOT = "reboot"
    """Reboot a running VM."""
    RESIZE = "resize"
    """Give a VM the size of the action's `spec`."""
    PREFETCH = "prefetch"
    """Download an image to a host. It has no VM."""
    FENCE = "fence"
    """Power a host off, and confirm that it is off. It has no VM."""


BASIC_OPERATIONS = ("deploy", "migrate", "terminate", "poweroff", "resume")
"""The operations of a driver that does not declare its `operations`."""
HOST_OPERATIONS = frozenset({Operation.PREFETCH, Operation.FENCE})
"""The operations that have no VM."""


_BUILT_IN = {operation.value: operation for operation in Operation}


def operation_named(name: object, what: str = "operation") -> Operation | str:
    """Return the built-in operation of that name, in any letter case, or else the name itself."""
    if type(name) is Operation:
        return name
    text = values.name(name, what)
    return _BUILT_IN.get(text.strip().lower(), str(text))


def unsupported(operation: str) -> str:
    return f"the driver does not declare the operation {operation}"


class Cause(StrEnum):
    """Why an action exists. Each member equals its string, such as "drain"."""

    SUBMIT = "submit"
    """A caller submitted it in a plan."""
    REQUEST = "request"
    """Its VM was requested."""
    RESTART = "restart"
    """Its VM lost its host, or crashed."""
    RELEASE = "release"
    """Its VM was released, or reached its `ttl`."""
    DRAIN = "drain"
    """It moves a VM off a drained host, or makes room for such a move."""
    REPAIR = "repair"
    """It moves a VM that breaks a hard rule, or tied VMs so that one more of them fits."""
    REPLACE = "replace"
    """It moves a VM away because another VM `replaces` it, or deploys that other VM."""
    PREEMPT = "preempt"
    """It evicts a preempted VM, or deploys the VM that needed the room."""
    REBALANCE = "rebalance"
    """It is part of a rebalancing."""
    DEMAND = "demand"
    """It prefetches an image that recent requests have asked for."""
    ANNOUNCE = "announce"
    """It prefetches an image because of a call to `Controller.prefetch`."""
    FAILOVER = "failover"
    """It powers off a host that has been unreachable for `fence_after` seconds."""
    # The remaining causes are named after the call that asked for the action.
    STOP = "stop"
    """`Controller.stop` asked for it."""
    START = "start"
    """`Controller.start` asked for it."""
    REBOOT = "reboot"
    """`Controller.reboot` asked for it."""
    MOVE = "move"
    """`Controller.move` asked for it."""
    RESIZE = "resize"
    """`Controller.resize` asked for it. It may be the migration that comes first."""
    PERFORM = "perform"
    """`Controller.perform` asked for it."""


CALLS = frozenset({Cause.STOP, Cause.START, Cause.REBOOT, Cause.MOVE, Cause.RESIZE, Cause.PERFORM})
"""The causes of actions that queue behind their VM's open actions, instead of being refused."""


class Outcome(StrEnum):
    """What a driver, a probe or a report says of an action that was sent."""

    DONE = "done"
    """It has taken effect."""
    FAILED = "failed"
    """It definitely failed, and left the VM as it was."""
    RUNNING = "running"
    """It is still under way."""
    ABSENT = "absent"
    """It never took effect, and never will. After a probe says so, it is safe to send again."""
    UNKNOWN = "unknown"
    """The driver cannot tell. The VM gets no other action until the outcome is known."""


class Options(TypedDict, total=False):
    cluster: str
    priority: int
    name: str | None
    after: Iterable[str | int]
    data: Any


def _operation(value: Operation | str) -> Operation | str:
    return value if type(value) is Operation else operation_named(value)


def _after(value: Iterable[str | int]) -> tuple[str | int, ...]:
    return value if type(value) is tuple else values.listed(value, "after")


@attrs.frozen
class Action:
    """One operation on a VM or a host. Make one with `Action.deploy`, `Action.migrate` and so on.

    Those take `cluster`, `priority`, `name`, `after` and `data` as `options`. vmplan fills in `id`
    and `cause` when it accepts the action, and the fields from `epoch` on in the copy that a driver
    gets. An invalid field raises `InputError`.
    """

    operation: Operation | str = attrs.field(converter=_operation)
    """What to do. A plain string is one of the driver's own operations."""
    vm: str
    """The VM's ID. Empty for a prefetch and for a fence."""
    host: str
    """The host that the VM is on, or for a deploy or a migration the host that it goes to."""
    source: str | None = attrs.field(default=None, kw_only=True)
    """The host that a migration leaves. None for any other operation."""
    cluster: str = attrs.field(default=DEFAULT_CLUSTER, kw_only=True)
    """The cluster whose cap it counts against. A `Controller` sets it to that of `host`."""
    priority: int = attrs.field(default=0, kw_only=True)
    """An action with a higher priority is sent first."""
    name: str | None = attrs.field(default=None, kw_only=True)
    """A name by which other actions of the same plan can refer to this one, in `after`."""
    after: tuple[str | int, ...] = attrs.field(default=(), converter=_after, kw_only=True)
    """The actions that must succeed first: names or VMs of the same plan, or accepted actions' IDs.

    Once the action is accepted, this holds only IDs.
    """
    id: int = attrs.field(default=0, kw_only=True)
    """Its number, which is unique in the database. Zero until the action is accepted."""
    cause: Cause | None = attrs.field(default=None, kw_only=True, eq=False)
    """Why it exists. None until it is accepted, and in a history that version 0.1.0 wrote."""
    data: Any = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    """Any JSON, for the driver. It is stored until the action has a result, and never shown."""
    image: str | None = attrs.field(default=None, kw_only=True)
    """The image that a prefetch downloads. None for any other operation."""

    # The remaining fields are filled in only on the copy that a driver is handed.
    epoch: int = attrs.field(default=0, kw_only=True, repr=False, eq=False)
    """The `Owner.epoch` of the sending process. A back end can use it as a fencing token."""
    spec: VM | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    """Its VM's description, with the VM's data. None under an `Executor`."""
    facts: Facts | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    """The recorded facts of its VM, if there are any."""
    evict: tuple[str, ...] = attrs.field(default=(), kw_only=True, repr=False, eq=False)
    """The images that a prefetch must first delete from its host, to make room."""
    allocation: Mapping[str, tuple[int, ...]] = attrs.field(
        default=_NO_ALLOCATION, kw_only=True, repr=False, eq=False
    )
    """The numbers of the NUMA cells and devices that its VM is to have on `host`.

    An example is `{"cells": (0,), "gpu": (3,)}`. It is empty for a VM that needs neither.
    """

    def __attrs_post_init__(self) -> None:
        if self.operation not in HOST_OPERATIONS:
            values.name(self.vm, "vm")
        elif self.operation is Operation.PREFETCH:
            values.name(self.image, "the image of a prefetch")
        try:
            self._check()
        except InputError as error:
            raise InputError(f"{_what(self)}: {error}") from None

    def _check(self) -> None:
        values.name(self.host, "host")
        # Checked by hand, since most actions leave these at their defaults and need no check.
        if self.cluster is not DEFAULT_CLUSTER:
            values.name(self.cluster, "cluster")
        if type(self.priority) is not int or self.priority:
            object.__setattr__(self, "priority", values.integer(self.priority, "priority"))
        if type(self.id) is not int or self.id:
            values.integer(self.id, "id", least=0)
        if self.name is not None:
            values.name(self.name, "name")
        if self.data is not None:
            object.__setattr__(self, "data", values.json_data(self.data, "data"))
        for earlier in self.after:
            if type(earlier) is int:
                values.integer(earlier, "an entry of after", least=1)
            else:
                values.name(earlier, "an entry of after")
        if self.image is not None and self.operation is not Operation.PREFETCH:
            raise InputError("only a prefetch has an image")
        if self.operation in HOST_OPERATIONS and self.vm != "":
            raise InputError(f"a {self.operation} has no VM")
        if self.operation is not Operation.MIGRATE:
            if self.source is not None:
                raise InputError("only a migration has a source")
        elif self.source is None:
            raise InputError("a migration needs a source")
        elif values.name(self.source, "source") == self.host:
            raise InputError(f"source and host are both {self.host}")

    @property
    def is_prefetch(self) -> bool:
        """Whether the operation is `PREFETCH`."""
        return self.image is not None

    @property
    def is_fence(self) -> bool:
        """Whether the operation is `FENCE`."""
        return self.operation == "fence"  # Faster than reading the enum's member.

    def __str__(self) -> str:
        text = _what(self) if self.is_fence else f"{_what(self)} {route(self)}"
        return f"#{self.id} {text}" if self.id else text

    @classmethod
    def deploy(cls, vm: str, *, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that creates a VM on `host`, and starts it."""
        return cls(Operation.DEPLOY, vm, host, **options)

    @classmethod
    def migrate(cls, vm: str, *, source: str, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that moves a VM from `source` to `host`."""
        return cls(Operation.MIGRATE, vm, host, source=source, **options)

    @classmethod
    def terminate(cls, vm: str, *, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that destroys a VM."""
        return cls(Operation.TERMINATE, vm, host, **options)

    @classmethod
    def poweroff(cls, vm: str, *, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that stops a VM, which stays on its host."""
        return cls(Operation.POWEROFF, vm, host, **options)

    @classmethod
    def resume(cls, vm: str, *, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that starts a VM that is off, or wakes one that is paused."""
        return cls(Operation.RESUME, vm, host, **options)

    @classmethod
    def reboot(cls, vm: str, *, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that reboots a running VM."""
        return cls(Operation.REBOOT, vm, host, **options)

    @classmethod
    def prefetch(cls, image: str, *, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that downloads an image to `host`."""
        return cls(Operation.PREFETCH, "", host, image=image, **options)

    @classmethod
    def fence(cls, host: str, **options: Unpack[Options]) -> Action:
        """Return an action that powers a host off. Only an `Executor` accepts it in a plan."""
        return cls(Operation.FENCE, "", host, **options)


_trusted = values.unchecked(Action)


def trusted(
    operation: Operation | str,
    vm: str,
    host: str,
    source: str | None = None,
    after: tuple[str | int, ...] = (),
    cluster: str = DEFAULT_CLUSTER,
    priority: int = 0,
) -> Action:
    """Make an action without validation, from names that are in the inventory."""
    return _trusted(
        operation, vm, host, source, cluster, priority, None, after, 0,
        None, None, None, 0, None, None, (), _NO_ALLOCATION,
    )  # fmt: skip


def numbered(action: Action, action_id: int, after: tuple[int, ...], cause: Cause) -> Action:
    """A copy of an action with the ID, dependencies and cause that it gets when it is accepted."""
    a = action
    return _trusted(
        a.operation, a.vm, a.host, a.source, a.cluster, a.priority, a.name, after, action_id,
        cause, a.data, a.image, 0, None, None, (), _NO_ALLOCATION,
    )  # fmt: skip


def carrying(
    action: Action,
    data: Any,
    epoch: int = 0,
    spec: VM | None = None,
    facts: Facts | None = None,
    evict: tuple[str, ...] = (),
    allocation: Mapping[str, tuple[int, ...]] | None = None,
) -> Action:
    """A copy of an action with other data, and with the fields that only a driver gets."""
    a = action
    return _trusted(
        a.operation, a.vm, a.host, a.source, a.cluster, a.priority, a.name, a.after, a.id,
        a.cause, data, a.image, epoch, spec, facts, evict, allocation or {},
    )  # fmt: skip


def vacates(action: Action) -> str | None:
    """The host on which an action frees room, if any."""
    return action.host if action.operation is Operation.TERMINATE else action.source


def without_data(action: Action) -> Action:
    return action if action.data is None else carrying(action, None)


def subject(action: Action) -> str:
    """What an action is about: its VM, the image of a prefetch, or the host of a fence."""
    return action.vm or action.image or action.host


def _what(action: Action) -> str:
    return f"{verb(action)} {subject(action)}"


def verb(action: Action) -> str:
    """An action's operation for messages. A resume is "start", since `vmplan resume` unpauses."""
    starts = action.operation is Operation.RESUME and action.cause not in (None, Cause.SUBMIT)
    return "start" if starts else action.operation


def without_host(action: Action, detail: str) -> str:
    """A driver's message without its "host: " prefix. A migration keeps it, having two hosts."""
    return detail if action.source else detail.removeprefix(f"{action.host}: ")


def route(action: Action) -> str:
    if not action.host:  # Only in a refusal.
        return "with no host"
    return f"{action.source} -> {action.host}" if action.source else f"on {action.host}"
