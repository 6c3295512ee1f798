"""A host's status: whether it takes new VMs, and why not. An unhealthy host shows as draining."""

from enum import StrEnum
from typing import Literal, NamedTuple

from vmplan.cluster.resources import Shape
from vmplan.values import StateEnum


class HostState(StateEnum):
    """Whether a host takes new VMs. Each member equals its string, such as "active"."""

    ACTIVE = "active"
    """It takes new VMs."""
    DRAINING = "draining"
    """It takes no new VMs, for any reason: `HostUsage.reason` says which."""
    DECOMMISSIONED = "decommissioned"
    """It was removed. Only events have this state."""


class Hold(StrEnum):
    """How an operator has taken a host out of service."""

    NONE = ""
    CORDONED = "cordoned"
    DRAINED = "being drained"
    FENCED = "fenced"


class Failover(StrEnum):
    """What is being done about a host that is unreachable, under `fence_after`."""

    NONE = ""
    NEEDLESS = "needless"
    TIMING = "timing"
    OUTAGE = "outage"
    NO_INVENTORY = "no_inventory"
    NO_AGENT = "no_agent"
    DUE = "due"


UNREACHABLE = "unreachable"
_FENCING = "being powered off"
_RETURNED = "fenced (it answers again, so `vmplan undrain` can put it back in service)"

_HOLD_REASONS: dict[str, str] = {
    Hold.NONE: "undrain",
    Hold.CORDONED: "cordon",
    Hold.DRAINED: "drain",
    Hold.FENCED: "fence",
}


class Stray(NamedTuple):
    """A VM that an inventory shows on a host where vmplan has no record of it.

    It may be a second copy of a VM, a VM that `sync` could not accept, or one that vmplan must not
    manage. A stray takes room, and its host does not count as empty.
    """

    vm: str
    shape: Shape
    listed: Literal["running", "off", "unmanaged"]
    """Which of the inventory's lists showed it. Only a later list of that kind can drop it."""
    reason: str
    alerts: bool
    seen_at: float
    """When an inventory first showed it. An inventory that began earlier cannot drop it."""
    parts: Shape = ()
    """Its cells and devices, as far as they are known."""


class HostStatus(NamedTuple):
    """All that is known of a host beyond its description."""

    hold: str = Hold.NONE
    evacuees: int = 0
    """How many VMs the host had when its drain began."""
    lost: str = ""
    """Why the host is out of reach or missing, according to the last inventory."""
    disabled: str = ""
    """Why the host takes no VMs although it can be reached, according to the last inventory."""
    failures: int = 0
    """How many deploys and migrations to the host have failed since the last one succeeded."""
    failed_at: float = 0
    error: str = ""
    strikes: int = 0
    """How many of those VMs have since succeeded elsewhere."""
    rests: int = 0
    """How many rests the host has had since its last success; see `health.py`."""
    resting_until: float = 0
    fetched: tuple[str, ...] = ()
    """The images that the host has downloaded, besides those in its description."""
    evicted: tuple[str, ...] = ()
    """The images that it is to delete, and those in its description that it has deleted."""
    fetched_at: float | None = None
    """When the host last got an image. An inventory that began earlier may not show it."""
    unreserved_until: float = 0
    fenced_at: float | None = None
    """When the host was last fenced or decommissioned. VMs seen on it before then are gone."""
    occupied_at: float | None = None
    """When `occupy` last set the `occupied` amounts of the host's description."""
    strays: tuple[Stray, ...] = ()
    lost_at: float | None = None
    """Since when all inventories have shown the host as unreachable, or all as missing."""
    failover: str = Failover.NONE
    spared_until: float = 0
    """The host is not powered off before then, however long it has been unreachable."""
    fencing: bool = False
    """Whether a fence was sent and has no result, so that the host may go off at any moment."""
    fence_failures: int = 0
    fence_error: str = ""
    unseen: tuple[str, ...] = ()
    """The VMs that ran when it became unreachable, and have not been seen running since."""
    returned: bool = False
    """Whether it has answered again since it was fenced."""

    @property
    def unreachable(self) -> bool:
        """Whether an inventory reported the host as unreachable, as opposed to leaving it out."""
        return self.lost.startswith(UNREACHABLE)

    @property
    def out_of_reach(self) -> str:
        """Why the host's actions are held, worded to follow "h1 is". Empty if they are not."""
        return self.lost or (_FENCING if self.fencing else "")

    @property
    def unschedulable(self) -> str:
        """Why the host takes no new VMs, worded to follow "h1 is". Empty if it takes them."""
        if not (self.hold or self.lost or self.disabled or self.resting_until or self.fencing):
            return ""
        fenced = self.hold == Hold.FENCED
        reasons = [
            _RETURNED if fenced and self.returned else self.hold,
            self.lost,
            self.disabled,
            _FENCING if self.fencing and not fenced else "",
        ]
        if self.resting_until:
            reasons.append(
                f"set aside, since VMs failed on it and then ran elsewhere: {self.error}"
            )
        return " and ".join(filter(None, reasons))

    @property
    def state(self) -> HostState:
        return HostState.DRAINING if self.unschedulable else HostState.ACTIVE

    def reason_since(self, old: "HostStatus") -> str:
        """Why `unschedulable` differs from that of an earlier status, in one word."""
        if self.hold != old.hold:
            return _HOLD_REASONS[self.hold]
        if self.lost != old.lost:
            return "unreachable" if self.lost else "reachable"
        if self.disabled != old.disabled:
            return "disabled" if self.disabled else "enabled"
        if self.fencing != old.fencing:
            return "fencing"
        return "failing" if self.resting_until else "retry"


class HostChange(NamedTuple):
    host: str
    state: HostState
    change: str
    reason: str
    detail: str = ""
    vm: str | None = None
