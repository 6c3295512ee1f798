"""How far a drain has come, and which VMs block it.

`drain_verdict` is the only judge of that. The status, `drain --follow`, the drain preview and the
scenario simulator all report what it says.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Set
from typing import Literal, NamedTuple

import attrs

from vmplan.cluster.admission import projected
from vmplan.cluster.columns import Columns
from vmplan.cluster.record import FOUND, RESIDENT, VMRecord
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.ruleset import RIVALRIES
from vmplan.errors import Conflict, NotFound
from vmplan.plan.action import Action
from vmplan.plan.ledger import Ledger
from vmplan.plan.plans import PlanState
from vmplan.plan.states import APPLYING, TIMEOUT, ActionRecord
from vmplan.planners.departures import departures
from vmplan.planners.diagnosis import no_move
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.moves.drain import NO_WAY
from vmplan.planners.moves.shallow import ShallowSearch
from vmplan.planners.policy import built_in
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.state.queries.failures import drain_failures
from vmplan.state.state import State

DrainProgress = Literal["none", "moving", "blocked", "done"]
"""How far a drain has come. See `DrainStatus.progress`."""

_MAX_BLOCKERS = 100
_VMS_JUDGED = 50
"""Once it has looked at this many VMs, a status without searches judges no further drain."""
_CAUSED_BY_OTHER_VMS = RIVALRIES | {"room", "resource"}
"""The kinds of reason that go away when another VM leaves its host."""


@attrs.frozen(kw_only=True)
class Blocker:
    """A VM that cannot leave a drained host at present."""

    vm: str
    """The VM's ID."""
    reason: str
    """Why it cannot leave, in words."""


@attrs.frozen(kw_only=True)
class DrainFailure:
    """A failed action that keeps a VM on a drained host, and that no later one has made up for."""

    record: ActionRecord
    """The failed action, with its detail."""
    retry_at: float | None
    """When the VM may be tried again, which may be in the past. None if it needs a `retry`."""


@attrs.frozen(kw_only=True)
class DrainStatus:
    """The state of an unschedulable host, and of its drain if it has one."""

    host: str
    """The host's ID."""
    reason: str
    """Why the host takes no new VMs."""
    progress: DrainProgress
    """One of "moving", "blocked", "done", and "none" for a host that is not being drained.

    A drain is blocked once no VM will leave without help.
    """
    total: int
    """How many VMs the host had when the drain began."""
    left: int
    """How many VMs are still on the host, strays included."""
    moves: list[Action]
    """The open migrations off the host, sent or not."""
    applying: list[ActionRecord]
    """The migrations that are in flight, each with the progress that its driver last reported."""
    blockers: list[Blocker]
    """The VMs that cannot leave at present. A long list is cut short."""
    failures: list[DrainFailure]
    """The failed actions that keep VMs on the host, newest first."""


class DrainVerdict(NamedTuple):
    progress: DrainProgress
    blockers: list[Blocker]


class DrainView:
    """The copies of one state that verdicts share. Each is made when it is first needed."""

    def __init__(
        self, state: State, snapshot: Snapshot | None = None, *, search: bool = True
    ) -> None:
        """Without `search`, the owner's last verdict says whether other VMs could make way."""
        self._state, self._snapshot, self._search = state, snapshot, search
        self.room_is_coming = functools.cache(functools.partial(_room_is_coming, state))

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        return self._snapshot or self._state.snapshot()

    def any_can_leave(self, host: str, vms: Iterable[str]) -> bool:
        """Whether a cycle will move one of a host's VMs, after at most one other VM's move.

        The embedder's code is not run here, so a cycle is believed if it has blamed that code.
        """
        records = [self._state.inventory.vms[vm] for vm in vms]
        wanted = {record.vm.id for record in records}
        unblamed = (r for r in records if not r.veto or r.veto.startswith(NO_WAY))
        hopeful = filter(self._is_held_only_by_others, unblamed)
        if not self._search:
            return self._state.drains.get(host) != "blocked" and any(hopeful)
        return any(self._at_rest.has_a_way(record, wanted) for record in hopeful)

    def _is_held_only_by_others(self, record: VMRecord) -> bool:
        """Whether a VM could move if no other VM were in its way. Only then is a search useful."""
        feasibility = Feasibility(self.snapshot, self._state.settings.tuning, math.inf)
        return not feasibility.immobile(record) and bool(feasibility.candidates(record).any())

    @functools.cached_property
    def _at_rest(self) -> ShallowSearch:
        """The shallow search, on the state once open actions have succeeded and backoffs ended."""
        state, snapshot = self._state, self._state.snapshot()
        for vm in state.ledger.chains:
            record = state.inventory.vms[vm]
            end, host = projected(record, state.chain(vm))
            if host is None or end not in RESIDENT or _why_halted(state, vm):
                continue
            if record.home not in (None, host):
                snapshot.depart(record)
            if vm in snapshot.affinity.terms:
                snapshot.reroute(vm, Route((host,), (host,), (host,)))
            parts = state.inventory.parts_before(vm)
            snapshot.set_free(record.after(FOUND[end], record.since, host=host, parts=parts))
        feasibility = Feasibility(snapshot, state.settings.tuning, math.inf)
        return ShallowSearch(HostScorer(feasibility, built_in(state.planner.policy)))


