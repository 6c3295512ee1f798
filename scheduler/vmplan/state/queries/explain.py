"""Where a VM stands and what is wrong with it, worked out at the moment of asking."""

import itertools
from collections.abc import Iterator

import attrs

from vmplan.cluster.claims import claim_for
from vmplan.cluster.host_status import Hold
from vmplan.cluster.parts import allocation_of, describe_allocation
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import describe, shape_of
from vmplan.cluster.rules.rings import ring_of
from vmplan.cluster.rules.rule import Moment
from vmplan.errors import NotFound
from vmplan.plan.action import Operation, without_host
from vmplan.plan.recent import RECENT
from vmplan.plan.states import APPLYING, ERROR, TIMEOUT, UNSENT, ActionRecord
from vmplan.planners.diagnosis import WaitReason, no_move
from vmplan.state import failover
from vmplan.state.queries.failures import failure_of
from vmplan.state.queries.waits import waits_since, why_unplaced, why_unsent
from vmplan.state.state import State
from vmplan.values import some, span

_TIES = "beside", "together"
"""The kinds of rule that hold no VM back, since a rebalancing takes the tied VMs along."""


@attrs.frozen(kw_only=True)
class Explanation:
    """Where one VM stands, and why. `str()` gives it as text."""

    vm: str
    state: VMState | None
    """None for an `Executor`, which knows only actions."""
    host: str | None
    """The host that it is on, or is being deployed to."""
    summary: str
    """The main point, in one line."""
    causes: list[str] = attrs.Factory(list)
    """Further lines of detail."""
    reasons: list[WaitReason] = attrs.Factory(list)
    """What holds the VM back, as data. `summary` and `causes` say the same in words."""
    outcome_unknown: bool = False
    """Whether an action was sent and nobody knows if it took effect."""
    actions: list[ActionRecord] = attrs.Factory(list)
    """The VM's open actions, in their order."""
    last: ActionRecord | None = None
    """The VM's last settled action, if that was recent."""
    failure: ActionRecord | None = None
    """Its latest failure that still matters."""

    def __str__(self) -> str:
        return "\n  ".join([f"{self.vm}: {self.summary}", *self.causes])


def explain(state: State, vm_id: str, now: float) -> Explanation:
    found = _explanation(state, vm_id, now)
    if vm_id in state.inventory.strays and vm_id not in state.inventory.vms:
        raise NotFound(state.inventory.unknown_vm(vm_id))
    if not (found.actions or found.last or vm_id in state.inventory.vms):
        kept = min(RECENT, state.ledger.limits.history)
        raise NotFound(
            f"unknown VM {vm_id!r}: it has no request, and none of the last {kept:,} actions to "
            f"end was for it; look for older ones with `history(vm={vm_id!r})` or `vmplan history`"
        )
    return found


def at_rest(state: State, vm_id: str, now: float) -> Explanation | None:
    """A VM's explanation, once nothing more will happen to it unless someone acts."""
    vm = state.inventory.vms.get(vm_id)
    if chain := state.ledger.chains.get(vm_id):
        if state.ledger.records[chain[0]].state is not TIMEOUT:
            return None
    elif vm and (vm.released or (vm.restarting and vm.host) or vm.state is VMState.WAITING):
        return None
    return _explanation(state, vm_id, now)


