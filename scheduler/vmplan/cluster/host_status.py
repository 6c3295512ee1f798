"""Whether a host takes new VMs. There is no readiness flag: ill health shows as draining."""

from enum import StrEnum
from typing import Literal, NamedTuple

from vmplan.cluster.resources import Shape


class HostState(StrEnum):
    ACTIVE = "active"
    DRAINING = "draining"
    """It takes no new VMs."""
    DECOMMISSIONED = "decommissioned"


class Hold(StrEnum):
    """What an operator has done to a host."""

    NONE = ""
    CORDONED = "cordoned"
    DRAINED = "being drained"
    FENCED = "fenced"


class Stray(NamedTuple):
    """A VM that an inventory shows on a host where the books do not have it.

    It may be a second copy, one that was set aside, or one that vmplan is not to manage. It takes
    room, and the host is not empty while it is there.
    """

    vm: str
    shape: Shape
    listed: Literal["running", "off", "unmanaged"]
    """The part of an inventory that has to speak of the host again before it is dropped."""
    reason: str
    alerts: bool
    seen_at: float
    """When an inventory first showed it. None that began earlier drops it."""


class HostStatus(NamedTuple):
    """All that is known of a host beyond its description."""

    hold: str = Hold.NONE
    evacuees: int = 0
    """How many VMs it had when its drain began."""
    lost: str = ""
    """Why the last inventory did not vouch for it."""
    disabled: str = ""
    """Why the last inventory said that it takes no VMs, although it can be reached."""
    failures: int = 0
    """Arrivals that have failed on it since one succeeded."""
    failed_at: float = 0
    error: str = ""
    strikes: int = 0
    """How many of those VMs have since succeeded elsewhere."""
    rests: int = 0
    """How often it was set aside since an arrival succeeded."""
    resting_until: float = 0
    fetched: tuple[str, ...] = ()
    """The images that it has booted, beyond those of its description."""
    unreserved_until: float = 0
    fenced_at: float | None = None
    """When it was last fenced or decommissioned. What an older inventory saw on it is gone."""
    occupied_at: float | None = None
    """When `occupy` set what its description has as occupied."""
    strays: tuple[Stray, ...] = ()

    @property
    def unschedulable(self) -> str:
        """Why it takes no new VMs, to follow "h1 is"; empty if it does."""
        if not (self.hold or self.lost or self.disabled or self.resting_until):
            return ""
        aside = f"set aside, having failed VMs that run elsewhere: {self.error}"
        reasons = self.hold, self.lost, self.disabled, aside * bool(self.resting_until)
        return " and ".join(filter(None, reasons))

    @property
    def state(self) -> HostState:
        return HostState.DRAINING if self.unschedulable else HostState.ACTIVE


class HostChange(NamedTuple):
    host: str
    state: HostState
    change: str
    detail: str = ""
    vm: str | None = None
