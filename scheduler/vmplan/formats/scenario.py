"""A simulation's input. It holds no random values, so one scenario can run with any seed."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.limits import Limits
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.tenants.application import Application
from vmplan.tenants.queues import Queue, Quota

DAY = 86_400
HORIZON = 100 * DAY
"""No run goes on past this simulated time."""
VERSION_MARK = "@"


def within(value: float, what: str, least: float, most: float) -> float:
    """Return `value`, or raise `InputError` if it is outside `least` to `most`."""
    if not least <= values.number(value, what) <= most:
        raise InputError(f"{what} must be from {least:,} to {most:,}, not {value:,.15g}")
    return value


class PolicyName(StrEnum):
    SPREAD = "spread"
    PACK = "pack"


@attrs.frozen
class Span:
    """A range of seconds, from which a time is drawn uniformly. The two ends may be equal."""

    low: float
    high: float

    def within(self, what: str, most: float) -> "Span":
        return Span(within(self.low, what, 0, most), within(self.high, what, 0, most))


@attrs.frozen(kw_only=True)
class Image:
    """An image that hosts download. If it gets new versions, they are `id@1`, `id@2` and so on."""

    id: str
    download: Span
    popularity: float = 1
    """Its weight, when a VM draws one of several images."""
    new_at: float | None = None
    """When its second version comes out. None if it has only one."""
    new_every: float | None = None
    failure_rate: float = 0
    """The probability that a download of it fails."""

    def versions_by(self, moment: float) -> int:
        """How many versions have come out by some time."""
        if self.new_at is None or moment < self.new_at:
            return 1
        return 2 if self.new_every is None else 2 + int((moment - self.new_at) / self.new_every)

    def version(self, number: int) -> str:
        return self.id if self.new_at is None else f"{self.id}{VERSION_MARK}{number}"

    def version_at(self, moment: float) -> str:
        return self.version(self.versions_by(moment))


@attrs.frozen(kw_only=True)
class ScenarioVM:
    """A VM of a scenario, with when it arrives and how long its operations take."""

    vm: VM
    host: str | None
    """Set for a VM that runs from the start, which is adopted rather than requested."""
    at: Span
    burst: str
    """The ID of the first VM of its burst, whose draw of `at` it shares; else its own ID."""
    images: tuple[Image, ...]
    """The described images of which it draws one. Without any, `vm.image` is a plain name."""
    boot: Span
    download: Span
    download_share: float
    failure_rate: float
    lifetime: Span | None
    shutdown: Span
    migration: Span


class Verb(StrEnum):
    """What an event does. Most call the `Controller` method of the same name."""

    CORDON = "cordon"
    DRAIN = "drain"
    UNDRAIN = "undrain"
    FENCE = "fence"
    DECOMMISSION = "decommission"
    CHANGE = "change"
    RETRY = "retry"
    POWEROFF = "poweroff"
    RESUME = "resume"
    REBALANCE = "rebalance"
    PREFETCH = "prefetch"
    ABORT = "abort"


@attrs.frozen(kw_only=True)
class ScenarioEvent:
    at: float
    do: Verb
    hosts: tuple[str, ...] = ()
    vms: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    described: tuple[Host, ...] = ()
    """The new descriptions of the hosts that the event changes."""
    failure_rate: float | None = None


@attrs.frozen(kw_only=True)
class BaselineSettings:
    """The OpenNebula baseline's settings: oned.conf's MANAGER_TIMER and rank.conf's MAX_HOST."""

    timer: float = 15
    max_host: int | None = 1

    def __attrs_post_init__(self) -> None:
        within(self.timer, "timer", 1, DAY)
        if self.max_host is not None and self.max_host < 1:
            raise InputError(f'max_host must be at least 1, or "unlimited", not {self.max_host}')


@attrs.frozen(kw_only=True)
class Scenario:
    hosts: tuple[Host, ...]
    failure_rates: Mapping[str, float]
    """By host: the probability that a VM's deploy or migration to it fails."""
    guests: tuple[ScenarioVM, ...]
    images: Mapping[str, Image]
    """The described images, by ID."""
    prefetch: bool
    """Whether the driver can prefetch."""
    announce: float | None
    """How long before its first use each version of an image is announced."""
    events: tuple[ScenarioEvent, ...]
    """In the order in which they happen."""
    queues: tuple[Queue, ...]
    quotas: tuple[Quota, ...]
    applications: tuple[Application, ...]
    limits: Limits
    window: Window
    tuning: Tuning
    rebalancing: Rebalancing
    policy: PolicyName
    tick: float
    seed: int
    baseline: BaselineSettings

    def __attrs_post_init__(self) -> None:
        values.integer(self.seed, "seed")
        within(self.tick, "tick", 0.1, DAY)
        within(self.window.age, "window.age", 0, DAY)
        within(self.window.retry, "window.retry", 1, DAY)
        within(self.tuning.rest, "tuning.rest", 1, DAY)
        within(self.tuning.reserve_for, "tuning.reserve_for", 0, DAY)
        within(self.rebalancing.interval, "rebalancing.interval", 1, DAY)
        if self.rebalancing.mode == "recommend":
            raise InputError("rebalancing: nobody approves a plan here; use automatic or manual")
        if self.announce is not None:
            within(self.announce, "announce", 0, HORIZON)
        if self.announces and not self.prefetch:
            raise InputError("images are announced, so the driver needs prefetch = true")

    @property
    def announces(self) -> bool:
        return self.announce is not None or any(e.do is Verb.PREFETCH for e in self.events)

    def residents(self) -> dict[str, list[VM]]:
        """The VMs that run already, by host."""
        found: dict[str, list[VM]] = {}
        for guest in self.guests:
            if guest.host is not None:
                found.setdefault(guest.host, []).append(guest.vm)
        return found