def drain_status(
    state: State,
    host: str,
    now: float,
    view: DrainView | None = None,
    *,
    limit: int | None = _MAX_BLOCKERS,
) -> DrainStatus:
    verdict = DrainVerdict("none", [])
    if host in state.inventory.draining:
        verdict = drain_verdict(state, host, now, view, limit=limit)
    return _status(state, host, verdict, limit)


def drain_statuses(
    state: State, hosts: Iterable[str], now: float, snapshot: Snapshot | None, *, search: bool
) -> Iterator[DrainStatus]:
    """Without `search`, only the first few drains get their blockers."""
    view, left = DrainView(state, snapshot, search=search), math.inf if search else _VMS_JUDGED
    for host in hosts:
        if left <= 0 and host in state.inventory.draining:
            yield drain_as_last_judged(state, host)
        else:
            yield (status := drain_status(state, host, now, view))
            if status.progress != "none":
                left -= status.left - len(status.moves)


def drain_as_last_judged(state: State, host: str) -> DrainStatus:
    """A drained host's status by the owner's last verdict, with no search and so no blockers."""
    book = state.inventory.hosts[host]
    progress: DrainProgress = "done"
    if not book.is_empty:
        progress = "blocked" if state.drains.get(host) == "blocked" else "moving"
    return _status(state, host, DrainVerdict(progress, []), _MAX_BLOCKERS)


def _status(state: State, host: str, verdict: DrainVerdict, limit: int | None) -> DrainStatus:
    book, failures = state.inventory.book(host), []
    if verdict.progress != "none":
        failures = [_with_next_try(state, r) for r in drain_failures(state, host)[:limit]]
    busy = filter(state.ledger.chains.__contains__, book.residents)
    moves = [r for vm in busy for r in state.chain(vm) if r.action.source == host]
    moves.sort(key=lambda move: move.action.id)
    left = book.vms + len(book.status.strays)
    return DrainStatus(
        host=host,
        reason=book.status.unschedulable,
        progress=verdict.progress,
        total=max(book.status.evacuees, left),
        left=left,
        moves=[move.action for move in moves],
        applying=[state.ledger.watchdog.current(m) for m in moves if m.state is APPLYING],
        blockers=verdict.blockers,
        failures=failures,
    )


def _with_next_try(state: State, failure: ActionRecord) -> DrainFailure:
    vm = state.inventory.vms[failure.action.vm]
    goes_on = vm.released or vm.failures < state.settings.tuning.attempts
    retry_at = max(vm.retry_at, failure.changed_at) if goes_on else None
    return DrainFailure(record=failure, retry_at=retry_at)


def drain_end(state: State, host: str, now: float, *, or_blocked: bool) -> DrainStatus | None:
    """The status of a drained or fenced host once it is empty. Raises if it is neither of those.

    This is asked after every commit, so it trusts `State.drains` that a drain is still moving.
    """
    inventory = state.inventory
    if host in inventory.retired:
        raise NotFound(f"{host} was decommissioned")
    book = inventory.book(host)
    if host not in inventory.draining and host not in inventory.fenced:
        raise Conflict(f"{host} is not being drained: its drain was called off, or never began")
    may_be_blocked = or_blocked and state.drains.get(host) != "moving"
    if not (book.is_empty or may_be_blocked):
        return None
    view = DrainView(state)
    if (verdict := drain_verdict(state, host, now, view, limit=_MAX_BLOCKERS)).progress == "moving":
        return None
    # The status of a fenced host shows no drain.
    return attrs.evolve(drain_status(state, host, now, view), **verdict._asdict())