def _explanation(state: State, vm_id: str, now: float) -> Explanation:
    vm, last = state.inventory.vms.get(vm_id), state.ledger.recent.last.get(vm_id)
    chain = state.chain(vm_id)
    reasons: list[WaitReason] = []
    if chain:
        reasons = why_unsent(state, chain[0], now) if chain[0].state in UNSENT else []
        lines = _progress(state, chain[0], reasons, now) + [f"then {r.action}" for r in chain[1:]]
        if vm is not None and vm.why_paused:
            lines.append(f"it is paused: {vm.why_paused}")
        if vm is not None and vm.released:
            lines.append("it is released")
    elif vm is not None and vm.host is not None:
        reasons = list(_placed_reasons(state, vm, now))
        where = f"{vm.state} on {vm.host}: {vm.why_paused}".removesuffix(": ")
        lines = [where, *(reason.message for reason in reasons)]
    elif vm is not None:
        reasons = why_unplaced(state, vm, now)
        lines = [reason.message for reason in reasons]
    elif last is not None:
        ended = f"its last action, {last.action}, ended in {last.state}"
        lines = [f"gone; {ended}" if state.places else ended]
        if last.detail:
            lines.append(last.detail)
    else:
        lines = ["gone, or never known" if state.places else "it has no open or recent action"]
    if vm is not None and vm.host is not None:
        doubts = [doubt for doubt in _host_doubts(state, vm, chain) if doubt not in reasons]
        reasons += doubts
        lines[1:1] = (doubt.message for doubt in doubts)
    failure = failure_of(state, vm_id)
    # A VM that backs off, or is parked, has its failure among its reasons already.
    if failure and not any(f"{failure.action}" in line and " ended in " in line for line in lines):
        lines.append(failed(failure, now))
    if vm is not None and last is not None and not chain:
        lines += _after_an_abort(vm, last, lines, now)
    if vm is not None:
        spent = vm.failed_moves >= state.settings.tuning.attempts and not chain
        if spent and not any("awaits `retry`" in line for line in lines):
            lines.append("its moves have failed, so vmplan leaves it here until `retry` or a drain")
        lines += _notes(vm, now)
        lines += failover.outlook(state, vm, now) if vm.host else []
    missing = VMState.GONE if state.places else None
    return Explanation(
        vm=vm_id,
        state=vm.state if vm else missing,
        host=vm.host if vm else None,
        summary=lines[0],
        causes=lines[1:],
        reasons=reasons,
        outcome_unknown=any(map(in_doubt, chain)),
        actions=chain,
        last=last,
        failure=failure,
    )


def _host_doubts(state: State, record: VMRecord, chain: list[ActionRecord]) -> Iterator[WaitReason]:
    """What is wrong with a VM's host, and with the one that it is on its way to."""
    for host in dict.fromkeys([record.host or "", *(entry.action.host for entry in chain[:1])]):
        status = state.inventory.hosts[host].status
        if status.hold == Hold.FENCED:
            yield WaitReason("unreachable", f"{host} is {status.unschedulable}", host=host)
        elif status.out_of_reach:
            yield WaitReason("unreachable", f"{host} is {status.out_of_reach}", host=host)
        elif status.disabled:  # A back end may report a dead host so, if it can still move its VMs.
            yield WaitReason("draining", f"{host} is {status.disabled}", host=host)


def failed(record: ActionRecord, now: float) -> str:
    """Describe a failure, in the driver's words."""
    age, why = span(max(0, now - record.changed_at)), without_host(record.action, record.detail)
    return f"{record.action} failed {age} ago: {why}"


def _after_an_abort(vm: VMRecord, last: ActionRecord, said: list[str], now: float) -> list[str]:
    """A driver reports a stopped action as it does a failed one, so only its words can tell."""
    current = last.state is ERROR and last.aborting and vm.since <= last.changed_at
    if not current or any(str(last.action) in line for line in said):
        return []
    age = span(max(0, now - last.changed_at))
    return [f"{last.action} was stopped or failed {age} ago: {last.detail}"]


def _notes(record: VMRecord, now: float) -> Iterator[str]:
    if record.parts:
        parts, host = describe_allocation(allocation_of(record.parts)), record.host
        has = "is taken to have" if record.guessed else "has"
        yield (
            f"it {has} {parts} of {host}" if host else f"it waits for {parts} of {record.reserved}"
        )
    if record.home and record.facts and (stated := record.facts.allocation):
        booked = allocation_of(record.parts)
        if any({*booked.get(key, ())} != {*each} for key, each in stated.items()):
            yield f"its facts give it {describe_allocation(stated)}, which does not suit it there"
    if record.reason == "crashed" and record.detail and not (record.released or record.why_paused):
        yield record.detail
    if record.restarting and record.retry_at > now:
        yield f"it is started again in {span(record.retry_at - now)}"
    if record.resizing is not None:
        yield f"its new size is to be {describe(shape_of(record.resizing))}"
    if record.released and record.release_reason != "release":
        yield f"why it is released: {record.release_reason}"
    if record.expires_at is not None:
        limit = "deadline" if record.started_at is None else "ttl"
        yield f"its {limit} ends in {span(record.expires_at - now)}"


def in_doubt(record: ActionRecord) -> bool:
    """Whether nobody knows if an action has taken effect."""
    return record.state is TIMEOUT or (record.state is APPLYING and bool(record.detail))


