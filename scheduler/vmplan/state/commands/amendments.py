"""The command by which an operator changes some of a known VM's rules, and keeps the rest."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

import attrs

from vmplan import fields, values
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.rules.wording import rules_of
from vmplan.cluster.vm import VM
from vmplan.errors import Conflict, InputError, NotFound
from vmplan.plan.action import Action
from vmplan.planners.diagnosis import no_move
from vmplan.planners.moves.drain import drains
from vmplan.planners.moves.repair import repairs
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Proposal
from vmplan.planners.snapshot import Work
from vmplan.state.commands.base import Answer, ConsoleCommand, done, lines
from vmplan.state.commands.descriptions import check_identity, describe_anew
from vmplan.state.commands.moves import planning_size
from vmplan.state.commands.vms import vm_ids
from vmplan.state.persistence.codec import decode, encode
from vmplan.state.queries.waits import why_unplaced
from vmplan.state.state import State
from vmplan.values import span

SETTABLE = {
    field.name: field.default
    for field in attrs.fields(VM)
    if field.name not in ("id", "resources", "application", "task_group")
}
"""The fields of a VM that can be set, each with its default."""
_LABEL = "requires."
_EXPLAINED = 10
"""An answer forecasts the effect on this many VMs, since each may need a search of the hosts."""


def _changes(value: object, what: str) -> dict[str, Any]:
    return values.mapping(value, what, values.json_data)


@attrs.frozen
class Amended:
    changed: list[str]
    report: list[str]
    """For each VM: what has changed, and what follows from that."""


@attrs.frozen(field_transformer=fields.checked())
class Amend(ConsoleCommand[Amended]):
    """Change fields of VMs' descriptions, of all the VMs or of none."""

    kind = "set"
    vms: tuple[str, ...] = attrs.field(converter=vm_ids)
    changes: Annotated[Mapping[str, Any], _changes] = attrs.field(repr=False)
    """New values by field. The labels of `requires` join those that the VM has."""
    unset: Annotated[tuple[str, ...], values.names] = ()
    """The fields to clear, or `requires.KEY` for one label."""

    def __attrs_post_init__(self) -> None:
        for name in (*self.changes, *(n for n in self.unset if not n.startswith(_LABEL))):
            if name not in SETTABLE:
                known = ", ".join(sorted(SETTABLE))
                raise InputError(f"{values.shown(name)} cannot be set or unset; these can: {known}")
        labels = values.instance(self.changes.get("requires", {}), dict, "requires")
        for name in (*self.changes.keys() - {"requires"}, *(_LABEL + key for key in labels)):
            if name in self.unset:
                raise InputError(f"{name} is both set and unset")

    def size(self, state: State) -> int:
        inventory = state.inventory
        evacuees = sum(inventory.hosts[host].vms for host in inventory.draining)
        return len(self.vms) + evacuees + min(len(self.vms), _EXPLAINED) * planning_size(state)

    def run(self, state: State, now: float) -> Amended:
        if why := state.settings.driver.no_set:
            raise InputError(f"a VM's rules cannot be set here: {why}")
        before = {vm: state.inventory.record(vm) for vm in self.vms}
        amended = [record._replace(vm=self._amended(record.vm)) for record in before.values()]
        changed = [record for record in amended if record.vm != before[record.vm.id].vm]
        for record in changed:
            if record.released:
                raise Conflict(f"VM {record.vm.id} is being released")
            check_identity(state, before[record.vm.id].vm, record.vm)
            _check_time_left(before[record.vm.id], record, now)
        if changed:
            self._check_targets(state)
        describe_anew(state, changed, "update", now)
        report = [_difference(before[record.vm.id].vm, record.vm) for record in amended]
        drain_moves = functools.cache(lambda: _drain_moves(state, now))
        for index, vm in enumerate(self.vms[:_EXPLAINED]):
            follows = _what_follows(state, vm, now, drain_moves)
            report[index] = "\n  ".join([report[index], *follows])
        return Amended([record.vm.id for record in changed], report)

    def _amended(self, vm: VM) -> VM:
        given: dict[str, Any] = encode(vm)
        given.update((name, SETTABLE[name]) for name in self.unset if name in SETTABLE)
        labels = (given.get("requires") or {}).items()
        kept = {key: value for key, value in labels if _LABEL + key not in self.unset}
        given |= self.changes
        given["requires"] = (kept | self.changes.get("requires", {})) or None
        new = decode(given, VM)
        # Drop unset rules from `soft`, or one that is set again later would silently be soft.
        return attrs.evolve(new, soft=[name for name in new.soft if name not in self.unset])

    def _check_targets(self, state: State) -> None:
        """Refuse a rule that names an unknown host, VM or cluster. It would strand its VM."""
        changes, inventory = self.changes, state.inventory
        for host in filter(None, (changes.get("pin"), *(changes.get("prefers") or ()))):
            inventory.book(host)
        for vm in changes.get("beside") or ():
            inventory.record(vm)
        if (cluster := changes.get("cluster")) and cluster not in state.clusters():
            raise NotFound(f"unknown cluster {cluster!r}")

    def answer(self, state: State, amended: Amended) -> Answer:
        return done(lines(amended.report), changed=amended.changed)


