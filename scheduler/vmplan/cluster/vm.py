"""A VM as users describe it, its states, and which operation suits which state."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from vmplan import values
from vmplan.cluster.resources import Shape, checked, shape_of
from vmplan.errors import InputError
from vmplan.plan.action import Operation


@attrs.frozen
class VM:
    id: str
    resources: Mapping[str, float] = attrs.field(hash=False)
    priority: int = attrs.field(default=0, kw_only=True)
    """Higher is placed, and sent, first."""
    cluster: str | None = attrs.field(default=None, kw_only=True)
    """The only cluster that it may run in; None is any."""

    def __attrs_post_init__(self) -> None:
        values.name(self.id, "a VM's id")
        try:
            priority = values.integer(self.priority, "priority")
            if self.cluster is not None:
                values.name(self.cluster, "cluster")
            resources = checked(self.resources)
            if not any(resources.values()):
                raise InputError("it asks for no resources")
        except InputError as error:
            raise InputError(f"VM {self.id}: {error}") from None
        object.__setattr__(self, "priority", priority)
        object.__setattr__(self, "resources", resources)


class VMState(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    """It has a deploy action, and a claim on that action's host."""
    RUNNING = "running"
    OFF = "off"
    """Powered off. It keeps its capacity."""
    GONE = "gone"


EFFECTS: dict[tuple[VMState, Operation], VMState] = {
    (VMState.WAITING, Operation.DEPLOY): VMState.RUNNING,
    (VMState.STARTING, Operation.DEPLOY): VMState.RUNNING,
    (VMState.RUNNING, Operation.MIGRATE): VMState.RUNNING,
    (VMState.RUNNING, Operation.POWEROFF): VMState.OFF,
    (VMState.RUNNING, Operation.TERMINATE): VMState.GONE,
    (VMState.OFF, Operation.MIGRATE): VMState.OFF,
    (VMState.OFF, Operation.RESUME): VMState.RUNNING,
    (VMState.OFF, Operation.TERMINATE): VMState.GONE,
}
"""The operations that each state allows, and the state that success leaves."""

RESIDENT = frozenset({VMState.RUNNING, VMState.OFF})
ARRIVALS = frozenset({Operation.DEPLOY, Operation.MIGRATE})


@attrs.frozen(kw_only=True)
class VMRecord:
    """A known VM at one moment of its life."""

    vm: VM
    state: VMState
    host: str | None = None
    requested_at: float
    released: bool = False
    """It is to be terminated as soon as it has no other action."""
    failures: int = 0
    failed_on: tuple[str, ...] = ()
    """The hosts of its latest failed deploys, which it avoids while any other has room."""
    retry_at: float = 0
    """No deploy or terminate is planned for it before this time."""
    detail: str = ""
    """Why its last deploy or terminate did not succeed."""
    veto: str = ""
    """Why the embedder's filters or scorer left it no host in the last cycle."""
    order: int
    """Its place among all requests."""
    shape: Shape = attrs.Factory(lambda self: shape_of(self.vm.resources), takes_self=True)
