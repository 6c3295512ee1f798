"""The applier: the only way in which a decision changes the state.

Every action enters the ledger through `apply`, whether it comes from a planner, the rebalancer, a
release or a caller. A planner works on a snapshot while the state keeps changing, so each action is
checked against the live state, and then stored with its cause and its claim. When a cycle's
decision is refused, the scheduler is woken to plan again.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence

from vmplan.cluster.admission import Admission, locate
from vmplan.cluster.host_accounts import has_claim
from vmplan.cluster.record import ARRIVALS
from vmplan.cluster.rules.rings import unplaced_ring
from vmplan.cluster.wakeups import Wake
from vmplan.plan.action import CALLS, Action, Cause, Operation, numbered, trusted
from vmplan.plan.merge import Admit, judge, merge
from vmplan.plan.states import LIVE, UNSENT, WAITING, ActionRecord, Claim
from vmplan.plan.submission import Plan, Receipt, Refusal
from vmplan.planners.losses.headroom import is_restart
from vmplan.planners.proposal import (
    Decision,
    GangHosts,
    Proposal,
)
from vmplan.state.chains import chain_to_follow, giving_way
from vmplan.state.downloads import after_downloads, download
from vmplan.state.notes import apply_note, live_if_unchanged
from vmplan.state.persistence.shards import check_clusters
from vmplan.state.state import State
from vmplan.tenants.admission import over_limit


def apply(state: State, proposal: Proposal, now: float) -> Receipt:
    """Admit a proposal's actions, and merge them into the running plan."""
    if isinstance(proposal.actions, Plan):
        receipt = _merge(state, proposal.actions, proposal, now)
        if state.settings.headroom and any(
            _was_held_to_headroom(state, a) for a in receipt.accepted
        ):
            state.spare_room.taken_outside_cycles()
        return receipt
    if proposal.cause is Cause.DEMAND:
        for action in proposal.actions:
            download(state, action, Cause.DEMAND, now)
        return Receipt(accepted=[], refused=[], plan=None)
    actions = _still_wanted(state, proposal, proposal.actions)
    if not (
        actions
        and _claim_spare_room(state, proposal, actions)
        and _give_up_replaced(state, proposal, actions, now)
    ):
        state.wakeups.wake(Wake.REFUSED)
        return Receipt(accepted=[], refused=[], plan=None)
    receipt = _merge(state, Plan(_filled_in(state, proposal, actions)), proposal, now)
    if len(receipt.accepted) < len(proposal.actions):
        state.wakeups.wake(Wake.REFUSED)
        _give_placeholders_back(state, proposal)
    return receipt


def apply_all(state: State, decisions: Sequence[Decision], now: float) -> None:
    """Carry out a planner's decisions. Whatever claims room is applied in the planner's order."""
    with state.wakeups.applying(actions=any(isinstance(each, Proposal) for each in decisions)):
        _apply_in_order(state, decisions, now)


def _apply_in_order(state: State, decisions: Iterable[Decision], now: float) -> None:
    deploys: list[Proposal] = []
    for decision in decisions:
        if isinstance(decision, Proposal) and not (decision.atomic or decision.supersedes):
            deploys.append(decision)
            continue
        if isinstance(decision, (Proposal, GangHosts)):
            _apply_deploys(state, deploys, now)
            deploys = []
        if isinstance(decision, Proposal):
            apply(state, decision, now)
        else:
            apply_note(state, decision, now)
    _apply_deploys(state, deploys, now)


def _apply_deploys(state: State, proposals: list[Proposal], now: float) -> None:
    """For speed, each run of simple deploys with one cause is applied as one proposal."""
    for cause, run in itertools.groupby(proposals, lambda proposal: proposal.cause):
        joined = list(run)
        actions = [action for proposal in joined for action in proposal.bare_actions]
        basis = [record for proposal in joined for record in proposal.basis]
        parts = {key: each for proposal in joined for key, each in proposal.parts.items()}
        apply(state, Proposal(cause, actions, basis=basis, parts=parts), now)


def _still_wanted(state: State, proposal: Proposal, actions: Sequence[Action]) -> list[Action]:
    """A planner's actions, without those whose VM or host has changed since its snapshot."""
    inventory = state.inventory
    changed = {seen.vm.id for seen in proposal.basis if live_if_unchanged(state, seen) is None}
    wanted = [a for a in actions if a.vm not in changed and a.host in inventory.hosts]
    if followers := [a for a in wanted if inventory.vms[a.vm].vm.beside]:
        wanted = _with_whole_rings(state, wanted, followers)
    if proposal.atomic and len(wanted) < len(actions):
        return []
    if proposal.cause is Cause.DRAIN and inventory.draining.isdisjoint(a.source for a in actions):
        return []
    return wanted


def _was_held_to_headroom(state: State, action: Action) -> bool:
    if action.cause is Cause.RESIZE:
        return bool(state.inventory.vms[action.vm].growth)
    return action.cause is Cause.REBALANCE


def _claim_spare_room(state: State, proposal: Proposal, actions: list[Action]) -> bool:
    """Take spare room under `headroom`. False if the cycle's snapshot of that room is outdated."""
    if not state.settings.headroom or proposal.placeholders:  # A placeholder has its room already.
        return True
    deployed = (state.inventory.vms[a.vm] for a in actions if a.operation is Operation.DEPLOY)
    return all(map(is_restart, deployed)) or state.spare_room.take_for_request()


