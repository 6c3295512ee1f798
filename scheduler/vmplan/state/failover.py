"""Failover: power off a host that has been unreachable for `fence_after`, and then restart its VMs.

There are two ways to do harm, and each has one guard:

- A VM runs twice if its host is wrongly believed to be off. So only `take_results` fences a host,
  and only on a DONE that cannot be out of date.
- A healthy host is powered off if the fault is ours. So only `review` adds a fence, and only on a
  fresh inventory that shows no outage. It runs before the dispatch after every such change, and
  cancels each unsent fence that it would not add now.
"""

import math

from vmplan.backoff import backoff
from vmplan.cluster.host import HostBook
from vmplan.cluster.host_status import Failover, Hold, HostChange, HostStatus
from vmplan.cluster.outages import Outage, outages
from vmplan.cluster.record import VMRecord
from vmplan.cluster.wakeups import Timer
from vmplan.plan.action import Action, Cause, Outcome
from vmplan.plan.states import (
    APPLYING,
    CANCELLED,
    DONE,
    LIVE,
    READY,
    TIMEOUT,
    ActionRecord,
    ActionState,
)
from vmplan.plan.submission import Plan
from vmplan.planners.losses.roster import restarts
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply
from vmplan.state.commands.alerts import set_alert
from vmplan.state.commands.hosts import Fence
from vmplan.state.fence_outcomes import FenceOutcome, outcome_of_fence
from vmplan.state.prospects import Prospects
from vmplan.state.stale_actions import follow_reachability
from vmplan.state.state import State
from vmplan.state.sync.report import InventoryReport
from vmplan.state.sync.watermarks import SLACK
from vmplan.values import some, span

_INVENTORY_GRACE = 60.0
"""An inventory is fresh for `fence_after` seconds, and this many more."""
_AFTER_A_BREAK = 0.25
"""The share of `fence_after` for which a host is watched again after a break in inventories."""
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 300.0
_MOST_IN_DOUBT = 3
"""How many timed-out fences of one host are kept open for a late result."""
_REASONS = {
    Failover.NEEDLESS: "it is not powered off, since it has no VM to restart elsewhere",
    Failover.TIMING: "it is powered off if it stays unreachable",
    Failover.OUTAGE: "it is not powered off, since too many hosts are out of reach at once",
    Failover.NO_INVENTORY: "it is not powered off until an inventory shows it still unreachable",
    Failover.NO_AGENT: "it has no fence agent; cut its power yourself, and then `vmplan fence` it",
    Failover.DUE: "it is fenced once the driver confirms that it is powered off",
}
_OUTCOMES = {
    FenceOutcome.MIGRATING: "stays as it is until its migration has a result",
    FenceOutcome.ENDED: "is gone",
    FenceOutcome.PREEMPTED: "waits for a host again",
    FenceOutcome.FORGOTTEN: 'is forgotten, since it has on_lost="forget"',
    FenceOutcome.PARKED: "is parked, since it is to be off",
    FenceOutcome.TWIN: "stays down while a second copy of it may run",
}


def note_inventory(state: State, report: InventoryReport, now: float) -> None:
    """Note that an inventory has just brought the hosts' status up to date."""
    fences, wait = state.fences, state.settings.fence_after
    if wait is not None:
        fences.review_soon()
    began_at = report.began_at if report.dated else now
    if began_at + SLACK < fences.started_at <= now:
        return
    if not _inventory_is_fresh(state, now):
        # The hosts were unobserved meanwhile, and a first inventory is often incomplete.
        fences.watched_from = now
        if wait:
            for host in sorted(state.ledger.unreachable):
                _postpone_fence(state, host, now + wait * _AFTER_A_BREAK)
    fences.heard_at = began_at


def take_results(state: State, now: float) -> None:
    """Fence the hosts that are confirmed to be off, and back off after any other result."""
    inventory, results = state.inventory, state.fences.results
    while results:
        old, record = results.pop(0)
        if (book := inventory.hosts.get(host := record.action.host)) is None:
            continue
        if record.state is DONE:
            if _proves_off(state, book.status, old, record, now):
                Fence(host).run(state, now)
            elif book.status.hold != Hold.FENCED:
                _record_event(
                    state, book, "late", f"{record.action} was confirmed too late to rely on"
                )
        elif record.blame == "operator" or record.aborting:
            _postpone_fence(state, host, now + (state.settings.fence_after or 0))
        elif old is not TIMEOUT and record.state not in (READY, CANCELLED):
            _count_failure(state, book, record, now)
        state.fences.mark(host)
        follow_reachability(state, host, bool(book.status.out_of_reach), now)


