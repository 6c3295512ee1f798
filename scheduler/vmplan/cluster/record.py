"""A known VM's states, and which operation suits which state."""

from enum import StrEnum
from typing import NamedTuple

from vmplan.cluster.facts import Facts
from vmplan.cluster.resources import Shape
from vmplan.cluster.vm import VM
from vmplan.plan.action import Operation


class VMState(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    """It has a deploy action, and a claim on that action's host."""
    RUNNING = "running"
    OFF = "off"
    """Powered off. It keeps its capacity."""
    PARKED = "parked"
    """It has no host, and is not tried again until an operator says so."""
    GONE = "gone"


EFFECTS: dict[tuple[VMState, Operation], VMState] = {
    (VMState.WAITING, Operation.DEPLOY): VMState.RUNNING,
    (VMState.PARKED, Operation.DEPLOY): VMState.RUNNING,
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
HOSTLESS = frozenset({VMState.WAITING, VMState.PARKED})
ARRIVALS = frozenset({Operation.DEPLOY, Operation.MIGRATE})


class Errand(StrEnum):
    """Why a planner of ours gave a VM its open action. Only such actions are ours to call off."""

    NONE = ""
    PLACE = "place"
    DRAIN = "drain"
    MEND = "mend"
    REPLACE = "replace"
    PREEMPT = "preempt"
    """It is being stopped, and then waits again."""


class VMRecord(NamedTuple):
    """A known VM at one moment of its life. A tuple, because every step makes a new one."""

    vm: VM
    shape: Shape
    """Its size in the books."""
    state: VMState
    host: str | None
    requested_at: float
    order: int
    """Its place among all requests."""
    released: bool = False
    """It is to be terminated as soon as it has no other action."""
    errand: Errand = Errand.NONE
    failures: int = 0
    failed_on: tuple[str, ...] = ()
    """The targets of its latest failed arrivals, which it avoids while any other has room."""
    retry_at: float = 0
    """No planner gives it an action before this time."""
    detail: str = ""
    """Why its last action did not succeed."""
    veto: str = ""
    """Why the embedder's filters or scorer left it no host in the last cycle."""
    reserved: str | None = None
    """The host on which room is held for it while it waits."""
    reserved_until: float = 0
    lapses: int = 0
    """How many of its reservations have expired."""
    moved_at: float | None = None
    """When its last migration ended."""
    breach: str = ""
    """The rule that it breaks where it is, as of the last cycle."""
    preempted: bool = False
    """Whether others were preempted for it, which happens once for each wait."""
    last_cluster: str | None = None
    """The cluster of the host that it has lost, until it runs again. Its disks are there."""
    seen_at: float = 0
    """When an inventory or a fence last changed its state or host. No older one undoes that."""
    facts: Facts | None = None
    facts_at: float = 0
    """As of when its facts are."""
    missing_at: float | None = None
    """When the inventory began that missed it on its host, if it is parked for that."""
    refused_at: float | None = None
    """When its last deploy failed, if that was nobody's fault."""
    copies: tuple[str, ...] = ()
    """The hosts that have a stopped copy of it, which a migration would run into."""
    twin: str = ""
    """Where a stray of its name may run, in words. Until that is gone, it goes to no host.

    Neither this nor `copies` is stored: the inventory derives them from the hosts.
    """

    @property
    def home(self) -> str | None:
        """The host that it is confirmed on."""
        return self.host if self.state in RESIDENT else None

    @property
    def waiting_since(self) -> float:
        """Of a VM with no host: when it was requested, or when it lost its host."""
        return max(self.requested_at, self.seen_at)

    @property
    def cluster(self) -> str | None:
        """The only cluster that it may start in; None is any."""
        return self.vm.cluster or self.last_cluster

    @property
    def may_rebalance(self) -> bool:
        """A VM that is off loads no host, and moving it may part it from what is stored there."""
        return self.state is VMState.RUNNING and (self.facts is None or self.facts.rebalance)
