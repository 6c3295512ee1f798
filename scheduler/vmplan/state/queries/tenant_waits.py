"""Why a VM waits for its application's gang or limits."""

import itertools
from collections import Counter
from collections.abc import Iterator

from vmplan.cluster.host import gang_name
from vmplan.cluster.parts import amounts_lacking
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, describe, total
from vmplan.cluster.rules.rings import as_one_vm, as_reserving, unplaced_ring
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.diagnosis import WaitReason, no_host
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.limits import demands, exceeded_for_good, held_accounts, lack_under
from vmplan.planners.tenancy.seating import never_fits, seating
from vmplan.state.state import State
from vmplan.tenants.accounts import Account, Key
from vmplan.tenants.queues import ancestry
from vmplan.tenants.record import ApplicationRecord, task_group_of
from vmplan.values import some, span

_EFFORT = 200
"""An explanation is worked out on the event loop, so its search is short."""
_MOST_GANGS = 8
"""How many gangs that hold room are named."""
_MOST_KINDS = 8
"""For how many kinds of member a gang's explanation looks for a host."""


def tenant_reasons(
    state: State, record: VMRecord, snapshot: Snapshot, now: float
) -> Iterator[WaitReason]:
    app, ring = state.tenants.of(record.vm), unplaced_ring(snapshot, record)
    if (app is None or app.whole) and (reasons := _ring_reasons(state, ring)):
        yield from reasons
        return
    if app is None:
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
    held = [p for p in app.placeholders.values() if p.idle and p.task_group == group]
    if held and not ring:
        if all(snapshot.forbids(record, p.host or "", Moment.PLAN) for p in held):
            yield from no_host(snapshot, record, state.settings.tuning, now)
        else:
            yield WaitReason("turn", "it takes its placeholder in the next cycle")
        return
    whole = as_one_vm([r for r in ring if r.vm.application == record.vm.application] or [record])
    yield from _limit_reasons(state, app, whole.shape, whole.vm.id, record.vm.priority, now)
    if record.reserved_limit:
        yield from _own_reservation(app, record.reserved_limit, record.shape)


def tenant_notes(state: State, record: VMRecord, main: WaitReason, now: float) -> list[WaitReason]:
    """Further reasons for a VM that lacks room: other gangs, and why it has not preempted."""
    if main.kind not in ("room", "quota", "gang", "reservation"):
        return []
    tenants, notes = state.tenants, []
    if main.kind == "room":
        for name in sorted(tenants.gangs)[:_MOST_GANGS]:
            placeholders = tenants.applications[name].placeholders.values()
            if hosts := sorted({p.host for p in placeholders if p.host and p.idle}):
                text = f"{gang_name(name)} holds room on {some(hosts)} for its members"
                notes.append(WaitReason("reservation", text, host=hosts[0], vm=gang_name(name)))
    if (app := tenants.of(record.vm)) is None:
        return notes
    if app.task_groups and app.placed and record.started_at is not None and not app.evicting:
        notes.append(WaitReason("gang", "its gang runs without it, so it has first claim on room"))
    if not app.evicting and (why := _why_no_preemption(state, app, record, now)):
        notes.append(WaitReason("preemption", why))
    return notes


def _why_no_preemption(state: State, app: ApplicationRecord, record: VMRecord, now: float) -> str:
    tree, leaf = state.tenants.tree, app.application.queue
    if not ((setting := tree.preemption(leaf)) and setting.preempt and record.vm.preempts):
        return ""
    short = [
        f"queue {queue} is short of its guarantee of {name}"
        for queue in ancestry(leaf)
        for name, amount in tree.guarantees.get(queue, {}).items()
        if state.tenants.accounts.get(Key("queue", queue)).assumed[name] < amount
        if name in dict(record.shape)
    ]
    if not short:
        return "" if record.hard_pin else f"it preempts nobody: queue {leaf} is owed nothing"
    if any(a.key.kind != "queue" and a.why_over_limit(record.shape, False) for a in app.accounts):
        return "it preempts nobody while it is over a quota"
    if app.whole and unplaced_ring(state.inventory.rules(), record):
        return f"{short[0]}, but a ring preempts only as a gang"
    if record.preempted:
        return "it has preempted once, and does not do so again"
    if (wait := record.requested_at + setting.preempt_after - now) > 0:
        return f"{short[0]}, so it may preempt in {span(wait)}"
    by = record.requested_at + 2 * setting.preempt_after
    if now < by:
        timed = (r for r in state.inventory.vms.values() if r.vm.ttl and r.home)
        end, vm = min(((r.expires_at or by, r.vm.id) for r in timed), default=(by, ""))
        if end < by:
            return (
                f"{short[0]}, but it first awaits any ttl that frees its room within "
                f"{span(by - now)}; that of {vm} ends in {span(max(end - now, 0))}"
            )
    return (
        f"{short[0]}, but no VMs that may be evicted make room for it, or they are still leaving; "
        "a VM or a whole gang is spared if it is pinned, more urgent or within its own guarantee, "
        "or if others must be beside it"
    )


