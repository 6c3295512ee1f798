"""Whether an action makes sense for its VM and fits its host.

The same rules are asked twice: when a plan is submitted, of the world as its earlier actions will
leave it, and just before an action is sent, of the world as it is.
"""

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


class Admission:
    """Judges the actions of one submission, in their order."""

    def __init__(self, inventory: Inventory, ledger: Ledger) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._projected: dict[str, tuple[VMState, str | None]] = {}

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
        if not (lack := book.short_to_claim(shape)):
            return lack
        unspent: dict[int, Counter[str]] = {}
        for departure, room in self._leaving(host, after):
            lack -= room
            unspent[departure] = Counter()
        if not unspent:
            return lack
        # An arrival and a departure that it follows are never both there, so they count once.
        for arrival in book.dependent.values():
            if not lack:
                break
            need = self._size(arrival)
            for departure, room in self._leaving(host, arrival.after):
                shared = need & unspent.setdefault(departure, room)
                unspent[departure] -= shared
                need -= shared
                lack -= shared
        return lack

    def _size(self, action: Action) -> Counter[str]:
        return Counter(dict(self._inventory.vms[action.vm].shape))

    def _leaving(self, host: str, after: Iterable[int | str]) -> Iterator[tuple[int, Counter[str]]]:
        """The departures from a host among these actions and all they follow, by ID and size."""
        seen: set[int] = set()
        pending = list(map(int, after))
        while pending:
            record = self._ledger.records.get(pending.pop())
            if record is None or record.action.id in seen:
                continue
            action = record.action
            seen.add(action.id)
            pending += map(int, action.after)
            terminates = action.operation is Operation.TERMINATE
            if host == (action.host if terminates else action.source):
                yield action.id, self._size(action)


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
