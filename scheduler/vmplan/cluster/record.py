"""A known VM's record, and every way in which its state can change.

`TRANSITIONS` has every change. Its cause is either an operation that succeeded, which `effect_of`
looks up, or a `VMEvent`, which `VMRecord.after` applies.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import attrs

from vmplan.cluster.facts import Facts
from vmplan.cluster.parts import Need
from vmplan.cluster.resources import Shape, excess, shape_of, total
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Timer
from vmplan.plan.action import Operation
from vmplan.values import StateEnum


class VMState(StateEnum):
    """Where a VM is in its life. Each member equals its string, such as "running"."""

    WAITING = "waiting"
    """It is requested, and has no host yet."""
    STARTING = "starting"
    """It has a host and a deploy action, which has not succeeded yet."""
    RUNNING = "running"
    """It is confirmed to run on its host."""
    PAUSED = "paused"
    """Its back end reports it as paused or suspended. It keeps its host and its resources."""
    OFF = "off"
    """It is powered off. It keeps its host and its resources."""
    PARKED = "parked"
    """It has no host, for example after too many failures, and is not tried again until `retry`."""
    GONE = "gone"
    """It was terminated or forgotten. Only events and explanations have this state."""


VMStateName = Literal["waiting", "starting", "running", "paused", "off", "parked", "gone"]
"""The values of `VMState` as strings, for type annotations."""


class VMEvent(Enum):
    PLACED = auto()
    """A deploy was accepted."""
    UNPLACED = auto()
    """Its deploy failed or was cancelled."""
    GIVEN_UP = auto()
    """It failed too often, or its application has finished."""
    RETRIED = auto()
    """A caller retried it, or a host that it failed on proved to be broken."""
    HOST_LOST = auto()
    """Its host was fenced, or it has vanished and is to be restarted."""
    HOST_LOST_AT_REST = auto()
    """As `HOST_LOST`, for a VM that was off and was to stay off, or was being stopped."""
    EVICTED = auto()
    """A preemption removed it from its host."""
    FOUND_RUNNING = auto()
    """An inventory or an adoption shows it running on some host."""
    FOUND_PAUSED = auto()
    FOUND_OFF = auto()
    MISSING = auto()
    """An inventory does not show it, but it may be on a host that did not answer."""
    FORGOTTEN = auto()
    """It was released while it had no host, or an inventory shows that it is gone."""


WAITING, STARTING, RUNNING, PAUSED, OFF, PARKED, GONE = VMState
_ON_HOST = RUNNING, PAUSED, OFF
_KNOWN = WAITING, STARTING, *_ON_HOST, PARKED

_IN_PLACE = {state: state for state in _ON_HOST}

TRANSITIONS: dict[str | VMEvent, dict[VMState, VMState]] = {
    # From WAITING and PARKED a deploy passes through STARTING.
    Operation.DEPLOY: {WAITING: RUNNING, PARKED: RUNNING, STARTING: RUNNING},
    Operation.MIGRATE: _IN_PLACE,
    Operation.POWEROFF: {RUNNING: OFF, PAUSED: OFF},
    Operation.RESUME: {OFF: RUNNING, PAUSED: RUNNING},
    Operation.REBOOT: {RUNNING: RUNNING},
    Operation.RESIZE: _IN_PLACE,
    Operation.TERMINATE: dict.fromkeys(_ON_HOST, GONE),
    VMEvent.PLACED: {WAITING: STARTING, PARKED: STARTING},
    VMEvent.UNPLACED: {STARTING: WAITING},
    VMEvent.GIVEN_UP: {WAITING: PARKED},
    VMEvent.RETRIED: {PARKED: WAITING},
    VMEvent.HOST_LOST: dict.fromkeys(_ON_HOST, WAITING),
    VMEvent.HOST_LOST_AT_REST: dict.fromkeys(_ON_HOST, PARKED),
    VMEvent.EVICTED: dict.fromkeys(_ON_HOST, WAITING),
    VMEvent.FOUND_RUNNING: dict.fromkeys(_KNOWN, RUNNING),
    VMEvent.FOUND_PAUSED: dict.fromkeys(_KNOWN, PAUSED),
    VMEvent.FOUND_OFF: dict.fromkeys(_KNOWN, OFF),
    VMEvent.MISSING: dict.fromkeys(_ON_HOST, PARKED),
    VMEvent.FORGOTTEN: dict.fromkeys([WAITING, *_ON_HOST, PARKED], GONE),
}
"""For each operation or event, the states in which it may happen and the state that results."""

_REASONS = {
    VMEvent.GIVEN_UP: "failed",
    VMEvent.RETRIED: "retry",
    VMEvent.HOST_LOST: "lost",
    VMEvent.HOST_LOST_AT_REST: "lost",
    VMEvent.EVICTED: "preempt",
    VMEvent.FOUND_RUNNING: "found",
    VMEvent.FOUND_PAUSED: "found",
    VMEvent.FOUND_OFF: "found",
    VMEvent.MISSING: "missing",
    VMEvent.FORGOTTEN: "lost",
}
"""The default `reason` of the event that each change produces."""

FOUND = {RUNNING: VMEvent.FOUND_RUNNING, PAUSED: VMEvent.FOUND_PAUSED, OFF: VMEvent.FOUND_OFF}
"""The event for a VM that a back end shows in each state."""

RESIDENT = frozenset(_ON_HOST)
POWERED = frozenset({RUNNING, PAUSED})
HOSTLESS = frozenset({WAITING, PARKED})
ARRIVALS = frozenset({Operation.DEPLOY, Operation.MIGRATE})


def effect_of(operation: str) -> dict[VMState, VMState]:
    """An operation's transitions. A driver's own operation leaves the VM's state as it is."""
    return TRANSITIONS.get(operation, _IN_PLACE)