def review(state: State, now: float) -> None:
    """For each lost host, add or cancel its fence action. Then raise or clear the alerts."""
    take_results(state, now)
    hosts, wait = state.inventory.hosts, state.settings.fence_after
    books = [
        book
        for host, book in hosts.items()
        if book.status.lost or book.status.failover or host in state.fences.open
    ]
    watched = {b.host.id for b in books if wait and b.status.unreachable and not _fenced(b)}
    to_fence = {
        host
        for host in watched
        if _blocks_a_vm(state, hosts[host]) or _runs_vms(state, hosts[host])
    }
    prospects, agentless = Prospects(state), _agentless(state)
    found = outages(hosts.values(), to_fence) if watched else {}
    for book in books:
        host = book.host.id
        if host not in watched:
            verdict = Failover.NONE
        elif book.host.cluster in found:
            verdict = Failover.OUTAGE
        else:
            if book.status.failover == Failover.OUTAGE:  # It may just be slow to return.
                _postpone_fence(state, host, now + (wait or 0))
            if not (_blocks_a_vm(state, book) or prospects.any_restarts(host)):
                verdict = Failover.NEEDLESS
            elif host in agentless:
                verdict = Failover.NO_AGENT
            else:
                verdict = _verdict(state, book.status, now)
        _carry_out(state, book, verdict, now)
    _raise_alerts(state, books, found)
    advice = f"none is set for {some(sorted(agentless))}, whose VMs would not restart by themselves"
    set_alert(state, "fence agents", advice if agentless else "")
    times = [_due_at(state, hosts[host].status) for host in to_fence]
    if to_fence:
        times.append(_stale_at(state))
    state.wakeups.clear_timer(Timer.FAILOVER, "")
    if later := [time for time in times if time > now]:
        state.wakeups.set_timer(Timer.FAILOVER, "", min(later))


def outlook(state: State, record: VMRecord, now: float) -> list[str]:
    """What the failover does about a VM's host, and so about the VM, in lines for `explain`."""
    host = record.host or ""
    status = state.inventory.hosts[host].status
    lines = [f"{host}: {why}" for why in _fence_problems(state, host)]
    if not (status.failover or status.fencing):
        return lines
    verdict = Failover.DUE if status.fencing else Failover(status.failover)
    if verdict is Failover.TIMING:
        left = span(max(0, _due_at(state, status) - now))
        first = f"{host} is powered off in {left} unless it answers"
    else:
        first = f"{host}: {_REASONS[verdict]}"
    return [first, f"once {host} is fenced, {record.vm.id} {_after_fence(state, record)}", *lines]


def _after_fence(state: State, record: VMRecord) -> str:
    vm, host = record.vm.id, record.host or ""
    if (outcome := outcome_of_fence(state, record, host)) is not FenceOutcome.RESTARTED:
        return _OUTCOMES[outcome]
    prospects = Prospects(state)
    if vm in prospects.stranded(host):
        return f"waits, since no other host could take it{prospects.while_unschedulable(vm, host)}"
    return "restarts on another host, as soon as one has room"


def _agentless(state: State) -> set[str]:
    """The hosts that the driver cannot power off, if `fence_after` is set."""
    fenceable = state.settings.driver.fenceable
    if fenceable is None or state.settings.fence_after is None:
        return set()
    return state.inventory.hosts.keys() - fenceable


def _fenced(book: HostBook) -> bool:
    return book.status.hold == Hold.FENCED


def _stale_at(state: State) -> float:
    return state.fences.heard_at + (state.settings.fence_after or 0) + _INVENTORY_GRACE


def _inventory_is_fresh(state: State, now: float) -> bool:
    """Whether the last inventory is fresh. One from the future means a clock that was set back."""
    return state.fences.heard_at - SLACK <= now < _stale_at(state)


def _due_at(state: State, status: HostStatus) -> float:
    lost_at = math.inf if status.lost_at is None else status.lost_at
    return max(lost_at + (state.settings.fence_after or 0), status.spared_until)


def _postpone_fence(state: State, host: str, until: float) -> None:
    status = state.inventory.hosts[host].status
    if status.unreachable and status.hold != Hold.FENCED:
        state.inventory.set_status(host, spared_until=max(status.spared_until, until))


def _runs_vms(state: State, book: HostBook) -> bool:
    return any(restarts(state.inventory.vms[vm]) for vm in book.residents)