def drain_verdict(
    state: State,
    host: str,
    now: float,
    view: DrainView | None = None,
    *,
    limit: int | None = None,
) -> DrainVerdict:
    """Judge the drain of a host. Names up to `limit` VMs that cannot leave, and as many strays.

    The drain is blocked if every VM that is left is a blocker, and none of them only has to wait.
    The state may have changed since a cycle last looked, so the shallow pass is made here too.
    """
    book, ledger, view = state.inventory.book(host), state.ledger, view or DrainView(state)
    if book.is_empty:
        return DrainVerdict("done", [])
    vms = {*book.residents, *(r.action.vm for r in ledger.on_host(host) if r.action.vm)}
    idle = [vm for vm in sorted(vms) if vm not in ledger.chains or _why_halted(state, vm)]
    moving = len(idle) < len(vms)
    blockers: list[Blocker] = []
    room_is_coming = bool(idle) and not moving and view.room_is_coming(book.host.cluster)
    for count, vm in enumerate(idle):
        if moving and limit is not None and count >= limit:
            break
        if vm in ledger.chains:
            blockers.append(Blocker(vm=vm, reason=_why_halted(state, vm)))
            continue
        snapshot = view.snapshot
        record = state.inventory.vms[vm]
        reasons = no_move(snapshot, record, state.settings.tuning, now)
        kinds = {reason.kind for reason in reasons}
        others_could_make_way = "veto" in kinds or not kinds.isdisjoint(_CAUSED_BY_OTHER_VMS)
        # A veto shows that a cycle has looked for a way to move the VM, and has found none.
        if not reasons or (others_could_make_way and not record.veto):
            moving = True
            continue
        blockers.append(Blocker(vm=vm, reason=reasons[0].message))
        if _awaits_timer(state, snapshot.hosts, record, kinds, now):
            moving = True
        elif others_could_make_way and room_is_coming and not moving:
            feasibility = Feasibility(snapshot, state.settings.tuning, now)
            moving = bool(feasibility.candidates(record).any())
    moving = moving or view.any_can_leave(host, (vm for vm in idle if vm not in ledger.chains))
    strays = [Blocker(vm=stray.vm, reason=stray.reason) for stray in book.status.strays]
    return DrainVerdict("moving" if moving else "blocked", blockers[:limit] + strays[:limit])


def _why_halted(state: State, vm: str) -> str:
    """Why a VM's first open action needs an operator. Empty if the action goes on by itself."""
    first = state.chain(vm)[0]
    if first.state is TIMEOUT:
        return f"the outcome of {first.action} is unknown; see `vmplan resolve`"
    if state.ledger.plans.records[first.plan].state is PlanState.PROPOSED:
        return f"{first.action} is in plan {first.plan}, which awaits approval"
    if held := _held_ahead(state.ledger, first.action.id):
        lost = state.ledger.lost_host(held)
        why = f"waits for {lost}, which is {state.inventory.hosts[lost].status.out_of_reach}"
        follows = "" if held is first.action else f"follows {held}, which "
        return f"{first.action} {follows}{why}"
    return ""


def _held_ahead(ledger: Ledger, action_id: int) -> Action | None:
    """An action that is held for an unreachable host: this one, or one that must be done first."""
    if not ledger.held:
        return None
    ahead, seen = [action_id], {action_id}
    for earlier in ahead:
        if earlier in ledger.held:
            return ledger.records[earlier].action
        ahead += sorted(unseen := ledger.unmet.get(earlier, set()) - seen)
        seen |= unseen
    return None


def _room_is_coming(state: State, cluster: str) -> bool:
    """Whether some VM is about to leave a schedulable host of a cluster."""
    for vm, host in departures(state.inventory, state.ledger):
        book = state.inventory.hosts[host]
        usable = book.host.cluster == cluster and not book.status.unschedulable
        if usable and not (vm in state.ledger.chains and _why_halted(state, vm)):
            return True
    return False


def _awaits_timer(
    state: State, columns: Columns, record: VMRecord, kinds: Set[str], now: float
) -> bool:
    """Whether a VM is in a backoff, or a host that has room for it is set aside for a time."""
    if record.retry_at > now:
        return record.released or record.failures < state.settings.tuning.attempts
    if "draining" not in kinds:
        return False
    hosts = state.inventory.hosts
    return any(
        book.status.resting_until
        and not book.status._replace(resting_until=0).unschedulable
        and book.host.cluster == hosts[record.host or ""].host.cluster
        and columns.takes_on(columns.rows[book.host.id], record)
        for book in map(hosts.__getitem__, state.inventory.failing)
    )