def _ring_reasons(state: State, ring: list[VMRecord]) -> list[WaitReason]:
    members = {r.vm.id: (app, r.shape) for r in ring if (app := state.tenants.of(r.vm))}
    for vm, (app, _) in members.items():
        if not app.whole:
            return [WaitReason("gang", f"it starts only with {vm}, whose gang waits", vm=vm)]
    return [
        WaitReason("quota", f"over a limit, with the rest of its ring: {why}")
        for account, demand in demands(members.values()).items()
        if (why := account.why_over_limit(*demand))
    ]


def _gang_reasons(
    state: State, app: ApplicationRecord, snapshot: Snapshot, now: float
) -> Iterator[WaitReason]:
    count, gang = len(app.placeholders), app.application.gang
    text = f"its gang holds room for {state.tenants.gang_room(app)} of {count}"
    if app.regrouped and gang and gang.hard:
        yield WaitReason("gang", f"{text}, and starts again as a whole")
    else:
        yield WaitReason("gang", f"{text}, and times out in {span((app.gang_until or now) - now)}")
    tuning = state.settings.tuning
    scorer = HostScorer(Feasibility(snapshot, tuning, now), "spread")
    seats = seating(scorer, app, state.tenants.waiting_vms(app))
    if why := never_fits(search := JointSearch(scorer, _EFFORT), seats):
        yield WaitReason("gang", why)
        return
    if search.gave_up and not app.reserves:
        yield WaitReason("gang", "it fits tightly or not at all, and the search has found no way")
        return
    pairs = zip(seats.seats, app.placeholders.values(), strict=True)
    pending = [seat.record for seat, placeholder in pairs if placeholder.pending]
    size, name = total(record.shape for record in pending), gang_name(app.application.id)
    reasons = list(_limit_reasons(state, app, size, name, seats.priority, now))
    kinds = {(seat.kind, seat.group): seat.record for seat in seats.seats}.values()
    whys = (no_host(snapshot, record, tuning, now, holder=name) for record in kinds)
    if reasons or not app.reserving:
        yield from reasons or next(filter(None, itertools.islice(whys, _MOST_KINDS)), [])
    others = (state.tenants.applications[other] for other in sorted(state.tenants.gangs))
    if reserved := sorted({p.reserved for p in app.placeholders.values() if p.reserved}):
        left = span(max(app.reserved_until - now, 0))
        text = (
            f"its gang has reserved {some(reserved)} for {left} more, and longer if room is coming"
        )
        yield from _shortages(state, app)
        yield WaitReason("reserved", text, host=reserved[0])
    elif app.reserved_limit:
        yield from _own_reservation(app, app.reserved_limit, size)
    elif other := next((other for other in others if other.reserving), None):
        yield WaitReason("gang", f"{gang_name(other.application.id)} is gathering room first")
    elif app.reserved_until > now:
        text = "its gang holds no room: no VM in its way is expected to end soon"
        yield WaitReason(
            "unreserved", f"{text}; it may reserve again in {span(app.reserved_until - now)}"
        )


def _shortages(state: State, app: ApplicationRecord) -> Iterator[WaitReason]:
    """What the hosts that a gang has reserved still lack."""
    needs: dict[str, Shape] = {}
    for placeholder in app.placeholders.values():
        if (host := placeholder.reserved) is not None:
            needs[host] = total([needs.get(host, ()), app.room_of(placeholder)])
    lacks = {
        host: state.inventory.hosts[host].short_to_claim(needs[host]) for host in sorted(needs)
    }
    if short := [host for host in lacks if lacks[host]]:
        text = some(f"{host} lacks {describe(lacks[host].items())}" for host in short)
        yield WaitReason(
            "room", text, host=short[0], lacks=amounts_lacking(lacks[short[0]].items())
        )


def _limit_reasons(
    state: State, app: ApplicationRecord, shape: Shape, name: str, priority: int, now: float
) -> Iterator[WaitReason]:
    if whys := [why for a in app.accounts if (why := a.why_over_limit(shape, not app.tracked))]:
        yield from (WaitReason("quota", f"over a limit: {why}") for why in whys)
        if account := exceeded_for_good(app, shape):
            yield WaitReason("quota", f"it cannot start until the limit of {account.key} is raised")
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
    """Each reservation's holder, the accounts that it is in, and its size, priority and end."""
    tenants, rules = state.tenants, state.inventory.rules()
    for record in (as_reserving(rules, rules.vms[vm]) for vm in sorted(state.inventory.reserving)):
        if app := tenants.of(record.vm):
            accounts = held_accounts(app, record.reserved_limit)
            priority = tenants.priority(record.vm)
            yield record.vm.id, accounts, record.shape, priority, record.reserved_until
    for name in sorted(tenants.gangs):
        if (app := tenants.applications[name]).reserves:
            size = total(app.size_of(p) for p in app.placeholders.values() if p.pending)
            priority = tenants.tree.priority(app.application.queue, tenants.gang_priority(app))
            accounts = held_accounts(app, app.reserved_limit)
            yield gang_name(name), accounts, size, priority, app.reserved_until


def _own_reservation(app: ApplicationRecord, limit: str, shape: Shape) -> Iterator[WaitReason]:
    """Mention a request's reservation under a limit, if it keeps another request waiting."""
    accounts = held_accounts(app, limit)
    if any(a.pending[name] > amount for a in accounts for name, amount in shape):
        text = f"the room that comes free under the limit of {limit} is kept for it"
        yield WaitReason("reserved", text)