def _blocks_a_vm(state: State, book: HostBook) -> bool:
    """Whether a VM waits for an action on a host, or may have a copy there."""
    vms = state.inventory.vms
    return any(record.action.vm for record in state.ledger.on_host(book.host.id)) or any(
        stray.listed == "running" and stray.vm in vms for stray in book.status.strays
    )


def _verdict(state: State, status: HostStatus, now: float) -> Failover:
    if status.lost_at is not None and now < _due_at(state, status):
        return Failover.TIMING
    return Failover.DUE if _inventory_is_fresh(state, now) else Failover.NO_INVENTORY


def _carry_out(state: State, book: HostBook, verdict: Failover, now: float) -> None:
    host, ledger = book.host.id, state.ledger
    if verdict != book.status.failover:
        state.inventory.set_status(host, failover=verdict)
        if verdict:
            _record_event(state, book, verdict, _REASONS[verdict])
    if not verdict:
        state.inventory.set_status(host, fence_failures=0, fence_error="")
    fences = dict(state.fences.open.get(host, {}))
    if verdict is not Failover.DUE:
        why = "stale: " + _REASONS.get(verdict, f"{host} is no longer to be powered off")
        ledger.cancel_all(fences, now, why, "host")
    elif LIVE.isdisjoint(fences.values()):
        apply(state, Proposal(Cause.FAILOVER, Plan([Action.fence(host)])), now)
        for oldest in list(fences)[:-_MOST_IN_DOUBT]:
            ledger.report(oldest, Outcome.FAILED, now, "later fences have taken its place")
    take_results(state, now)


def _proves_off(
    state: State, status: HostStatus, old: ActionState | None, fence: ActionRecord, now: float
) -> bool:
    """Whether a fence's DONE proves that its host is still off, and was not switched on again.

    Rejecting a DONE costs only time, since a host that is still lost gets a new fence.
    """
    fences, sent_at = state.fences, fence.sent_at or 0
    fenced_since = status.fenced_at is not None and status.fenced_at >= fence.changed_at
    if fenced_since or fence.action.id < state.restored_below or state.settings.driver.no_fence:
        return False
    recent = 0 <= now - sent_at <= state.ledger.limits.timeout_of(fence.action.operation)
    if old is APPLYING and (recent or fences.started_at <= sent_at <= now):
        return True
    never_back = status.unreachable and status.lost_at is not None and status.lost_at <= sent_at
    return never_back and fences.watched_from <= sent_at and _inventory_is_fresh(state, now)


def _count_failure(state: State, book: HostBook, fence: ActionRecord, now: float) -> None:
    if book.status.unreachable and not _fenced(book):
        host, failures = book.host.id, book.status.fence_failures
        error = f"{fence.action} ended in {fence.state}: {fence.detail}"
        state.inventory.set_status(host, fence_failures=failures + 1, fence_error=error)
        _postpone_fence(
            state, host, now + backoff(failures, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
        )


def _record_event(state: State, book: HostBook, reason: str, detail: str) -> None:
    change = HostChange(book.host.id, book.status.state, "failover", reason, detail)
    state.inventory.host_journal.append(change)


def _fence_problems(state: State, host: str) -> list[str]:
    """Messages for a host's last failed fence, and for the last whose outcome is unknown."""
    error = state.inventory.hosts[host].status.fence_error
    records = (state.ledger.records[i] for i in state.fences.open.get(host, ()))
    doubts = [
        f"the outcome of {r.action} is unknown ({r.detail}); see `vmplan resolve`"
        for r in records
        if r.state is TIMEOUT or (r.state is APPLYING and r.detail)
    ]
    return [error, *doubts[-1:]] if error else doubts[-1:]


def _raise_alerts(state: State, books: list[HostBook], found: dict[str, Outage]) -> None:
    causes = [str(outage) for outage in dict.fromkeys(found.values())]
    unfenced = (book for book in books if not book.status.fencing)
    if unseen := [b.host.id for b in unfenced if b.status.failover == Failover.NO_INVENTORY]:
        causes.append(f"no recent inventory covers {some(unseen)}")
    advice = "so none of them is powered off. Use `vmplan fence` on each that you know to be off"
    set_alert(state, "failover", f"{some(causes)}, {advice}" if causes else "")
    problems = [why for book in books for why in _fence_problems(state, book.host.id)[-1:]]
    set_alert(state, "fencing", f"no VM restarts: {some(problems)}" if problems else "")
