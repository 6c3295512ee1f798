"""Whether an action makes sense for its VM and fits its host.

The same rules are asked twice: when a plan is submitted, of the world as its earlier actions will
leave it, and just before an action is sent, of the world as it is.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import attrs

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.resources import Shape, describe
from vmplan.cluster.vm import ARRIVALS, EFFECTS, VM, VMState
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

    def __init__(self, inventory: Inventory, ledger: Ledger) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._projected: dict[str, tuple[VMState, str | None]] = {}
        self._pairs: dict[str, _Pairs] = {}

    def __call__(self, action: Action, after: list[int]) -> Refusal | None:
        record = self._inventory.vms.get(action.vm)
        if record is None:
            return Refusal(action, Reason.UNKNOWN_VM, "the VM was never requested, or is gone")
        if record.released and action.operation is not Operation.TERMINATE:
            return Refusal(action, Reason.WRONG_STATE, "the VM is being released")
        state, host = self._projected.get(action.vm, (record.state, record.host))
        if refusal := _misfit(action, record.vm, state, host):
            return refusal
        if action.operation in ARRIVALS and (lack := self._lack(action.host, record.shape, after)):
            return Refusal(action, Reason.NO_ROOM, f"{action.host} lacks {describe(lack.items())}")
        self._projected[action.vm] = EFFECTS[state, action.operation], action.host
        return None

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
        ids = list(dict.fromkeys(map(int, after)))
        seen, most = set(ids), len(ids) + MAX_ANCESTORS
        for action_id in ids:
            if (record := self._ledger.records.get(action_id)) is None:
                continue
            action = record.action
            terminates = action.operation is Operation.TERMINATE
            if host == (action.host if terminates else action.source):
                yield action_id, self._size(action)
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
    if refusal := _misfit(action, record.vm, record.state, record.host):
        return refusal.message
    if action.operation in ARRIVALS and (lack := book.short_to_send(record.shape)):
        return f"{action.host} now lacks {describe(lack)}"
    return None


def _misfit(action: Action, vm: VM, state: VMState, host: str | None) -> Refusal | None:
    if (state, action.operation) not in EFFECTS:
        where = "" if state in (VMState.WAITING, VMState.GONE) else f" on {host}"
        why = f"cannot {action.operation} a VM that is {state}{where}"
        return Refusal(action, Reason.WRONG_STATE, why)
    origin = action.source or action.host
    if action.operation is not Operation.DEPLOY and origin != host:
        return Refusal(action, Reason.WRONG_HOST, f"the VM is on {host}, not on {origin}")
    if action.operation in ARRIVALS and vm.cluster not in (None, action.cluster):
        why = f"the VM belongs in cluster {vm.cluster}, and {action.host} is in {action.cluster}"
        return Refusal(action, Reason.WRONG_HOST, why)
    return None
