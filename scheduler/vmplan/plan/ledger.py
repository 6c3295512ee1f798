"""The executor's state: every action that is live or has an unknown outcome.

Each change of state goes through `_move`, which updates the slots, the queue, the deadlines, the
plans' counts and the journal. A settled action is dropped at once, and remains only in its plan's
counts, in `recent` and in the history.
"""

from collections.abc import Collection, Iterable
from typing import Protocol

import attrs

from vmplan.collector import untrack
from vmplan.plan.action import BASIC_OPERATIONS, Action, Cause, Outcome, numbered, unsupported
from vmplan.plan.dispatch import Dispatcher
from vmplan.plan.limits import Limits
from vmplan.plan.plans import PlanRecord, Plans
from vmplan.plan.recent import RecentActions
from vmplan.plan.slots import Caps
from vmplan.plan.states import (
    APPLYING,
    CANCELLED,
    DONE,
    ERROR,
    FINAL,
    READY,
    TIMEOUT,
    UNSENT,
    UNSETTLED,
    WAITING,
    ActionRecord,
    ActionState,
    Blamed,
    Claim,
    record_of,
)
from vmplan.plan.tiers import TIERS
from vmplan.plan.watchdog import Watchdog


class Guard(Protocol):
    """The ledger's link to the hosts and VMs. A bare `Executor` has none."""

    def stale(self, record: ActionRecord) -> str | None:
        """Why an action must be cancelled instead of sent now, or None if it may be sent."""

    def rank(self, action: Action, vm: str) -> float:
        """An action's fair-share rank among READY actions, by `vm`'s tenant. Age breaks ties."""

    def book(self, record: ActionRecord) -> None:
        """Update the hosts' accounts to match an action's claim and state."""

    def load(self, record: ActionRecord) -> None:
        """Restore an open action of an earlier run."""

    def observe(self, old: ActionState | None, record: ActionRecord) -> None:
        """Called for each change of state. `old` is None for a new action."""


