"""What one batch changed, as events for those who follow along."""

from collections.abc import Iterator
from typing import Literal

import attrs

from vmplan.cluster.host_status import HostChange
from vmplan.cluster.record import VMRecord
from vmplan.plan.action import Action, without_data
from vmplan.plan.plans import PlanState
from vmplan.plan.states import ActionRecord
from vmplan.state.state import State
from vmplan.tenants.books import ApplicationChange


@attrs.frozen(kw_only=True)
class Event:
    """Something entered a new state, or a host changed, and that is committed."""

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


@attrs.frozen
class Journal:
    """The changes of state in one batch. They become events only if someone listens."""

    time: float
    actions: list[ActionRecord]
    vms: list[VMRecord]
    hosts: list[HostChange]
    plans: list[tuple[int, PlanState]]
    applications: list[ApplicationChange]

    @classmethod
    def of(cls, state: State, now: float) -> "Journal":
        plans = state.ledger.plans
        moved = [
            (plan_id, after)
            for plan_id, before in plans.changed.items()
            if plan_id in plans.records and (after := plans.records[plan_id].state) is not before
        ]
        inventory = state.inventory
        return cls(
            now,
            state.ledger.journal,
            inventory.journal,
            inventory.host_journal,
            moved,
            state.tenants.journal,
        )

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
                vm=action.vm,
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
