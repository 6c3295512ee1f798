"""Checks that an action suits its VM's state, obeys the rules and fits its host.

Each action is checked twice. When its plan is applied, it is checked against the cluster as the
plan's earlier actions will leave it. Just before it is sent, it is checked against the cluster as
it is.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import attrs

from vmplan.cluster.claims import claim_for
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.parts import NO_LAYOUT, Room
from vmplan.cluster.record import ARRIVALS, HOSTLESS, VMRecord, VMState, effect_of
from vmplan.cluster.resources import Shape, describe
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.rules.terms import bound_to
from vmplan.errors import Conflict, InputError
from vmplan.plan.action import Action, Cause, Operation, vacates
from vmplan.plan.states import ActionRecord, Claim
from vmplan.plan.submission import Plan, Reason, Refusal

Wishes = Mapping[tuple[str, str], Shape]
"""By VM and host, the cells and devices that a planner has chosen."""

_ALL = 10**15
MAX_ANCESTORS = 1000
"""How many indirect dependencies of an arrival are searched for departures that make its room."""


def locate(inventory: Inventory, plan: Plan) -> Plan:
    """The plan with each action in its host's cluster. An unknown host is an error."""
    actions = []
    for index, action in enumerate(plan.actions):
        try:
            cluster = inventory.book(action.host).host.cluster
            if action.source is not None:
                inventory.book(action.source)
            if plan.optimizes not in (None, cluster):
                raise Conflict(
                    f"{action.host} is in cluster {cluster}, "
                    f"but the plan optimizes {plan.optimizes}"
                )
        except InputError as error:
            raise type(error)(f"actions[{index}] ({action}): {error}") from None
        same = action.cluster == cluster
        actions.append(action if same else attrs.evolve(action, cluster=cluster))
    return plan if tuple(actions) == plan.actions else Plan(actions, optimizes=plan.optimizes)


def projected(record: VMRecord, chain: Iterable[ActionRecord]) -> tuple[VMState, str | None]:
    """A VM's state and host once its open actions have succeeded."""
    state, host = record.state, record.host
    for entry in chain:
        state, host = effect_of(entry.action.operation).get(state, state), entry.action.host
    return state, host


@attrs.define
class _Overlap:
    """The room on one host that is counted twice: for an arrival, and a departure it depends on."""

    seen: int = 0
    """How many of the host's dependent arrivals are counted so far."""
    shared: Counter[str] = attrs.Factory(Counter)
    unspent: dict[int, Counter[str]] = attrs.Factory(dict)
    """By departure, the part of its room that no arrival has been matched with."""