class Ledger:
    def __init__(
        self,
        limits: Limits,
        guard: Guard | None = None,
        operations: Collection[str] = BASIC_OPERATIONS,
    ) -> None:
        self.limits = limits
        self.operations = frozenset(operations)
        """The operations that the driver has declared."""
        self.next_id = 1
        self.paused = False
        self.records: dict[int, ActionRecord] = {}
        self.chains: dict[str, tuple[int, ...]] = {}
        """Each VM's actions in `records`, in the order in which they run."""
        self.by_host: dict[str, dict[int, None]] = {}
        """The actions in `records` that have each host as their host or source, oldest first."""
        self.unsettled: dict[int, None] = {}
        """The actions that are APPLYING or TIMEOUT, in the order in which they were sent."""
        self.unmet: dict[int, set[int]] = {}
        """The dependencies that each WAITING action still has."""
        self.unreachable: set[str] = set()
        self.held: set[int] = set()
        """The READY actions that are not queued for slots, because a host is unreachable."""
        self.aborting: set[int] = set()
        """The unsettled actions that the driver is to stop."""
        self.recent = RecentActions(limits.history)
        self.plans = Plans()
        self.caps = Caps(limits)
        self.journal: list[ActionRecord] = []
        """Every change of state since the last commit."""
        self.changed: set[int] = set()
        """The actions to write at the next commit."""
        self.dispatcher = Dispatcher(self.caps, limits.patience, self.changed.add)
        self.watchdog = Watchdog(limits)
        self._guard = guard
        self._dependants: dict[int, list[int]] = {}

    def append(
        self,
        action: Action,
        after: list[int],
        cause: Cause,
        claim: Claim,
        plan: PlanRecord,
        now: float,
    ) -> Action:
        """Give an action its ID and add it to a plan. Each of `after` is live or done."""
        action = numbered(action, self.next_id, tuple(after), cause)
        self.next_id += 1
        held = not plan.approved or not self.records.keys().isdisjoint(after)
        state = WAITING if held else READY
        record = record_of(
            action, plan.id, state, now, now, None, 0, None, "", "host", claim, False, ""
        )
        self._track(record)
        self._enter(record)
        self._note(None, record)
        return action

    def load(self, records: list[ActionRecord], now: float) -> None:
        """Restore the records of an earlier run. They must be in the order of their IDs."""
        for record in records:
            self._track(record)
            if record.aborting:
                self.aborting.add(record.action.id)
            if self._guard:
                self._guard.load(record)
        for record in sorted(records, key=lambda record: record.changed_at):
            self._enter(record)
            if record.deadline is not None:
                # However long we were down, allow time for one probe before the action times out.
                grace = now + self.limits.probe_timeout
                self.watchdog.watch(record.action.id, max(record.deadline, grace))

    def replace_limits(self, limits: Limits, now: float) -> None:
        """Switch to new limits. Actions in flight continue, even above a lower cap."""
        applying = [r for i in self.unsettled if (r := self.records[i]).state is APPLYING]
        self.limits, self.caps = limits, Caps(limits)
        self.dispatcher.replace_caps(self.caps, limits.patience)
        for record in applying:
            self._occupy(record.action)
        for record in self.watchdog.replace_limits(limits, applying, now):
            self._amend(record)
        self.recent.resize(limits.history)

    def dispatch(self, now: float) -> list[Action]:
        """Mark the actions that have slots as APPLYING, and return them to send after commit."""
        sent: list[Action] = []
        if self.paused:
            return sent
        for action in self.dispatcher.starving(now):
            self.dispatcher.keep(action)
        for action in self.dispatcher.sendable():
            record = self.records[action.id]
            if action.operation not in self.operations:
                self._end(record, CANCELLED, now, f"stale: {unsupported(action.operation)}")
            elif self._guard and (why := self._guard.stale(record)):
                self._end(record, CANCELLED, now, f"stale: {why}")
            else:
                deadline = now + self.limits.timeout_of(action.operation)
                self._move(record, record.moved(APPLYING, now, deadline=deadline))
                sent.append(action)
                self.dispatcher.hurry_overtaken(action, now)
        return sent

    def report(
        self,
        action_id: int,
        outcome: Outcome,
        now: float,
        detail: str = "",
        blame: Blamed = "host",
    ) -> bool:
        """Record a result for an action that was sent. False if that changes nothing."""
        record = self.records.get(action_id)
        if record is None or not record.sends:
            return False
        new_detail = detail not in ("", record.detail)
        if outcome is Outcome.DONE:
            self._end(record, DONE, now, detail)
        elif record.aborting and outcome in (Outcome.FAILED, Outcome.ABSENT):
            self._end(record, ERROR, now, f"aborted: {detail}".removesuffix(": "), "operator")
        elif outcome is Outcome.FAILED:
            self._end(record, ERROR, now, detail or "failed, with no reason given", blame)
        elif outcome is Outcome.ABSENT:
            self._end(record, ERROR, now, detail or "it never took effect")
        elif outcome is Outcome.RUNNING and record.state is APPLYING:
            deadline = now + self.limits.timeout_of(record.action.operation)
            progress = detail or record.progress
            self._amend(attrs.evolve(record, deadline=deadline, detail="", progress=progress))
            self.watchdog.watch(action_id, deadline)
        elif outcome is Outcome.UNKNOWN and record.state is not READY and new_detail:
            self._amend(attrs.evolve(record, detail=detail))
        else:
            return False
        return True

    def probed(
        self,
        asked: ActionRecord,
        outcome: Outcome,
        now: float,
        detail: str = "",
        blame: Blamed = "host",
    ) -> None:
        """Record a probe's answer.

        Unlike in `report`, ABSENT makes the action READY again, and RUNNING counts only until
        `max_duration`.
        """
        record = self.records.get(asked.action.id)
        if record is None:
            return
        action_id = record.action.id
        if outcome is Outcome.DONE:
            self.report(action_id, outcome, now)
        elif outcome is Outcome.FAILED:
            detail = "; ".join(filter(None, [detail, record.detail]))
            self.report(action_id, outcome, now, detail, blame)
        elif record.sends != asked.sends or record.state is READY:
            return
        elif outcome is Outcome.ABSENT and record.state is TIMEOUT:
            self.report(action_id, outcome, now)
        elif outcome is Outcome.ABSENT:
            self._move(record, record.moved(READY, now, record.detail))
            if record.aborting:
                self.cancel(action_id, now, "aborted before it took effect", "operator")
        elif record.state is APPLYING:
            self._still_applying(record, outcome, now, detail)

    def expire(self, now: float, *, probes: bool = False) -> None:
        """Time out the actions past their deadline, and drop the plans that nobody approved.

        With `probes`, an action that was not probed lately first gets a last probe.
        """
        for action_id in self.watchdog.due(now):
            record = self.records[action_id]
            if (deadline := self.watchdog.deadline(record)) > now:
                self._amend(attrs.evolve(record, deadline=deadline))
                self.watchdog.watch(action_id, deadline)
            elif not (probes and self.watchdog.allow_final_probe(record, now)):
                why = record.detail or self.watchdog.why_timed_out(record, now)
                self._end(record, TIMEOUT, now, why)
        self.expire_plans(now)

    def expire_plans(self, now: float) -> None:
        for plan in list(self.plans.open.values()):
            if plan.expires_at is not None and plan.expires_at <= now:
                self.cancel_plan(plan, now, "its plan expired unapproved")

    def approve(self, plan: PlanRecord, now: float) -> None:
        self.plans.approve(plan, now)
        for record in self._members(plan):
            self._release(record.action.id, now)

    def cancel(self, action_id: int, now: float, why: str, blame: Blamed = "host") -> list[int]:
        """Cancel an action unless it was sent. Returns its ID and those of cancelled dependants."""
        record = self.records.get(action_id)
        if record is None or record.state not in UNSENT:
            return []
        return [action_id, *self._end(record, CANCELLED, now, why, blame)]

    def cancel_plan(
        self, plan: PlanRecord, now: float, why: str, blame: Blamed = "host"
    ) -> list[int]:
        return self.cancel_all((r.action.id for r in self._members(plan)), now, why, blame)

    def cancel_all(self, ids: Iterable[int], now: float, why: str, blame: Blamed) -> list[int]:
        # Newest first, so that each action gets this reason and not "its dependency was cancelled".
        last_first = sorted(ids, reverse=True)
        return sorted(i for each in last_first for i in self.cancel(each, now, why, blame))

    def abort(self, action_id: int) -> None:
        """Mark an action for the driver's `abort`, if it was sent and has no result."""
        record = self.records.get(action_id)
        if record is not None and record.state in UNSETTLED and not record.aborting:
            self._amend(attrs.evolve(record, aborting=True))
            self.aborting.add(action_id)

    def note_progress(self, action_id: int, progress: str) -> None:
        record = self.records.get(action_id)
        if record is not None and record.state in UNSETTLED and record.progress != progress:
            self._amend(attrs.evolve(record, progress=progress))

    def set_unreachable(self, host: str, unreachable: bool) -> None:
        """While a host is unreachable, its actions hold no slot of the cluster and are not sent."""
        if unreachable:
            self.unreachable.add(host)
        else:
            self.unreachable.discard(host)
        for record in self.on_host(host):
            action = record.action
            if record.state is READY and self._cut_off(action) != (action.id in self.held):
                self._dequeue(action)
                self._enqueue(record)
            elif record.state is APPLYING:
                self._occupy(action)

    def lost_host(self, held: Action) -> str:
        """The unreachable host that a held action waits for."""
        return held.source if held.source and held.host not in self.unreachable else held.host

    def resize_claim(self, action_id: int, claim: Claim) -> None:
        self._amend(record := attrs.evolve(self.records[action_id], claim=claim))
        if self._guard:
            self._guard.book(record)

    def find(self, action_id: int) -> ActionRecord | None:
        """The record of an action that is open, or was settled recently."""
        return self.records.get(action_id) or self.recent.records.get(action_id)

    def dependants(self, action_id: int) -> list[Action]:
        """The actions that still wait for this one."""
        others = self._dependants.get(action_id, ())
        return [self.records[other].action for other in others if other in self.unmet]

    def on_host(self, host: str) -> list[ActionRecord]:
        """The open actions to, on or from a host, oldest first."""
        return [self.records[action_id] for action_id in self.by_host.get(host, ())]

    def _members(self, plan: PlanRecord) -> list[ActionRecord]:
        return [record for record in self.records.values() if record.plan == plan.id]

    def _still_applying(
        self, record: ActionRecord, outcome: Outcome, now: float, detail: str
    ) -> None:
        """Record a probe's RUNNING, whose detail is the progress, or its UNKNOWN."""
        action_id, watchdog = record.action.id, self.watchdog
        if outcome is Outcome.RUNNING:
            watchdog.heard(action_id, now)
            doubt, progress = "", detail or record.progress
        elif action_id in watchdog.final_probes:
            why = record.detail or detail or watchdog.why_timed_out(record, now)
            self._end(record, TIMEOUT, now, why)
            return
        else:
            watchdog.not_heard(action_id, now)
            doubt, progress = record.detail or detail, record.progress
        deadline = watchdog.to_store(record)
        watchdog.watch(action_id, deadline)
        if (doubt, progress, deadline) != (record.detail, record.progress, record.deadline):
            self._amend(attrs.evolve(record, detail=doubt, progress=progress, deadline=deadline))

    def _end(
        self,
        record: ActionRecord,
        state: ActionState,
        now: float,
        why: str,
        blame: Blamed = "host",
    ) -> list[int]:
        """End an action, and free or cancel its dependants. Returns those cancelled."""
        self._move(record, record.moved(state, now, why, None, blame))
        dependants = self._dependants.pop(record.action.id, [])
        cancelled = []
        if dependants and record.action.is_prefetch:
            blame = "host"  # Cancelling a download does not cancel the requests of its VMs.
        for action_id in dependants:
            if action_id not in self.unmet:
                continue
            if state is DONE:
                self.unmet[action_id].remove(record.action.id)
                self._release(action_id, now)
            else:
                follower = self.records[action_id]
                why = f"it depends on {record.action}, which ended in {state}"
                self._move(follower, follower.moved(CANCELLED, now, why, None, blame))
                cancelled.append(action_id)
                dependants += self._dependants.pop(action_id, [])
        return cancelled

    def _release(self, action_id: int, now: float) -> None:
        record = self.records[action_id]
        if not self.unmet[action_id] and self.plans.records[record.plan].approved:
            self._move(record, ready := record.moved(READY, now))
            untrack(ready)

    def _track(self, record: ActionRecord) -> None:
        action = record.action
        self.records[action.id] = record
        untrack(action)
        untrack(record)
        if action.vm:
            self.chains[action.vm] = untrack((*self.chains.get(action.vm, ()), action.id))
        self.by_host.setdefault(action.host, {})[action.id] = None
        if action.source is not None:
            self.by_host.setdefault(action.source, {})[action.id] = None

    def _prune(self, action: Action) -> None:
        del self.records[action.id]
        self.aborting.discard(action.id)
        if action.vm:
            if len(chain := self.chains[action.vm]) == 1:
                del self.chains[action.vm]
            else:
                self.chains[action.vm] = tuple(other for other in chain if other != action.id)
        for host in action.host, action.source:
            if host is not None:
                del self.by_host[host][action.id]
                if not self.by_host[host]:
                    del self.by_host[host]

    def _move(self, old: ActionRecord, new: ActionRecord) -> None:
        action = new.action
        self.records[action.id] = new
        # Entering first means that a sent action holds its slots before the next is woken.
        self._enter(new)
        if old.state is WAITING:
            del self.unmet[action.id]
        elif old.state is READY:
            self._dequeue(action)
        elif old.state is APPLYING:
            self.dispatcher.vacate(action)
            self.watchdog.forget(action.id)
        self._note(old.state, new)

    def _enter(self, record: ActionRecord) -> None:
        action, state = record.action, record.state
        if state is WAITING:
            self.unmet[action.id] = {i for i in map(int, action.after) if i in self.records}
            for earlier in self.unmet[action.id]:
                self._dependants.setdefault(earlier, []).append(action.id)
                if (awaited := self.records[earlier].action).is_prefetch:
                    self._inherit_priority(awaited, action)
        elif state is READY:
            self.unsettled.pop(action.id, None)
            self._enqueue(record)
        elif state in FINAL:
            self.unsettled.pop(action.id, None)
            self._prune(action)
            self.recent.add(untrack(record))
        else:
            self.unsettled[action.id] = None
            if record.deadline is not None:
                self._occupy(action)
                self.watchdog.watch(action.id, record.deadline)

    def _cut_off(self, action: Action) -> bool:
        """Whether an action needs an unreachable host. A fence does not."""
        lost = action.host in self.unreachable or action.source in self.unreachable
        return lost and not action.is_fence

    def _enqueue(self, record: ActionRecord) -> None:
        action = record.action
        if self.unreachable and self._cut_off(action):
            self.held.add(action.id)
            return
        rank = self._guard.rank(action, action.vm) if self._guard else 0
        self.dispatcher.add(action, record.changed_at, rank)
        if action.is_prefetch:
            for dependant in self.dependants(action.id):
                self._inherit_priority(action, dependant)

    def _inherit_priority(self, prefetch: Action, dependant: Action) -> None:
        """Give a prefetch the priority, tier and rank of an action that waits for it, if better."""
        if self.dispatcher.queued(prefetch):
            rank = self._guard.rank(prefetch, dependant.vm) if self._guard else 0
            self.dispatcher.promote(prefetch, dependant.priority, TIERS[dependant.cause], rank)

    def _dequeue(self, action: Action) -> None:
        if action.id in self.held:
            self.held.remove(action.id)
        else:
            self.dispatcher.remove(action)

    def _occupy(self, action: Action) -> None:
        self.dispatcher.occupy(action)
        if self.unreachable and self._cut_off(action):
            self.dispatcher.vacate_cluster(action)

    def _amend(self, record: ActionRecord) -> None:
        self.records[record.action.id] = record
        self.changed.add(record.action.id)

    def _note(self, old: ActionState | None, record: ActionRecord) -> None:
        self.changed.add(record.action.id)
        self.journal.append(record)
        self.plans.count(record.plan, old, record.state, record.changed_at)
        if self._guard:
            self._guard.observe(old, record)