def _with_whole_rings(state: State, actions: list[Action], followers: list[Action]) -> list[Action]:
    """Drop the deploy of a VM in a ring of `beside` rules, if other members lost their host."""
    rules, vms, starting = state.inventory.rules(), state.inventory.vms, {a.vm for a in followers}
    rings = {vm: unplaced_ring(rules, vms[vm]) for vm in starting}
    return [a for a in actions if all(r.vm.id in starting for r in rings.get(a.vm, ()))]


def _give_up_replaced(state: State, proposal: Proposal, actions: list[Action], now: float) -> bool:
    """Release the deploy or the placeholders that these deploys replace. False if one is gone."""
    if proposal.supersedes is not None:
        deploy = actions[-1]
        old = state.ledger.records.get(proposal.supersedes)
        if old is None or old.state not in UNSENT or old.sends:
            return False
        if len(state.ledger.chains[deploy.vm]) > 1:  # A caller's action now depends on it.
            return False
        state.ledger.cancel(proposal.supersedes, now, f"its VM starts sooner on {deploy.host}")
    for index, record, action in zip(proposal.placeholders, proposal.basis, actions, strict=False):
        parts = proposal.parts.get((action.vm, action.host), ())
        if not state.tenants.take_placeholder(record._replace(parts=parts), index, action.host):
            _give_placeholders_back(state, proposal)
            return False
    return True


def _give_placeholders_back(state: State, proposal: Proposal) -> None:
    if proposal.placeholders and (app := state.tenants.of(proposal.basis[0].vm)):
        for record in proposal.basis:
            state.tenants.end_swap(app, record.vm.id, confirmed=False)


def _filled_in(state: State, proposal: Proposal, actions: list[Action]) -> list[Action]:
    """Add to a planner's actions their clusters, priorities and `beside` dependencies."""
    inventory, done = state.inventory, []
    deployed: set[str] = set()
    for action in actions:
        vm, after = inventory.vms[action.vm].vm, action.after
        if action.operation is Operation.DEPLOY:
            if vm.beside:
                after = (*after, *_arrivals_of(state, vm.beside, deployed))
            deployed.add(vm.id)
        # The actions that make way for a VM are as urgent as that VM.
        makes_way = proposal.atomic and action.operation is not Operation.DEPLOY
        priority = state.tenants.priority(proposal.basis[0].vm if makes_way else vm)
        cluster = inventory.hosts[action.host].host.cluster
        filled = after, cluster, priority
        if filled == (action.after, action.cluster, action.priority):
            done.append(action)
        else:
            done.append(trusted(action.operation, vm.id, action.host, action.source, *filled))
    return done


def _arrivals_of(state: State, leaders: Iterable[str], deployed: set[str]) -> Iterable[str | int]:
    """The arrivals that a VM must wait for, so that it never runs before the VMs it is `beside`."""
    for leader in leaders:
        if leader in deployed:
            yield leader
        else:
            arrivals = [r for r in state.chain(leader) if r.action.operation in ARRIVALS]
            yield from (last.action.id for last in arrivals[-1:] if last.state in LIVE)


def _merge(state: State, plan: Plan, proposal: Proposal, now: float) -> Receipt:
    if not state.places:
        check_clusters(state.elsewhere, (action.cluster for action in plan.actions))
        return merge(state.ledger, plan, now, proposal.cause)
    plan = locate(state.inventory, plan)
    in_the_way = giving_way(state, (a.vm for a in plan.actions)) if proposal.cause in CALLS else []
    if proposal.atomic and (refused := _dry_run_merge(state, plan, proposal, in_the_way, now)):
        return Receipt(accepted=[], refused=refused, plan=None)
    for entry in reversed(in_the_way):
        state.ledger.cancel(entry.action.id, now, "a direct call on its VM replaces it")
    if Operation.PREFETCH in state.ledger.operations:
        plan = after_downloads(state, plan, proposal.cause, now)
    admit = _admission(state, state.ledger.records, plan, proposal)
    manual = state.settings.rebalancing.mode == "recommend"
    return merge(state.ledger, plan, now, proposal.cause, admit, manual=manual)


def _admission(
    state: State, records: Mapping[int, ActionRecord], plan: Plan, proposal: Proposal
) -> Admit:
    admission = Admission(state.inventory, records, plan, proposal.cause, proposal.parts)
    if proposal.cause in CALLS:
        for vm in {action.vm for action in plan.actions} & state.ledger.chains.keys():
            admission.follow(vm, chain_to_follow(state, vm))
    if not state.tenants.applications:
        return admission

    def admit(action: Action, after: list[int]) -> Refusal | Claim:
        refusal = over_limit(state.tenants, state.inventory, records, action, after)
        return refusal or admission(action, after)

    return admit


def _dry_run_merge(
    state: State, plan: Plan, proposal: Proposal, without: list[ActionRecord], now: float
) -> list[Refusal]:
    """The refusals that a merge would give, `without` some open actions. It changes nothing."""
    ledger, cause, tentative = state.ledger, proposal.cause, dict[int, ActionRecord]()

    def accept(action: Action, after: list[int], claim: Claim) -> Action:
        action = numbered(action, ledger.next_id + len(tentative), tuple(after), cause)
        tentative[action.id] = record = ActionRecord(
            action=action, plan=0, state=WAITING, submitted_at=now, changed_at=now, claim=claim
        )
        state.lifecycle.book(record)
        return action

    for record in filter(has_claim, reversed(without)):
        state.inventory.unclaim(record.action)
    admit = _admission(state, ChainMap(tentative, ledger.records), plan, proposal)
    _, refused = judge(ledger, plan, cause, admit, accept)
    for record in filter(has_claim, reversed(tentative.values())):
        state.inventory.unclaim(record.action)
    for record in without:
        state.lifecycle.book(record)
    return refused
