"""The one place that decides an application's state, and whether it still counts as running.

Applications are settled only at the end of a batch. In the middle of a swap or a release, an
application can briefly look as if it had ended.
"""

from collections import Counter
from collections.abc import Container

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import Expiry, VMEvent
from vmplan.cluster.wakeups import Timer, Wake
from vmplan.tenants import application as states
from vmplan.tenants.application import ACCEPTED, COMPLETING, FINISHED, NEW, RUNNING, Gang
from vmplan.tenants.record import ApplicationRecord, exceeds, task_group_of
from vmplan.tenants.registry import ApplicationChange, Tenants
from vmplan.values import span

_LINGER = 30.0
"""How long an application that has nothing left waits for another request."""
RETENTION = 3 * 86400.0
"""How long a finished application is remembered."""
_REASONS = {
    ACCEPTED: "request",
    RUNNING: "active",
    COMPLETING: "idle",
    states.COMPLETED: "idle",
    states.EXPIRED: "retention",
}


class Progress:
    def __init__(self, tenants: Tenants, inventory: Inventory) -> None:
        self._tenants = tenants
        self._inventory = inventory
        self._wakeups = inventory.wakeups

    def settle(self, now: float) -> None:
        for name in sorted(self._tenants.touched):
            self._settle(self._tenants.applications[name], now)
        self._tenants.touched.clear()

    def expire(self, app: ApplicationRecord) -> None:
        """Forget a finished application, and the VMs that it left parked."""
        for vm in sorted(app.vms):
            self._inventory.put(self._inventory.vms[vm]._replace(released=True))
        self._enter(app, states.EXPIRED)
        self._wakeups.clear_timer(Timer.APPLICATION, app.application.id)
        self._tenants.forget(app)

    def renew(self, app: ApplicationRecord, now: float) -> None:
        """Restart the timeout of an application that is added again, since a request follows."""
        if app.deadline is not None:
            app.deadline = now + _LINGER
            self._tenants.touch(app, stored=True)

    def _settle(self, app: ApplicationRecord, now: float) -> None:
        if app.state is NEW and (app.vms or app.placeholders):
            self._enter(app, ACCEPTED)
        if app.application.gang is not None:
            self._update_gang(app, app.application.gang, now)
        if app.state not in FINISHED:
            self._update_state(app, now)
        if app.state in FINISHED:
            self._park_waiting(app, now)
        # An application that has begun to run keeps counting while it holds or awaits anything.
        resumed = app.state is ACCEPTED and app.deadline is not None
        awaits = bool(app.waiting or app.wanted or resumed)
        self._tenants.track(app, app.holds_resources or (app.tracked and awaits))
        due = app.removed or now >= (app.deadline or 0)
        if app.state in FINISHED and due and not app.placed:
            self.expire(app)
        elif times := [t for t in (app.deadline, app.gang_until) if t is not None and t > now]:
            self._wakeups.set_timer(Timer.APPLICATION, app.application.id, min(times))

    def _update_gang(self, app: ApplicationRecord, gang: Gang, now: float) -> None:
        if app.state not in FINISHED and not (app.placed or app.removed):
            self._regroup(app, gang, now)
        # A gang that loses a host waits for room again, unless one of its VMs has been placed.
        # One that is being preempted starts nothing until all its VMs have left.
        whole = not app.evicting and (app.started or bool(app.placed) or not app.wanted)
        if whole != app.whole:
            app.whole = whole
            self._tenants.changed.add(app.application.id)
            self._wakeups.wake(Wake.PROGRESS)
        if app.reserved_until and not (app.gang_waits and app.wanted):
            self._tenants.set_reservation(app, "", Expiry())
        if app.gang_until is None:
            return
        if whole and app.state is ACCEPTED:
            self._enter(app, RUNNING)
        # The placeholders of a hard gang that has yet to start grow instead.
        if whole and len(app.takers) < len(app.placeholders) and not (gang.hard and app.gang_waits):
            waiting = self._tenants.waiting_vms(app)
            sizes = {(task_group_of(r.vm, app.task_groups), r.shape) for r in waiting}
            if outgrown := {g for g, shape in sizes if g and exceeds(shape, app.size(g))}:
                self._release_placeholders(app, outgrown)
        if now >= app.gang_until or app.removed or not app.placeholders:
            self._end_gang(app, gang, now)

    def _regroup(self, app: ApplicationRecord, gang: Gang, now: float) -> None:
        """Form a gang anew once it has lost all its hosts. A hard gang then never times out."""
        if not (app.started or (app.regrouped and app.placeholders)):
            # A hard gang may have given placeholders up while its first deploys were under way.
            counts = app.counts
            if gang.hard and 0 < len(app.placeholders) < sum(counts.values()):
                self._tenants.form_gang(app, counts, now)
                self._wakeups.wake(Wake.PROGRESS)
            return
        ran = (r.vm for r in self._tenants.waiting_vms(app) if r.started_at is not None)
        found = Counter(task_group_of(vm, app.task_groups) for vm in ran)
        counts = {name: min(group.count, found[name]) for name, group in app.task_groups.items()}
        size = sum(counts.values())
        # A member may be released meanwhile, or be tried again after it was parked.
        resized = size < len(app.placeholders) or (gang.hard and size > len(app.placeholders))
        if (app.started and size > 1) or (not app.started and resized):
            app.started, app.regrouped = False, True
            self._tenants.form_gang(app, counts, now)
            self._wakeups.wake(Wake.PROGRESS)
        elif gang.hard and not app.started and now >= (app.gang_until or 0):
            app.gang_until = now + gang.timeout
            self._tenants.changed.add(app.application.id)

    def _end_gang(self, app: ApplicationRecord, gang: Gang, now: float) -> None:
        why = f"its gang held room for {self._tenants.gang_room(app)} of {len(app.placeholders)}"
        why += f" after {span(gang.timeout)}"
        incomplete = not (app.whole or app.removed or app.evicting)
        self._release_placeholders(app, app.task_groups)
        app.whole, app.gang_until = not app.evicting, None
        self._tenants.set_reservation(app, "", Expiry())
        if incomplete and gang.hard:
            self._enter(app, states.FAILING, detail=why)
            self._enter(app, states.FAILED, now + RETENTION, why)
        elif incomplete and app.state is ACCEPTED:
            self._enter(app, states.RESUMING, detail=why)
            self._enter(app, ACCEPTED, now + _LINGER, why)

    def _update_state(self, app: ApplicationRecord, now: float) -> None:
        time_is_up = app.removed or (app.deadline is not None and now >= app.deadline)
        if app.state is ACCEPTED and app.deadline is not None and (app.vms or time_is_up):
            app.deadline = None
            self._tenants.changed.add(app.application.id)
        if (app.state is ACCEPTED and app.placed) or (app.state is COMPLETING and app.vms):
            self._enter(app, RUNNING)
        awaited = (app.placeholders and not app.started) or app.deadline is not None
        active = app.state in (ACCEPTED, RUNNING) or (app.state is NEW and app.removed)
        if active and not (app.vms or awaited):
            self._enter(app, COMPLETING, now + _LINGER)
            time_is_up = app.removed
        if app.state is COMPLETING and time_is_up:
            self._release_placeholders(app, app.task_groups)
            app.gang_until = None
            self._enter(app, states.COMPLETED, now + RETENTION)

    def _park_waiting(self, app: ApplicationRecord, now: float) -> None:
        why = f"application {app.application.id} is {app.state}: {app.detail}"
        for vm in sorted(app.waiting):
            record = self._inventory.vms[vm]
            self._inventory.put(record.after(VMEvent.GIVEN_UP, now, "application", detail=why))

    def _release_placeholders(self, app: ApplicationRecord, task_groups: Container[str]) -> None:
        """Release the placeholders of some task groups, except those that a VM is taking."""
        for index, placeholder in list(app.placeholders.items()):
            if placeholder.taker is None and placeholder.task_group in task_groups:
                self._tenants.set_placeholder(app, index, None)
                app.timed_out += 1

    def _enter(
        self,
        app: ApplicationRecord,
        state: states.ApplicationState,
        deadline: float | None = None,
        detail: str = "",
    ) -> None:
        if (app.state, state) not in states.TRANSITIONS:
            raise AssertionError(f"{app.application} cannot go from {app.state} to {state}")
        app.state, app.deadline, app.detail = state, deadline, detail
        self._tenants.changed.add(app.application.id)
        if app.removed:
            reason = "removed"
        elif detail:  # Only the timeout of a gang comes with a detail.
            reason = "timeout"
        else:
            reason = _REASONS[state]
        self._tenants.journal.append(ApplicationChange(app.application.id, state, reason, detail))
