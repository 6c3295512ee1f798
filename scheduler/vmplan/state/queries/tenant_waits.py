"""Why a VM waits for its application's gang or limits."""

from collections import Counter
from collections.abc import Iterator

from vmplan.cluster.host import gang_name
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.diagnosis import WaitReason, no_host
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.limits import held_accounts, lack_under
from vmplan.planners.tenancy.seating import never_fits, seating
from vmplan.state.state import State
from vmplan.tenants.accounts import Account
from vmplan.tenants.record import ApplicationRecord, task_group_of
from vmplan.values import some, span

_EFFORT = 200
"""An explanation is worked out on the event loop, so its search is short."""


def tenant_reasons(
    state: State, record: VMRecord, snapshot: Snapshot, now: float
) -> Iterator[WaitReason]:
    if (app := state.tenants.of(record.vm)) is None:
        return
    if not app.whole:
        if app.wanted and not app.evicting:
            yield from _gang_reasons(state, app, snapshot, now)
        else:
            yield WaitReason(
                "gang", "its gang is being preempted, and then starts again as a whole"
            )
        return
    group = task_group_of(record.vm, app.task_groups)
    if held := [p for p in app.placeholders.values() if p.idle and p.task_group == group]:
        if all(snapshot.forbids(record, p.host or "", Moment.PLAN) for p in held):
            yield from no_host(snapshot, record, state.settings.tuning, now)
        else:
            yield WaitReason("turn", "it takes its placeholder in the next cycle")
        return
    yield from _limit_reasons(state, app, record.shape, record.vm.id, record.vm.priority, now)
    if record.reserved_limit:
        yield from _own_reservation(app, record.reserved_limit, record.shape)


def _gang_reasons(
    state: State, app: ApplicationRecord, snapshot: Snapshot, now: float
) -> Iterator[WaitReason]:
    count, gang = len(app.placeholders), app.application.gang
    text = f"its gang has room for {count - app.wanted} of {count}"
    if app.regrouped and gang and gang.hard:
        yield WaitReason("gang", f"{text}, and starts again as a whole")
    else:
        yield WaitReason("gang", f"{text}, and times out in {span((app.gang_until or now) - now)}")
    tuning = state.settings.tuning
    scorer = HostScorer(Feasibility(snapshot, tuning, now), "spread")
    waiting = sorted(state.tenants.waiting_vms(app), key=lambda r: (-r.vm.priority, r.order))
    seats = seating(scorer, app, waiting)
    if why := never_fits(JointSearch(scorer, _EFFORT), seats):
        yield WaitReason("gang", why)
        return
    pairs = zip(seats.seats, app.placeholders.values(), strict=True)
    pending = [seat.record for seat, placeholder in pairs if placeholder.pending]
    size, name = total(record.shape for record in pending), gang_name(app.application.id)
    reasons = list(_limit_reasons(state, app, size, name, seats.priority, now))
    yield from reasons or no_host(snapshot, pending[0], tuning, now, holder=name)
    others = (state.tenants.applications[other] for other in sorted(state.tenants.gangs))
    if reserved := sorted({p.reserved for p in app.placeholders.values() if p.reserved}):
        left = span(max(app.reserved_until - now, 0))
        text = (
            f"its gang has reserved {some(reserved)} for {left} more, and longer if room is coming"
        )
        yield WaitReason("reserved", text, host=reserved[0])
    elif app.reserved_limit:
        yield from _own_reservation(app, app.reserved_limit, size)
    elif other := next((other for other in others if other.reserving), None):
        yield WaitReason("gang", f"the gang of {other.application.id} is gathering room first")
    elif app.reserved_until > now:
        text = "its gang holds no room: no VM in its way is expected to end soon"
        yield WaitReason(
            "unreserved", f"{text}; it tries again in {span(app.reserved_until - now)}"
        )


def _limit_reasons(
    state: State, app: ApplicationRecord, shape: Shape, name: str, priority: int, now: float
) -> Iterator[WaitReason]:
    if whys := [why for a in app.accounts if (why := a.why_over_limit(shape, not app.tracked))]:
        yield from (WaitReason("quota", f"over a limit: {why}") for why in whys)
        return
    held: dict[Account, Counter[str]] = {}
    for holder, accounts, size, theirs, until in _reservations(state):
        if holder == name or theirs < state.tenants.tree.priority(app.application.queue, priority):
            continue
        for account in (account for account in accounts if account in app.accounts):
            held.setdefault(account, Counter()).update(dict(size))
            if any(n + held[account][r] > 0 for r, n in lack_under(account, shape).items()):
                text = f"the room under the limit of {account.key} is reserved for {holder}"
                text += f", for {span(max(until - now, 0))} more, and longer if room is coming"
                yield WaitReason("reservation", text, vm=holder)
                return


def _reservations(state: State) -> Iterator[tuple[str, list[Account], Shape, int, float]]:
    """Each one's holder, the accounts that it holds room in, its size, priority and end."""
    tenants = state.tenants
    for record in (state.inventory.vms[vm] for vm in sorted(state.inventory.reserving)):
        if app := tenants.of(record.vm):
            accounts, priority = (
                held_accounts(app, record.reserved_limit),
                tenants.priority(record.vm),
            )
            yield record.vm.id, accounts, record.shape, priority, record.reserved_until
    for name in sorted(tenants.gangs):
        if (app := tenants.applications[name]).reserves:
            size = total(app.size_of(p) for p in app.placeholders.values() if p.pending)
            priority = tenants.tree.priority(app.application.queue, tenants.gang_priority(app))
            accounts = held_accounts(app, app.reserved_limit)
            yield gang_name(name), accounts, size, priority, app.reserved_until


def _own_reservation(app: ApplicationRecord, limit: str, shape: Shape) -> Iterator[WaitReason]:
    """It is worth a line only if it keeps some other request waiting."""
    accounts = held_accounts(app, limit)
    if any(a.pending[name] > units for a in accounts for name, units in shape):
        text = f"the room that comes free under the limit of {limit} is kept for it"
        yield WaitReason("reserved", text)