def _progress(
    state: State, record: ActionRecord, reasons: list[WaitReason], now: float
) -> list[str]:
    action, age = record.action, span(now - record.changed_at)
    if record.state is TIMEOUT:
        lines = [
            f"outcome unknown: {action} timed out {age} ago",
            record.detail,
            f"a late result, a probe or `vmplan resolve {action.id} done|failed` settles it",
        ]
        if action.operation is Operation.DEPLOY:
            lines.append("`failed` starts the VM again, so it runs twice if this one did start")
        return lines
    if record.deadline is not None:
        notes = list(_applying_notes(state, record, now))
        if record.detail:
            return [f"outcome unknown: {action} was sent {age} ago", record.detail, *notes]
        return [f"{action} has been applying for {age}", *notes]
    first, *rest = (reason.message for reason in reasons)
    return [f"{action} has waited {span(now - waits_since(state, record))}: {first}", *rest]


def _applying_notes(state: State, record: ActionRecord, now: float) -> Iterator[str]:
    limits, watchdog = state.ledger.limits, state.ledger.watchdog
    if record.progress:
        yield record.progress
    if record.aborting:
        yield "its driver is asked to abort it"
    if watchdog.overdue(record, now):
        timeout = span(limits.timeout_of(record.action.operation))
        advice = f"; `vmplan abort {record.action.id}` asks it to stop"
        may_abort = state.settings.driver.can_abort(record.action.operation) and not record.aborting
        yield f"it is overdue: its timeout is {timeout}" + (advice if may_abort else "")
    yield time_left(state, record, now)


def time_left(state: State, record: ActionRecord, now: float) -> str:
    """When an APPLYING action times out, in words."""
    deadline = state.ledger.watchdog.deadline(record)
    latest = record.changed_at + state.ledger.limits.max_duration
    text = f"it times out in {span(max(0, deadline - now))}"
    if state.settings.driver.probes and latest > deadline:
        text += f", or in {span(max(0, latest - now))} if probes find it running"
    return text


def _placed_reasons(state: State, record: VMRecord, now: float) -> Iterator[WaitReason]:
    """What is wrong with a VM that has a host and no open action."""
    inventory, host = state.inventory, record.host or ""
    if record.released:
        wait = span(record.retry_at - now)
        yield WaitReason("released", f"it is released, and is terminated in {wait}")
        if record.detail:
            yield WaitReason("history", record.detail)
        return
    must_move = host in inventory.draining
    if record.twin and not must_move:
        yield WaitReason("twin", record.twin)
    if record.vm.beside:
        ring = sorted(ring_of(inventory.rules(), record.vm.id))
        if missing := [vm for vm in ring if inventory.vms[vm].host is None]:
            yield WaitReason(
                "beside", f"it runs without {some(missing)} of its ring", vm=missing[0]
            )
    for check, blame in inventory.rules().unmet(record, host, Moment.STAY):
        if check.rule.is_preference:
            yield WaitReason(check.rule.kind, blame.text, host=host)
            if why := _why_not_back(state, record):
                yield WaitReason(check.rule.kind, why, host=host)
            continue
        text = f"it breaks a {'hard' if check.hard else 'soft'} rule: {blame.text}"
        yield WaitReason("breach", text, host=host, vm=blame.rival)
        must_move = must_move or check.hard
    if must_move and not inventory.hosts[host].status.lost:
        reasons = no_move(state.snapshot(), record, state.settings.tuning, now)
        if reasons:
            yield attrs.evolve(reasons[0], message=f"it cannot leave {host}: {reasons[0].message}")
            yield from reasons[1:]


def _why_not_back(state: State, record: VMRecord) -> str:
    """What keeps a VM from the best host in service that it prefers to its own."""
    hosts, vm = state.inventory.hosts, record.vm
    better = itertools.takewhile(lambda host: host != record.host, vm.prefers)
    best = next((h for h in better if h in hosts and not hosts[h].status.unschedulable), None)
    if best is None:
        return ""
    if not (vm.movable and record.may_rebalance):
        return f"no rebalancing takes it to {best}, since it does not run or may not be moved"
    broken = state.inventory.rules().broken(record, best, Moment.PLAN)
    if blame := next((b for c, b in broken if c.hard and c.rule.kind not in _TIES), None):
        return f"a rule keeps it from {best}: {blame.text}"
    if why := hosts[best].layout.why_unsuited(record.need):
        return f"{best} has {why}"
    if lack := hosts[best].short_to_claim(claim_for(record, Operation.MIGRATE, hosts[best], ())):
        return f"{best} lacks {describe(lack.items())}; a rebalancing tries to make room there"
    if vm.soft or vm.id in state.inventory.affinity.terms:
        return f"{best} has room; a rebalancing weighs that against its rules and other VMs' rules"
    return f"{best} has room, and a rebalancing can take it there"
