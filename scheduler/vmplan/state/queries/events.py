"""Events, the checkpoint from which a client follows them, and the journal that they come from."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from vmplan.cluster.host import HostUsage
from vmplan.plan.action import Action, verb, without_host
from vmplan.plan.states import LIVE
from vmplan.state.drains import DrainChange
from vmplan.state.persistence.rows import shown_fields
from vmplan.state.queries.vms import VMStatus
from vmplan.state.state import State

EventKind = Literal["action", "plan", "vm", "host", "application", "drain"]
"""What an event can be about: the values of `Event.kind`."""
EventState = Literal[
    "waiting", "ready", "applying", "done", "error", "timeout", "cancelled", "proposed",
    "starting", "running", "paused", "off", "parked", "gone",
    "active", "draining", "decommissioned",
    "new", "accepted", "completing", "completed", "resuming", "failing", "failed", "expired",
    "moving", "blocked",
]  # fmt: skip
"""The states of every kind. Type checkers catch a misspelt literal, but not a misspelt enum."""


@attrs.frozen(kw_only=True)
class Event:
    """A committed change: something entered a new state, or a host or a VM's size changed."""

    seq: int
    """Its sequence number: that of the event before it, plus one."""
    time: float
    """When it was committed, in seconds since the epoch."""
    kind: EventKind
    """What it is about. That decides which of the fields below are set."""
    state: EventState
    """An `ActionState`, `PlanState`, `VMState`, `HostState` or `ApplicationState`, or a drain's."""
    reason: str
    """Why, in one word."""
    vm: str | None = None
    host: str | None = None
    plan: int | None = None
    """The plan's ID, in the events of a plan and of its actions."""
    action: Action | None = None
    application: str | None = None
    resources: Mapping[str, float] | None = attrs.field(default=None, hash=False)
    """Of a VM: the size that it is counted with."""
    change: str = ""
    """Of a host: added, removed, schedulability, capacity, labels, cluster, occupied, images,
    reserved or unreserved."""
    detail: str = ""
    """More in prose, such as a driver's error or why a VM is paused."""

    def as_dict(self) -> dict[str, Any]:
        """The event as plain data, for `json.dumps`."""
        return shown_fields(self)


@attrs.frozen(kw_only=True)
class Checkpoint:
    """VMs and hosts as committed after the event numbered `seq` and before the next."""

    seq: int
    origin: str
    """Names the database that the number belongs to."""
    vms: list[VMStatus]
    hosts: list[HostUsage]


class Journal:
    """The changes of state in one batch."""

    def __init__(self, state: State, now: float, drains: Sequence[DrainChange] = ()) -> None:
        self.time = now
        self.actions = state.ledger.journal
        self.vms = state.inventory.journal
        self.hosts = state.inventory.host_journal
        self.applications = state.tenants.journal
        self.drains = drains
        plans = state.ledger.plans
        self.plans = [
            (plan_id, before, after)
            for plan_id, before in plans.changed.items()
            if plan_id in plans.records and (after := plans.records[plan_id].state) is not before
        ]


def in_words(event: Event) -> tuple[str, str, str]:
    """An event's state, reason and detail for people. The reason is empty if it adds nothing."""
    reason, detail = event.reason, event.detail
    if event.kind == "action" and event.action is not None:
        detail = without_host(event.action, detail)
        # An action's reason is why it exists, which says nothing of how it ended.
        reason = reason if event.state in LIVE and reason != verb(event.action) else ""
    elif event.change == "schedulability" and reason in detail:
        reason = ""
    # A host is `draining` whenever it takes no new VMs, also with no drain.
    return "closed" if event.state == "draining" else str(event.state), reason, detail
