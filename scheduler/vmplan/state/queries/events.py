"""The changes of one batch, as events for subscribers."""

from collections.abc import Iterator
from typing import Literal

import attrs

from vmplan.plan.action import Action, without_data
from vmplan.state.state import State


@attrs.frozen(kw_only=True)
class Event:
    """A committed change: something entered a new state, or a host changed."""

    time: float
    kind: Literal["action", "plan", "vm", "host", "application"]
    state: str
    """An `ActionState`, a `PlanState`, a `VMState`, a `HostState` or an `ApplicationState`."""
    vm: str | None = None
    host: str | None = None
    plan: int | None = None
    action: Action | None = None
    application: str | None = None
    change: str = ""
    """Of a host: added, removed, schedulability, capacity, labels, cluster, occupied, images,
    reserved or unreserved."""
    detail: str = ""


class Journal:
    """The changes of state in one batch. They become events only if there is a subscriber."""

    def __init__(self, state: State, now: float) -> None:
        self.time = now
        self.actions = state.ledger.journal
        self.vms = state.inventory.journal
        self.hosts = state.inventory.host_journal
        self.applications = state.tenants.journal
        plans = state.ledger.plans
        self.plans = [
            (plan_id, after)
            for plan_id, before in plans.changed.items()
            if plan_id in plans.records and (after := plans.records[plan_id].state) is not before
        ]

    def events(self) -> Iterator[Event]:
        now = self.time
        for change in self.hosts:
            yield Event(time=now, kind="host", **change._asdict())
        for record in self.actions:
            action = record.action
            yield Event(
                time=now,
                kind="action",
                state=record.state,
                vm=action.vm or None,
                host=action.host,
                plan=record.plan,
                action=without_data(action),
                detail=record.detail,
            )
        for vm in self.vms:
            yield Event(
                time=now, kind="vm", state=vm.state, vm=vm.vm.id, host=vm.host, detail=vm.detail
            )
        for plan_id, state in self.plans:
            yield Event(time=now, kind="plan", state=state, plan=plan_id)
        for moved in self.applications:
            yield Event(time=now, kind="application", **moved._asdict())