def _check_time_left(old: VMRecord, new: VMRecord, now: float) -> None:
    """Refuse a `ttl` or `deadline` that has passed. It counts from the start or request."""
    if new.expires_at is not None and new.expires_at != old.expires_at and new.expires_at <= now:
        limit, since = "ttl", new.started_at
        if since is None:
            limit, since = "deadline", new.requested_at
        raise Conflict(
            f"VM {new.vm.id} would end at once: its {limit} counts from {span(now - since)} ago. "
            "Give a longer one, or `release` it"
        )


def _difference(old: VM, new: VM) -> str:
    was, is_now, parts = _in_words(old), _in_words(new), []
    for name in SETTABLE:
        if getattr(old, name) == getattr(new, name):
            continue
        if name in is_now:
            differs = was.get(name) not in (None, is_now[name])
            parts.append(is_now[name] + (f" (before: {was[name]})" if differs else ""))
        elif name in was:
            parts.append(f"removed: {was[name]}")
    changed = "changed" if old != new else "no change"
    return f"{new.id}: {'; '.join(parts) or changed}"


def _in_words(vm: VM) -> dict[str, str]:
    others = {
        "priority": f"priority {vm.priority}",
        "image": vm.image and f"image {vm.image}",
        "deadline": vm.deadline and f"deadline {span(vm.deadline)}",
        "ttl": vm.ttl and f"ttl {span(vm.ttl)}",
        "on_lost": vm.on_lost and f"on_lost {vm.on_lost}",
        "data": vm.data is not None and "data",
    }
    return rules_of(vm) | {name: text for name, text in others.items() if isinstance(text, str)}


def _what_follows(
    state: State, vm: str, now: float, drain_moves: Callable[[], list[Action]]
) -> Iterator[str]:
    record = state.inventory.vms[vm]
    if record.expires_at is not None:
        ends = "it is released in" if record.started_at else "it ends unless it is sent within"
        yield f"{ends} {span(record.expires_at - now)}"
    if record.state is VMState.WAITING:
        reason = why_unplaced(state, record, now, most=1)[0]
        yield (
            "it is placed by its rules" if reason.kind == "turn" else f"it waits: {reason.message}"
        )
    elif chain := state.chain(vm):
        yield f"its rules are checked once {chain[-1].action} has ended"
    elif record.home is not None:
        moves = [move for move in drain_moves() if move.vm == vm]
        if record.home in state.inventory.draining:
            yield f"{record.home} is being drained, so it is to be moved off"
            yield _forecast(state, record, moves, now)
        elif moves:
            yield "it is to make way for a drain"
            yield _forecast(state, record, moves, now)
        else:
            yield from _repair(state, record, record.home, now)


def _drain_moves(state: State, now: float) -> list[Action]:
    """The moves that the next cycle will plan for the drains, found with the same planner."""
    if not state.evacuating:
        return []
    scorer = state.planner.scorer(state.snapshot(), now)
    return _proposed(drains(scorer, MigrationSearch(scorer)))


def _repair(state: State, record: VMRecord, host: str, now: float) -> Iterator[str]:
    """Describe what the next cycle will do about a VM's rules, using the same planner."""
    if not (unmet := list(state.inventory.rules().unmet(record, host, Moment.STAY))):
        yield f"it stays on {host}"
        return
    check, blame = max(unmet, key=lambda found: found[0].hard)
    if not check.hard:
        yield f"it stays on {host} until a rebalancing, although {blame.text}"
        return
    yield f"it breaks a rule on {host}: {blame.text}"
    snapshot = state.snapshot()
    snapshot.work = Work(to_recheck=[record.vm.id])
    found = repairs(snapshot, MigrationSearch(state.planner.scorer(snapshot, now)))
    yield _forecast(state, record, _proposed(found), now)


def _proposed(decisions: Iterable[object]) -> list[Action]:
    return [a for each in decisions if isinstance(each, Proposal) for a in each.bare_actions]


def _forecast(state: State, record: VMRecord, moves: list[Action], now: float) -> str:
    """Describe the expected moves for a VM that must leave its host, or why there are none."""
    if moves:
        return "expected: " + values.some(f"{a.vm} moves to {a.host}" for a in moves)
    reasons = no_move(state.snapshot(), record, state.settings.tuning, now)
    return "it cannot move for now" + (f": {reasons[0].message}" if reasons else "")
