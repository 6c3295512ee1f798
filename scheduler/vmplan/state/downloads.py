"""Adds a prefetch before each deploy that needs one. Deploys of one image share it."""

import attrs

from vmplan.cluster.record import ARRIVALS
from vmplan.plan.action import Action, Cause, Operation
from vmplan.plan.merge import merge
from vmplan.plan.slots import Scope
from vmplan.plan.states import APPLYING, CANCELLED, READY, WAITING, ActionRecord
from vmplan.plan.submission import Plan
from vmplan.plan.tiers import TIERS
from vmplan.state.state import State

_AHEAD = frozenset({Cause.DEMAND, Cause.ANNOUNCE, Cause.SUBMIT})
"""The causes of the prefetches that are wanted whether or not a deploy waits for them."""


def after_downloads(state: State, plan: Plan, cause: Cause, now: float) -> Plan:
    """Make each of vmplan's deploys to a host that lacks its image depend on a prefetch.

    Any arrival also depends on the prefetches that may still be deleting its image from its host.
    """
    actions = list(plan.actions)
    for index, action in enumerate(actions):
        record = state.inventory.vms.get(action.vm) if action.operation in ARRIVALS else None
        if record is None or (image := record.vm.image) is None:
            continue
        after = _deleting(state, action.host, image)
        if action.operation is Operation.DEPLOY and cause is not Cause.SUBMIT:
            wanted = Action.prefetch(image, host=action.host, priority=action.priority)
            if (earlier := download(state, wanted, cause, now)) is not None:
                after.append(earlier)
        if after:
            actions[index] = attrs.evolve(action, after=(*action.after, *after))
    return plan if tuple(actions) == plan.actions else Plan(actions, optimizes=plan.optimizes)


def _deleting(state: State, host: str, image: str) -> list[int]:
    if image not in state.inventory.hosts[host].status.evicted:
        return []
    others = (i for i, other in state.images.prefetches.get(host, {}).items() if other != image)
    return [i for i in others if state.ledger.records[i].state is APPLYING]


def download(state: State, prefetch: Action, cause: Cause, now: float) -> int | None:
    """Find or add a prefetch of that image on that host.

    Returns its ID, or None if there is none.
    """
    images, ledger, host, image = state.images, state.ledger, prefetch.host, prefetch.image or ""
    book = state.inventory.hosts.get(host)
    if book is None or book.status.unschedulable or images.has(host, image):
        return None
    others = under_way(state, host, image)
    for other in others:
        if other.state in (READY, APPLYING) and not other.aborting:
            images.expect(other.action.id, image)
            ledger.dispatcher.promote(other.action, other.action.priority, TIERS[Cause.DEMAND], 0)
            return other.action.id
    deploying = ledger.caps.get(Scope.HOST, host, ledger.caps.pool_of(Operation.DEPLOY)).holders
    if others or any(images.downloads.get(action_id) == image for action_id in deploying):
        return None
    side_by_side = ledger.limits.operations[Operation.PREFETCH] > 1
    if not images.may_fetch(host, image, now) or (side_by_side and _deleting(state, host, image)):
        return None
    plan = Plan([attrs.evolve(prefetch, cluster=book.host.cluster)])
    return merge(ledger, plan, now, cause).accepted[0].id


def under_way(state: State, host: str, image: str) -> list[ActionRecord]:
    """The open prefetches of an image on a host, except WAITING ones, which may never be sent."""
    records = (state.ledger.records[i] for i in state.images.prefetches_of(host, image))
    return [record for record in records if record.state is not WAITING]


def drop_unwanted(state: State, now: float) -> None:
    """Cancel the prefetches that were made for deploys, once no deploy waits for them."""
    ledger = state.ledger
    hosts = {
        record.action.host: None
        for record in ledger.journal
        if record.action.is_prefetch
        or (record.action.after and record.state in (WAITING, CANCELLED))
    }
    for host in hosts:
        records = [ledger.records[i] for i in state.images.prefetches.get(host, ())]
        awaited = {r.action.id for r in records if ledger.dependants(r.action.id)}
        in_the_way = any(r.state is READY and r.action.id in awaited for r in records)
        for record in records:
            if record.action.cause in _AHEAD or record.action.id in awaited:
                continue
            ledger.cancel(record.action.id, now, "no VM waits for it any more")
            if in_the_way and record.state is APPLYING and _may_abort(state, record.action, now):
                ledger.abort(record.action.id)


def _may_abort(state: State, prefetch: Action, now: float) -> bool:
    """Whether to abort a download. It is left to finish if more VMs may ask for its image."""
    demand = state.images.demand
    wanted = {each.vm.image for each in demand.worth_fetching(now)} | demand.announcements(now)
    return state.settings.driver.can_abort(prefetch.operation) and prefetch.image not in wanted