class Admission:
    """Admits or refuses the actions of one plan, in their order."""

    def __init__(
        self,
        inventory: Inventory,
        actions: Mapping[int, ActionRecord],
        plan: Plan,
        cause: Cause,
        chosen_parts: Wishes,
    ) -> None:
        """`actions` is a live view of the open actions, which grows as the plan's are accepted."""
        self._inventory = inventory
        self._actions = actions
        self._cause = cause
        self._chosen_parts = chosen_parts
        self._ends = {
            action.vm: action.host
            for action in plan.actions
            if action.source is not None and action.vm in inventory.affinity.terms
        }
        """The final host of each VM that the plan migrates and that has affinity terms."""
        self._projected: dict[str, tuple[VMState, str | None]] = {}
        self._overlaps: dict[str, _Overlap] = {}

    def follow(self, vm: str, chain: Iterable[ActionRecord]) -> None:
        """Check a VM's new actions against the state that its open actions will leave it in."""
        self._projected[vm] = projected(self._inventory.vms[vm], chain)

    def __call__(self, action: Action, after: list[int]) -> Refusal | Claim:
        """Refuse an action, or grant its claim."""
        if action.is_fence and self._cause is not Cause.FAILOVER:
            why = "a controller powers a host off only under `fence_after`; if it is off, fence it"
            return Refusal(action, Reason.UNSUPPORTED, why)
        if not action.vm:
            if action.host in self._inventory.fenced:
                return Refusal(action, Reason.HOST_DRAINING, f"{action.host} is fenced")
            return ()
        record = self._inventory.vms.get(action.vm)
        if record is None:
            return Refusal(action, Reason.UNKNOWN_VM, "the VM was never requested, or is gone")
        if record.released and action.operation is not Operation.TERMINATE:
            return Refusal(action, Reason.WRONG_STATE, "the VM is being released")
        if action.source and (why := _why_it_stays(self._inventory, action, record, self._cause)):
            return Refusal(action, Reason.WRONG_STATE, why)
        if record.twin and action.operation is Operation.RESUME:
            return Refusal(action, Reason.RULE, record.twin)
        state, host = self._projected.get(action.vm, (record.state, record.host))
        verdict: Refusal | Claim = unsuitable(action, state, host) or ()
        if not verdict and action.operation in ARRIVALS:
            verdict = self._arrival(action, record, after)
        elif not verdict and action.operation is Operation.RESIZE:
            verdict = self._resize(action, record)
        refused = isinstance(verdict, Refusal)
        if not refused:
            self._projected[action.vm] = effect_of(action.operation)[state], action.host
        if refused or self._ends.get(action.vm) == action.host:
            self._ends.pop(action.vm, None)
        return verdict

    def _resize(self, action: Action, record: VMRecord) -> Refusal | Claim:
        if record.resizing is None:
            return Refusal(action, Reason.WRONG_STATE, "a plan cannot resize a VM; call `resize`")
        if why := why_no_resize(self._inventory, record, action.host):
            return Refusal(action, Reason.NO_ROOM, why)
        book, held = self._inventory.hosts[action.host], self._inventory.parts_before(action.vm)
        return claim_for(record, action.operation, book, held)

    def _arrival(self, action: Action, record: VMRecord, after: list[int]) -> Refusal | Claim:
        affinity = self._inventory.affinity
        assumed = self._assumed(record, after) if action.vm in affinity.terms else {}
        actual = {vm: affinity.move(vm, route) for vm, route in assumed.items()}
        refusal = _forbidden(self._inventory, action, record, Moment.PLAN)
        for vm, route in actual.items():
            affinity.move(vm, route)
        if refusal is not None:
            return refusal
        book, claim = self._inventory.hosts[action.host], record.shape
        if book.layout is not NO_LAYOUT or record.vm.cells:
            if why := book.layout.why_unsuited(record.need):
                return Refusal(action, Reason.NO_ROOM, f"{action.host} has {why}")
            claim += self._parts(action, record, after)
        if not book.holds(claim) and (lack := self._lack(action.host, claim, after)):
            return Refusal(action, Reason.NO_ROOM, f"{action.host} lacks {describe(lack.items())}")
        return claim

    def _parts(self, action: Action, record: VMRecord, after: list[int]) -> Shape:
        """The planner's choice of cells and devices if it fits, or else the best that does."""
        book = self._inventory.hosts[action.host]
        rooms: list[Room] = [book.free]
        if after and book.layout.binds(record.need):
            lack = self._lack(action.host, tuple((n, _ALL) for n in book.layout.capacity), after)
            rooms.insert(0, lambda part: _ALL - lack[part])
        chosen = self._chosen_parts.get((action.vm, action.host), ())
        fitting = next(book.layout.ways(record.need, *rooms, like=chosen), ()) if chosen else ()
        return fitting or book.layout.choose(record.need, *rooms)

    def _assumed(self, record: VMRecord, after: list[int]) -> dict[str, Route]:
        """Other VMs' routes, once the plan is merged and an action's dependencies are done."""
        affinity = self._inventory.affinity
        routes = {
            vm: affinity.routes[vm]._replace(final=(self._ends[vm],))
            for vm in (bound_to(record.vm, affinity) if self._ends else ())
            if vm in self._ends
        }
        for action in self._ancestors(after):
            if (left := vacates(action)) and action.vm in affinity.terms:
                routes[action.vm] = routes.get(action.vm, affinity.routes[action.vm]).past(left)
        return routes

    def _lack(self, host: str, shape: Shape, after: list[int]) -> Counter[str]:
        """The shortfall for a new claim, for the worst order of the host's other actions."""
        book = self._inventory.hosts[host]
        lack = book.short_to_claim(shape)
        if not lack or not after or next(self._leaving(host, after), None) is None:
            return lack
        # An arrival never overlaps with a departure that it depends on, so count their room once.
        overlap = self._overlaps.setdefault(host, _Overlap())
        newest = itertools.islice(
            reversed(book.dependent.values()), len(book.dependent) - overlap.seen
        )
        for arrival in reversed(list(newest)):
            need = Counter(dict(self._actions[arrival.id].claim))
            for departure, room in self._leaving(host, arrival.after):
                shared = need & overlap.unspent.setdefault(departure, room)
                overlap.unspent[departure] -= shared
                overlap.shared += shared
                if not (need := need - shared):
                    break
        overlap.seen = len(book.dependent)
        lack -= overlap.shared
        for departure, room in self._leaving(host, after):
            if not (lack := lack - overlap.unspent.get(departure, room)):
                break
        return lack

    def _leaving(self, host: str, after: Iterable[int | str]) -> Iterator[tuple[int, Counter[str]]]:
        """The departures from a host among these actions and their dependencies, nearest first."""
        for action in self._ancestors(after):
            if vacates(action) == host:
                shape = self._inventory.vms[action.vm].shape
                parts = self._inventory.parts_before(action.vm, action.id)
                yield action.id, Counter(dict(shape + parts))

    def _ancestors(self, after: Iterable[int | str]) -> Iterator[Action]:
        ids = list(dict.fromkeys(map(int, after)))
        seen, most = set(ids), len(ids) + MAX_ANCESTORS
        for action_id in ids:
            if (record := self._actions.get(action_id)) is None:
                continue
            yield (action := record.action)
            for earlier in map(int, action.after[: most - len(ids)]):
                if earlier not in seen:
                    seen.add(earlier)
                    ids.append(earlier)


