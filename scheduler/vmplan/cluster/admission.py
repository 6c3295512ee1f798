"""Whether an action makes sense for its VM and fits its host.

The same rules are asked twice: when a plan is submitted, of the world as its earlier actions will
leave it, and just before an action is sent, of the world as it is.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import attrs

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import ARRIVALS, EFFECTS, HOSTLESS, VMRecord, VMState
from vmplan.cluster.resources import Shape, describe
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.rules.terms import bound_to
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.submission import Plan, Reason, Refusal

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
                raise InputError(
                    f"{action.host} is in cluster {cluster}, "
                    f"but the plan optimizes {plan.optimizes}"
                )
        except InputError as error:
            raise InputError(f"actions[{index}] ({action}): {error}") from None
        same = action.cluster == cluster
        actions.append(action if same else attrs.evolve(action, cluster=cluster))
    return plan if tuple(actions) == plan.actions else Plan(actions, optimizes=plan.optimizes)


@attrs.define
class _Pairs:
    """One host's arrivals, matched with the departures that they follow."""

    seen: int = 0
    shared: Counter[str] = attrs.Factory(Counter)
    unspent: dict[int, Counter[str]] = attrs.Factory(dict)


class Admission:
    """Judges the actions of one submission, in their order."""

    def __init__(
        self, inventory: Inventory, ledger: Ledger, plan: Plan, *, rebalancing: bool = False
    ) -> None:
        self._rebalancing = rebalancing
        self._inventory = inventory
        self._ledger = ledger
        self._ends = {
            action.vm: action.host
            for action in plan.actions
            if action.source is not None and action.vm in inventory.affinity.terms
        }
        """Where the plan leaves the VMs that it migrates, if they are tied to others."""
        self._projected: dict[str, tuple[VMState, str | None]] = {}
        self._pairs: dict[str, _Pairs] = {}

    def __call__(self, action: Action, after: list[int]) -> Refusal | None:
        record = self._inventory.vms.get(action.vm)
        if record is None:
            return Refusal(action, Reason.UNKNOWN_VM, "the VM was never requested, or is gone")
        if record.released and action.operation is not Operation.TERMINATE:
            return Refusal(action, Reason.WRONG_STATE, "the VM is being released")
        if self._rebalancing and not record.may_rebalance:
            return Refusal(action, Reason.WRONG_STATE, "the VM has stopped, or is exempt by now")
        state, host = self._projected.get(action.vm, (record.state, record.host))
        refusal = _misfit(action, state, host)
        if refusal is None and action.operation in ARRIVALS:
            refusal = self._arrival(action, record, after)
        if refusal is None:
            self._projected[action.vm] = EFFECTS[state, action.operation], action.host
        if refusal is not None or self._ends.get(action.vm) == action.host:
            self._ends.pop(action.vm, None)
        return refusal

    def _arrival(self, action: Action, record: VMRecord, after: list[int]) -> Refusal | None:
        affinity = self._inventory.affinity
        assumed = self._assumed(record, after) if action.vm in affinity.terms else {}
        actual = {vm: affinity.move(vm, route) for vm, route in assumed.items()}
        refusal = _forbidden(self._inventory, action, record, Moment.PLAN)
        for vm, route in actual.items():
            affinity.move(vm, route)
        if refusal is not None:
            return refusal
        roomy = self._inventory.hosts[action.host].holds(record.shape)
        if not roomy and (lack := self._lack(action.host, record.shape, after)):
            return Refusal(action, Reason.NO_ROOM, f"{action.host} lacks {describe(lack.items())}")
        return None

    def _assumed(self, record: VMRecord, after: list[int]) -> dict[str, Route]:
        """The routes of others once an action's dependencies are done, and the plan is merged."""
        affinity = self._inventory.affinity
        routes = {
            vm: affinity.routes[vm]._replace(final=(self._ends[vm],))
            for vm in (bound_to(record.vm, affinity) if self._ends else ())
            if vm in self._ends
        }
        for action in self._ancestors(after):
            if (left := _vacated(action)) and action.vm in affinity.terms:
                routes[action.vm] = routes.get(action.vm, affinity.routes[action.vm]).past(left)
        return routes

    def _lack(self, host: str, shape: Shape, after: list[int]) -> Counter[str]:
        """What a new claim lacks, in whichever order the host's other actions then run."""
        book = self._inventory.hosts[host]
        lack = book.short_to_claim(shape)
        if not lack or not after or next(self._leaving(host, after), None) is None:
            return lack
        # An arrival and a departure that it follows are never both there, so they count once.
        pairs = self._pairs.setdefault(host, _Pairs())
        newest = itertools.islice(
            reversed(book.dependent.values()), len(book.dependent) - pairs.seen
        )
        for arrival in reversed(list(newest)):
            need = self._size(arrival)
            for departure, room in self._leaving(host, arrival.after):
                shared = need & pairs.unspent.setdefault(departure, room)
                pairs.unspent[departure] -= shared
                pairs.shared += shared
                if not (need := need - shared):
                    break
        pairs.seen = len(book.dependent)
        lack -= pairs.shared
        for departure, room in self._leaving(host, after):
            if not (lack := lack - pairs.unspent.get(departure, room)):
                break
        return lack

    def _size(self, action: Action) -> Counter[str]:
        return Counter(dict(self._inventory.vms[action.vm].shape))

    def _leaving(self, host: str, after: Iterable[int | str]) -> Iterator[tuple[int, Counter[str]]]:
        """The departures from a host among these actions and those they follow, nearest first."""
        for action in self._ancestors(after):
            if _vacated(action) == host:
                yield action.id, self._size(action)

    def _ancestors(self, after: Iterable[int | str]) -> Iterator[Action]:
        ids = list(dict.fromkeys(map(int, after)))
        seen, most = set(ids), len(ids) + MAX_ANCESTORS
        for action_id in ids:
            if (record := self._ledger.records.get(action_id)) is None:
                continue
            yield (action := record.action)
            for earlier in map(int, action.after[: most - len(ids)]):
                if earlier not in seen:
                    seen.add(earlier)
                    ids.append(earlier)


def stale(inventory: Inventory, action: Action) -> str | None:
    """Why an accepted action must not be sent now, if so."""
    record = inventory.vms[action.vm]
    book = inventory.hosts[action.host]
    if book.host.cluster != action.cluster:
        return f"{action.host} is now in cluster {book.host.cluster}"
    if record.released and action.operation is not Operation.TERMINATE:
        return "the VM is being released"
    if refusal := _misfit(action, record.state, record.host):
        return refusal.message
    if action.operation not in ARRIVALS:
        return None
    if refusal := _forbidden(inventory, action, record, Moment.SEND):
        return refusal.message
    if lack := book.short_to_send(record.shape):
        return f"{action.host} now lacks {describe(lack)}"
    return None


def _vacated(action: Action) -> str | None:
    return action.host if action.operation is Operation.TERMINATE else action.source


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


def _misfit(action: Action, state: VMState, host: str | None) -> Refusal | None:
    if (state, action.operation) not in EFFECTS:
        where = "" if state in HOSTLESS or state is VMState.GONE else f" on {host}"
        why = f"cannot {action.operation} a VM that is {state}{where}"
        return Refusal(action, Reason.WRONG_STATE, why)
    origin = action.source or action.host
    if action.operation is not Operation.DEPLOY and origin != host:
        return Refusal(action, Reason.WRONG_HOST, f"the VM is on {host}, not on {origin}")
    return None
