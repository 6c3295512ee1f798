"""The one place that decides an application's state, and whether it still counts as running.

It looks at each application that a batch has touched, once the batch is over. So no moment in the
middle of a swap or of a release is taken for the application's end.
"""

from collections.abc import Container

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.record import VMState
from vmplan.plan.deadlines import Deadlines
from vmplan.tenants import application as states
from vmplan.tenants.application import ACCEPTED, COMPLETING, FINISHED, NEW, RUNNING
from vmplan.tenants.books import ApplicationChange, Tenants
from vmplan.tenants.tenant import Tenant, exceeds, task_group_of
from vmplan.values import span

LINGER = 30.0
"""How long an application that has nothing left waits for another request."""
KEPT = 3 * 86400.0


class Progress:
    def __init__(self, tenants: Tenants, inventory: Inventory, lifecycle: Lifecycle) -> None:
        self._tenants = tenants
        self._inventory = inventory
        self._lifecycle = lifecycle
        self.deadlines: Deadlines[str] = Deadlines()

    def settle(self, now: float) -> None:
        tenants = self._tenants
        tenants.touched.update(self.deadlines.due(now))
        for name in sorted(tenants.touched):
            self._settle(tenants.applications[name], now)
        tenants.touched.clear()

    def expire(self, tenant: Tenant) -> None:
        """Forget a finished application, and the VMs that it left parked."""
        for vm in sorted(tenant.vms):
            self._lifecycle.follow(self._inventory.vms[vm]._replace(released=True))
        self._enter(tenant, states.EXPIRED)
        self.deadlines.clear(tenant.application.id)
        self._tenants.forget(tenant)

    def renew(self, tenant: Tenant, now: float) -> None:
        """An application that is added again has its full time for the request that follows."""
        if tenant.deadline is not None:
            tenant.deadline = now + LINGER
            self._tenants.touch(tenant, stored=True)

    def _settle(self, tenant: Tenant, now: float) -> None:
        name = tenant.application.id
        if tenant.state is NEW and (tenant.vms or tenant.placeholders):
            self._enter(tenant, ACCEPTED)
        self._follow_gang(tenant, now)
        if tenant.state not in FINISHED:
            self._follow_vms(tenant, now)
        if tenant.state in FINISHED:
            self._park(tenant)
        # Its placeholders reaching zero says nothing: it runs for as long as it holds or awaits.
        resumed = tenant.state is ACCEPTED and tenant.deadline is not None
        self._tenants.track(tenant, tenant.holds or (tenant.tracked and (tenant.pends or resumed)))
        if not tenant.pends:
            self._tenants.hungry.discard(name)
        due = tenant.removed or now >= (tenant.deadline or 0)
        if tenant.state in FINISHED and due and not tenant.placed:
            self.expire(tenant)
        elif times := [
            t for t in (tenant.deadline, tenant.gang_until) if t is not None and t > now
        ]:
            self.deadlines.set(name, min(times))

    def _follow_gang(self, tenant: Tenant, now: float) -> None:
        if tenant.gang_until is None:
            return
        # Until a member is on its way, a gang that loses a host waits for room again.
        whole = tenant.started or bool(tenant.placed) or not tenant.wanted
        if whole != tenant.whole:
            tenant.whole = whole
            self._tenants.changed.add(tenant.application.id)
            self._inventory.openings += 1
        if whole and tenant.state is ACCEPTED:
            self._enter(tenant, RUNNING)
        if whole and len(tenant.takers) < len(tenant.placeholders):
            waiting = (self._inventory.vms[vm] for vm in tenant.waiting)
            sizes = {(task_group_of(r.vm, tenant.task_groups), r.shape) for r in waiting}
            if outgrown := {g for g, shape in sizes if g and exceeds(shape, tenant.size(g))}:
                self._give_up(tenant, outgrown)
        if now >= tenant.gang_until or tenant.removed or not tenant.placeholders:
            self._end_gang(tenant, now)

    def _end_gang(self, tenant: Tenant, now: float) -> None:
        gang = tenant.application.gang
        assert gang is not None
        why = f"its gang had room for {tenant.held} of {len(tenant.placeholders)}"
        why += f" after {span(gang.timeout)}"
        incomplete = not (tenant.whole or tenant.removed)
        if incomplete and gang.hard:
            self._enter(tenant, states.FAILING, detail=why)
        elif incomplete and tenant.state is ACCEPTED:
            self._enter(tenant, states.RESUMING, detail=why)
        self._give_up(tenant, tenant.task_groups)
        tenant.whole, tenant.gang_until = True, None
        self._tenants.changed.add(tenant.application.id)
        if tenant.state is states.FAILING:
            self._enter(tenant, states.FAILED, now + KEPT, why)
        elif tenant.state is states.RESUMING:
            self._enter(tenant, ACCEPTED, now + LINGER, why)

    def _follow_vms(self, tenant: Tenant, now: float) -> None:
        over = tenant.removed or (tenant.deadline is not None and now >= tenant.deadline)
        if tenant.state is ACCEPTED and tenant.deadline is not None and (tenant.vms or over):
            tenant.deadline = None
            self._tenants.changed.add(tenant.application.id)
        if (tenant.state is ACCEPTED and tenant.placed) or (
            tenant.state is COMPLETING and tenant.vms
        ):
            self._enter(tenant, RUNNING)
        awaited = (tenant.placeholders and not tenant.started) or tenant.deadline is not None
        open_ = tenant.state in (ACCEPTED, RUNNING) or (tenant.state is NEW and tenant.removed)
        if open_ and not (tenant.vms or awaited):
            self._enter(tenant, COMPLETING, now + LINGER)
            over = tenant.removed
        if tenant.state is COMPLETING and over:
            self._give_up(tenant, tenant.task_groups)
            tenant.gang_until = None
            self._enter(tenant, states.COMPLETED, now + KEPT)

    def _park(self, tenant: Tenant) -> None:
        why = f"application {tenant.application.id} is {tenant.state}: {tenant.detail}"
        for vm in sorted(tenant.waiting):
            record = self._inventory.vms[vm]
            self._lifecycle.follow(record._replace(state=VMState.PARKED, detail=why))

    def _give_up(self, tenant: Tenant, task_groups: Container[str]) -> None:
        """Release the placeholders of some task groups, but for those that a VM is taking."""
        for index, placeholder in list(tenant.placeholders.items()):
            if placeholder.taker is None and placeholder.task_group in task_groups:
                self._tenants.set_placeholder(tenant, index, None)
                tenant.timed_out += 1

    def _enter(
        self,
        tenant: Tenant,
        state: states.ApplicationState,
        deadline: float | None = None,
        detail: str = "",
    ) -> None:
        if (tenant.state, state) not in states.TRANSITIONS:
            raise AssertionError(f"{tenant.application} cannot go from {tenant.state} to {state}")
        tenant.state, tenant.deadline, tenant.detail = state, deadline, detail
        self._tenants.changed.add(tenant.application.id)
        self._tenants.journal.append(ApplicationChange(tenant.application.id, state, detail))