class Expiry(NamedTuple):
    """How long the reservation of a VM or a gang lasts."""

    until: float = 0
    """When it ends. After that: until when the VM or gang reserves only where room is expected."""
    lack: float = 0
    """Its smallest shortfall at the start of any period, as a share of what it needs."""
    lapses: int = 0
    """How often its time has run out, whether or not it was then renewed."""


class VMRecord(NamedTuple):
    """A known VM at one moment of its life. A tuple, since each change makes a new one."""

    vm: VM
    shape: Shape
    """The size that is counted for it: its description, corrected by its facts."""
    state: VMState
    host: str | None
    requested_at: float
    """When it began to wait: its request, its adoption or its last preemption."""
    order: int
    """Its position in the order of all requests."""
    released: bool = False
    """It is to be terminated as soon as it has no other action."""
    evicting: bool = False
    """Whether a preemption is removing it from its host. It then waits for a host again."""
    failures: int = 0
    failed_on: tuple[str, ...] = ()
    """The hosts where its latest arrivals failed. It avoids them while another host has room."""
    retry_at: float = 0
    """No planner gives it an action before this time."""
    detail: str = ""
    """Why its last action did not succeed."""
    veto: str = ""
    """Why the embedder's filters or scorer left it no host, or a drain found no way to move it."""
    reserved: str | None = None
    """The host on which room is held for it while it waits."""
    reserved_until: float = 0
    """This, `lapses` and `reserved_lack` together are its `Expiry`."""
    lapses: int = 0
    moved_at: float | None = None
    """When its last migration ended."""
    breach: str = ""
    """The rule that it breaks where it is, as of the last cycle."""
    preempted: bool = False
    """Whether other VMs were preempted for it, which is allowed once each time it waits."""
    last_cluster: str | None = None
    """The cluster of the host that it has lost, until it runs again. Its disks are there."""
    seen_at: float = 0
    """When an inventory or a fence last changed its state or host.

    Older inventories are ignored.
    """
    facts: Facts | None = None
    facts_at: float = 0
    """When its facts were gathered."""
    missing_at: float | None = None
    """If it is parked because an inventory did not show it: when that inventory began."""
    refused_at: float | None = None
    """When its last deploy failed, if the driver gave the blame "nobody"."""
    changed_at: float = 0
    """When it entered its state. Zero if that is not known; see `since`."""
    reason: str = ""
    """Why its state, host or size last changed, in one word."""
    started_at: float | None = None
    """When it was first confirmed on a host."""
    release_reason: str = "release"
    """Why it is `released`, if it is."""
    resizing: Mapping[str, float] | None = None
    """The size that its open resize is to give it."""
    resized: bool = False
    """Its size is from a resize, and no longer from its caller's description."""
    restarting: bool = False
    """Whether it is to be restarted.

    Either it is off or paused after a crash, and is started as soon as it has no other action. Or
    it is parked, having vanished with an unreachable host, and restarts once no host can have it.
    """
    reserved_limit: str = ""
    """The queue, user or group under whose limit room is held for it, in place of a host's."""
    reserved_lack: float = 0
    parts: Shape = ()
    """The cells and devices that it holds on its `host`, or on the host that it has reserved."""
    guessed: tuple[str, ...] = ()
    """The keys of its allocation that vmplan guessed: no back end stated or was given them."""
    retried_at: float = 0
    """When it was last unparked, which restarts its waiting time."""
    why_paused: str = ""
    """Why it is paused, in its back end's words."""
    dismissed: tuple[int, ...] = ()
    """The IDs of its recent failed actions that a later command has cleared."""
    copies: tuple[str, ...] = ()
    """The hosts that have a stopped copy of it, which would make a migration there fail."""
    twin: str = ""
    """Where another VM with its ID may be running, in words. Until that is gone, it gets no host.

    Neither this nor `copies` is stored: the inventory derives them from the hosts.
    """

    def after(self, event: VMEvent, now: float, reason: str = "", **changes: Any) -> "VMRecord":
        """A copy of the record after an event, with any further `changes`."""
        if (state := TRANSITIONS[event].get(self.state)) is None:
            raise AssertionError(f"{event} cannot happen to {self.vm.id}, which is {self.state}")
        if state in RESIDENT and self.started_at is None:
            changes["started_at"] = now
        changed_at = self.changed_at if state is self.state else now
        reason = reason or _REASONS[event]
        if self.restarting:
            changes["restarting"] = False
        if self.why_paused and state is not PAUSED:
            changes["why_paused"] = ""
        if self.state is PARKED and state is not PARKED:
            changes["retried_at"] = now
        return self._replace(state=state, changed_at=changed_at, reason=reason, **changes)

    def timers(self) -> dict[Timer, float]:
        """When each of the VM's timers is due. A timer fires once, and again after each action."""
        times = {}
        if (self.released and self.state in RESIDENT) or self.stopped_for_eviction:
            times[Timer.TERMINATE] = self.retry_at
        elif self.restarting:
            times[Timer.RESTART] = self.retry_at
        if self.reserved is not None or self.reserved_limit:
            times[Timer.RETRY] = self.reserved_until
        elif self.detail and not self.released and self.state in (WAITING, *_ON_HOST):
            times[Timer.RETRY] = self.retry_at
        if (self.vm.ttl or self.vm.deadline) and (expires_at := self.expires_at) is not None:
            times[Timer.EXPIRE] = expires_at
        return times

    def with_size(self, resources: Mapping[str, float], now: float) -> "VMRecord":
        """The record with a new size, which also replaces any that the back end had found."""
        facts, facts_at = self.facts, self.facts_at
        if facts is not None and (facts.resources or facts.allocation):
            facts, facts_at = attrs.evolve(facts, resources={}, allocation={}), now
        vm = attrs.evolve(self.vm, resources=resources)
        return self._replace(vm=vm, facts=facts, facts_at=facts_at, resizing=None, resized=True)

    def with_reservation(
        self, host: str | None = None, limit: str = "", expiry: Expiry | None = None
    ) -> "VMRecord":
        """The record with another reservation, or by default with none."""
        if expiry is None:
            expiry = Expiry(lapses=self.lapses) if self.reserves else self.expiry
        until, lack, lapses = expiry
        record = self._replace(reserved=host, reserved_limit=limit)
        return record._replace(reserved_until=until, reserved_lack=lack, lapses=lapses)

    @property
    def need(self) -> Need:
        return self.shape, self.vm.cells

    @property
    def footprint(self) -> Shape:
        """Its size, followed by its cells and devices."""
        return self.shape + self.parts

    @property
    def reserves(self) -> bool:
        """Whether room is held for it, on a host or under a limit."""
        return self.reserved is not None or bool(self.reserved_limit)

    @property
    def expiry(self) -> Expiry:
        return Expiry(self.reserved_until, self.reserved_lack, self.lapses)

    @property
    def was_preempted(self) -> bool:
        """Whether it has been evicted. Nothing else moves `requested_at` past `started_at`."""
        return self.started_at is not None and self.started_at < self.requested_at

    @property
    def expires_at(self) -> float | None:
        """The end of its deadline or, once it has run, of its time to live."""
        if self.released:
            return None
        if self.started_at is None:
            return self.vm.deadline and self.requested_at + self.vm.deadline
        return self.vm.ttl and self.started_at + self.vm.ttl

    @property
    def since(self) -> float:
        """When it entered its state."""
        return self.changed_at or self.requested_at

    @property
    def remark(self) -> str:
        """The detail that callers see: why it is paused, or else why its last action failed."""
        return self.why_paused or self.detail

    @property
    def peak(self) -> Shape:
        """Its size, or during a resize the greater of the old and the new amounts."""
        return total([self.shape, self.growth]) if self.resizing else self.shape

    @property
    def growth(self) -> Shape:
        """What its resize adds to its size."""
        return excess(shape_of(self.resizing), self.shape) if self.resizing else ()

    @property
    def home(self) -> str | None:
        """The host that it is confirmed on."""
        return self.host if self.state in RESIDENT else None

    @property
    def waiting_since(self) -> float:
        """For a VM that is yet to start: when it was requested, lost its host, or was retried.

        A deploy that fails, or gives way to another, does not end the wait.
        """
        return max(self.requested_at, self.seen_at, self.retried_at)

    @property
    def cluster(self) -> str | None:
        """The only cluster that it may start in; None is any."""
        return self.vm.cluster or self.last_cluster

    @property
    def stopped_for_eviction(self) -> bool:
        """Whether a preemption has only to terminate it, since it is off or paused."""
        return self.evicting and self.state in (OFF, PAUSED)

    @property
    def failed_moves(self) -> int:
        """How many of its migrations have failed. Zero while `failures` counts other operations."""
        counts_others = self.released or self.evicting or self.restarting
        return 0 if counts_others or self.home is None else self.failures

    @property
    def hard_pin(self) -> str | None:
        """The host that it is pinned to, unless the pin is soft."""
        return None if "pin" in self.vm.soft else self.vm.pin

    @property
    def may_rebalance(self) -> bool:
        """Whether rebalancing may move it. A stopped VM adds no load, and may have local state."""
        return self.state is VMState.RUNNING and (self.facts is None or self.facts.rebalance)