def stale(inventory: Inventory, accepted: ActionRecord) -> str | None:
    """Why an accepted action must not be sent now, or None if it may be."""
    action = accepted.action
    record = inventory.vms[action.vm]
    book = inventory.hosts[action.host]
    if book.host.cluster != action.cluster:
        return f"{action.host} is now in cluster {book.host.cluster}"
    if record.released and action.operation is not Operation.TERMINATE:
        return "the VM is being released"
    if refusal := unsuitable(action, record.state, record.host):
        return refusal.message
    if record.twin and action.operation is Operation.RESUME:
        return record.twin
    if not accepted.claim:
        return None
    if action.source and (why := _why_it_stays(inventory, action, record, action.cause)):
        return why
    arrives = action.operation is not Operation.RESIZE
    if arrives and (refusal := _forbidden(inventory, action, record, Moment.SEND)):
        return refusal.message
    if lack := book.short_to_send(accepted.claim):
        return f"{action.host} now lacks {describe(lack)}"
    if arrives and (book.layout is not NO_LAYOUT or record.vm.cells):
        claim = claim_for(record, action.operation, book, (), accepted.claim)
        if claim != accepted.claim or book.layout.why_unsuited(record.need):
            return f"{action.host} now has other cells or devices"
    return None


def why_no_resize(inventory: Inventory, record: VMRecord, host: str) -> str:
    """Why a host cannot give a VM the size that it is `resizing` to. Empty if it can."""
    book = inventory.hosts[host]
    if record.growth and (why := book.layout.why_unsuited((record.peak, None))):
        return f"{host} has {why}"
    claim = claim_for(record, Operation.RESIZE, book, inventory.parts_before(record.vm.id))
    lack = book.short_to_claim(claim)
    return f"{host} lacks {describe(lack.items())}" if lack else ""


def _why_it_stays(inventory: Inventory, move: Action, record: VMRecord, cause: Cause | None) -> str:
    """Why a migration that vmplan planned is no longer allowed. A submitted one always is."""
    if cause is Cause.SUBMIT:
        return ""
    if not record.vm.movable:
        return "the VM is marked as not movable"
    if cause is Cause.REBALANCE and not record.may_rebalance:
        return "the VM has stopped, or is exempt by now"
    cluster = inventory.hosts[move.source or ""].host.cluster
    if record.vm.cluster is None and cluster != move.cluster:
        return f"the VM stays in cluster {cluster}"
    return ""


def _forbidden(
    inventory: Inventory, action: Action, record: VMRecord, moment: Moment
) -> Refusal | None:
    """The refusal of the first hard rule that an arrival breaks."""
    rules = inventory.rules()
    schedulable = not inventory.hosts[action.host].status.unschedulable
    if schedulable and record.cluster in (None, action.cluster) and rules.plain(record):
        return None
    if found := rules.forbids(record, action.host, moment):
        check, blame = found
        return Refusal(action, check.rule.refusal, blame.text)
    return None


def unsuitable(action: Action, state: VMState, host: str | None) -> Refusal | None:
    """A refusal, if the operation does not suit a VM in this state and on this host."""
    if state not in effect_of(action.operation):
        where = "" if state in HOSTLESS or state is VMState.GONE else f" on {host}"
        why = f"cannot {action.operation} a VM that is {state}{where}"
        if state is VMState.PARKED and action.operation in (Operation.RESUME, Operation.REBOOT):
            why += "; `vmplan explain` says why it is, and `vmplan retry` queues it again"
        return Refusal(action, Reason.WRONG_STATE, why)
    origin = action.source or action.host
    if action.operation is not Operation.DEPLOY and origin != host:
        return Refusal(action, Reason.WRONG_HOST, f"the VM is on {host}, not on {origin}")
    return None
