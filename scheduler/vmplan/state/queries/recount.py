"""Checks the accounts by summing them anew from the VMs, the actions and the placeholders.

The bookkeeping updates its totals step by step. On purpose, this module shares no arithmetic with
it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from vmplan.cluster.parts import parts_of
from vmplan.cluster.record import ARRIVALS, VMRecord, VMState
from vmplan.cluster.resources import SCALE, describe
from vmplan.plan.action import Operation
from vmplan.plan.states import LIVE, TIMEOUT, UNSETTLED, ActionState
from vmplan.state.state import State
from vmplan.tenants.accounts import Charge
from vmplan.tenants.record import ApplicationRecord

_Sums = defaultdict[tuple[object, str], Counter[str]]
"""By the host or the account, and the name of the total."""


def mismatches(state: State) -> list[str]:
    """Each place where the state contradicts itself, in words."""
    return [*_plans(state), *(_vms(state) if state.places else ()), *_accounts(state)]


def _plans(state: State) -> Iterator[str]:
    ledger = state.ledger
    found = Counter((record.plan, record.state) for record in ledger.records.values())
    for plan in ledger.plans.records.values():
        for kind in (s for s in ActionState if s in LIVE or s is TIMEOUT):
            if plan.tally[kind] != (count := found[plan.id, kind]):
                yield f"plan {plan.id} counts {plan.tally[kind]} actions as {kind}, but has {count}"
    for vm in ledger.chains:
        if len(sent := [r.action for r in state.chain(vm) if r.state in UNSETTLED]) > 1:
            yield f"VM {vm} has two actions in flight: {sent[0]} and {sent[1]}"


def _vms(state: State) -> Iterator[str]:
    for name, record in state.inventory.vms.items():
        deploys = [r.action for r in state.chain(name) if r.action.operation is Operation.DEPLOY]
        if record.state is VMState.STARTING and [a.host for a in deploys] != [record.host]:
            yield f"VM {name} is starting on {record.host}, but has no deploy there"
        elif record.state is not VMState.STARTING and deploys:
            yield f"VM {name} is {record.state}, but has the open action {deploys[0]}"
        resizes = sum(r.action.operation is Operation.RESIZE for r in state.chain(name))
        if resizes != (record.resizing is not None):
            yield f"VM {name} has {resizes} open resizes, but is to have the size {record.resizing}"
        if (record.host is None) != (record.state in (VMState.WAITING, VMState.PARKED)):
            yield f"VM {name} is {record.state}, but its host is {record.host}"
    for name, app in state.tenants.applications.items():
        if app.holds_resources and not app.tracked:
            yield f"application {name} holds resources, but does not count as running"
        for taker in filter(None, (p.taker for p in app.placeholders.values())):
            vm = state.inventory.vms.get(taker)
            if vm is None or vm.state is not VMState.STARTING:
                yield f"application {name} is swapping in {taker}, which is not starting"


def _accounts(state: State) -> Iterator[str]:
    sums = _sums(state)
    kept: dict[tuple[object, str], Counter[str]] = {}
    for host, book in state.inventory.hosts.items():
        kept |= {(f"host {host}", key): getattr(book, key) for key in ("allocated", "claimed")}
    for key, account in state.tenants.accounts.open.items():
        kept |= {(key, total): getattr(account, total) for total in Charge._fields}
        kept[key, "running"] = Counter(applications=SCALE * account.running)
    for (whose, what), amounts in kept.items():
        if amounts != (summed := sums[whose, what]):
            yield f"{whose} has {_describe(amounts)} {what}, but the sum is {_describe(summed)}"
    vms = state.inventory.vms.values()
    needs = Counter(vm.need for vm in vms if vm.parts)
    if dict(state.inventory.allocated_needs) != needs:
        yield "the sizes that hold cells or devices are miscounted"
    if dict(state.inventory.placed.shapes) != Counter(vm.shape for vm in vms if vm.host):
        yield "the sizes of the VMs that have a host are miscounted"


def _sums(state: State) -> _Sums:
    sums: _Sums = defaultdict(Counter)
    vms, tenants = state.inventory.vms, state.tenants
    for action, claim in ((r.action, r.claim) for r in state.ledger.records.values()):
        sums[f"host {action.host}", "claimed"].update(dict(parts_of(claim)))
        if state.places and action.operation in ARRIVALS:
            sums[f"host {action.host}", "claimed"].update(dict(vms[action.vm].shape))
        elif state.places and action.operation is Operation.RESIZE:
            sums[f"host {action.host}", "claimed"].update(_growth(vms[action.vm]))

    def charge(app: ApplicationRecord | None, total: str, amounts: Mapping[str, int]) -> None:
        if app is not None:
            for account in app.accounts:
                sums[account.key, total].update(amounts)

    for vm in vms.values():
        size, owner = dict(vm.shape), tenants.of(vm.vm)
        if vm.state is VMState.WAITING:
            charge(owner, "pending", size)
        if vm.host is not None:
            charge(owner, "assumed", size)
            charge(owner, "assumed", _growth(vm))
            if vm.released or vm.evicting:
                charge(owner, "leaving", size)
        if vm.home is not None:
            sums[f"host {vm.home}", "allocated"].update(dict(vm.footprint))
            charge(owner, "allocated", size)
    for app in tenants.applications.values():
        if app.tracked:
            charge(app, "running", {"applications": SCALE})
        for placeholder in app.placeholders.values():
            whole = Counter(dict(app.size_of(placeholder)))
            taker = vms.get(placeholder.taker or "")
            rest = whole - Counter(dict(taker.shape)) if taker else whole
            if placeholder.host is not None:
                shared = taker is not None and taker.host == placeholder.host
                sums[f"host {placeholder.host}", "claimed"].update(rest if shared else whole)
                parts, taken = Counter(dict(placeholder.parts)), taker.parts if taker else ()
                parts -= Counter(dict(taken if shared else ()))
                sums[f"host {placeholder.host}", "claimed"].update(parts)
                charge(app, "assumed", rest)
            elif taker is None:
                charge(app, "pending", whole)
    return sums


def _growth(vm: VMRecord) -> Counter[str]:
    wanted = Counter({name: round(n * SCALE) for name, n in (vm.resizing or {}).items()})
    return wanted - Counter(dict(vm.shape))


def _describe(amounts: Counter[str]) -> str:
    return describe(sorted(item for item in amounts.items() if item[1])) or "nothing"
