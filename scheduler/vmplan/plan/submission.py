"""A plan as it is submitted, and the receipt for it.

Making a `Plan` sorts its actions, and so refuses unknown names and circular dependencies.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum

import attrs

from vmplan import values
from vmplan.errors import InputError, NotFound
from vmplan.plan.action import DEFAULT_CLUSTER, Action

MAX_ACTIONS = 200_000
MAX_CHAIN = 1_000


def _actions(actions: Iterable[Action]) -> tuple[Action, ...]:
    given = values.listed(actions, "actions")
    if len(given) > MAX_ACTIONS:
        raise InputError(f"the plan has {len(given):,} actions; the limit is {MAX_ACTIONS:,}")
    checked = values.list_of(given, Action, "actions")
    for vm, count in Counter(action.vm for action in checked if action.vm).most_common(1):
        if count > MAX_CHAIN:
            raise InputError(f"the plan has {count:,} actions for {vm}; the limit is {MAX_CHAIN:,}")
    return checked


@attrs.frozen
class Plan:
    """Actions to pass to `submit`. One VM's actions run in the order in which they are listed.

    Making a plan raises `InputError` if an `after` has an unknown name, or the dependencies form a
    cycle.
    """

    actions: tuple[Action, ...] = attrs.field(converter=_actions)
    """Up to 200,000 actions, and up to 1,000 for one VM."""
    optimizes: str | None = attrs.field(default=None, kw_only=True)
    """A cluster's name makes this an optimisation plan for that cluster.

    Such a plan does not merge, and may have to wait for approval. With None it is a placement plan,
    which merges into the running one.
    """
    _needs: dict[int, list[int]] = attrs.field(init=False, eq=False, repr=False)
    _order: Iterable[int] = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        # These derive from several fields, and a converter sees only the fields before its own.
        if self.optimizes is not None:
            cluster = values.name(self.optimizes, "optimizes")
            object.__setattr__(self, "actions", tuple(_in_cluster(cluster, self.actions)))
        needs = _dependencies(self.actions)
        object.__setattr__(self, "_needs", needs)
        object.__setattr__(self, "_order", _sort(self.actions, needs))


def in_order(plan: Plan) -> Iterator[tuple[int, Action, Iterable[int]]]:
    """Yield each action's index, the action and its dependencies' indexes; dependencies first."""
    for index in plan._order:
        yield index, plan.actions[index], plan._needs.get(index, ())


def _in_cluster(cluster: str, actions: Iterable[Action]) -> Iterator[Action]:
    for index, action in enumerate(actions):
        if action.cluster not in (cluster, DEFAULT_CLUSTER):
            raise InputError(
                f"actions[{index}] ({action}) is in cluster {action.cluster}, "
                f"but the plan optimizes {cluster}"
            )
        yield action if action.cluster == cluster else attrs.evolve(action, cluster=cluster)


def _dependencies(actions: tuple[Action, ...]) -> dict[int, list[int]]:
    """What each action waits for, by index: its VM's previous action, and those in `after`."""
    needs: dict[int, list[int]] = {}
    last_of_vm: dict[str, int] = {}
    named: dict[str, int] = {}
    for index, action in enumerate(actions):
        if action.vm in last_of_vm:
            needs[index] = [last_of_vm[action.vm]]
        if action.vm:
            last_of_vm[action.vm] = index
        if action.name is not None and named.setdefault(action.name, index) != index:
            raise InputError(
                f"actions[{index}]: the name {action.name!r} is taken "
                f"by actions[{named[action.name]}]"
            )
    for index, action in enumerate(actions):
        for earlier in action.after:
            if isinstance(earlier, str):
                found = named.get(earlier, last_of_vm.get(earlier))
                if found is None:
                    raise InputError(
                        f"actions[{index}] ({action}) comes after {earlier!r}, "
                        "which is neither a name nor a VM in this plan"
                    )
                needs.setdefault(index, []).append(found)
    return needs


def _sort(actions: tuple[Action, ...], needs: dict[int, list[int]]) -> Iterable[int]:
    """A topological order that stays as close to the given one as it can."""
    if all(max(earlier) < index for index, earlier in needs.items()):
        return range(len(actions))
    unmet = {index: set(earlier) for index, earlier in needs.items()}
    followers: dict[int, list[int]] = {}
    for index, earlier in unmet.items():
        for leader in earlier:
            followers.setdefault(leader, []).append(index)
    free = [index for index in range(len(actions)) if index not in unmet]
    order = []
    while free:
        order.append(leader := heapq.heappop(free))
        for index in followers.get(leader, ()):
            unmet[index].remove(leader)
            if not unmet[index]:
                del unmet[index]
                heapq.heappush(free, index)
    if unmet:
        raise InputError(f"the dependencies form a cycle: {_cycle(actions, unmet)}")
    return order


def _cycle(actions: tuple[Action, ...], unmet: dict[int, set[int]]) -> str:
    """Describe one cycle among the actions that could not be sorted."""
    path: dict[int, int] = {}
    index = min(unmet)
    while index not in path:
        path[index] = len(path)
        index = min(unmet[index])
    steps = [f"actions[{i}] ({actions[i]})" for i in list(path)[path[index] :][:7]]
    if len(steps) > 6:
        steps[6] = "..."
    return " after ".join([*steps, f"actions[{index}]"])


class Reason(StrEnum):
    """Why an action was refused. Each member equals its string, such as "no_room"."""

    VM_BUSY = "vm_busy"
    """The VM has another open action."""
    OUTCOME_UNKNOWN = "outcome_unknown"
    """An earlier action of the VM has timed out, and has no result yet."""
    PLAN_APPLYING = "plan_applying"
    """The cluster is still applying an earlier optimisation plan."""
    DEPENDENCY = "dependency"
    """It depends on an action that was refused, did not succeed, or ended too long ago."""
    UNSUPPORTED = "unsupported"
    """The driver does not declare the operation, or it is not available in this way."""
    UNKNOWN_VM = "unknown_vm"
    """The VM was never requested, or is gone."""
    WRONG_STATE = "wrong_state"
    """The VM's state does not allow the operation, or the VM may not be moved."""
    WRONG_HOST = "wrong_host"
    """The VM is not on the host that the action names."""
    NO_ROOM = "no_room"
    """The host lacks the resources, NUMA cells or devices."""
    HOST_DRAINING = "host_draining"
    """The host takes no new VMs."""
    RULE = "rule"
    """It would break a hard placement rule, or start a second copy of the VM."""
    QUOTA = "quota"
    """It would exceed a quota or a queue's maximum."""


@attrs.frozen
class Refusal:
    """An action that was not accepted."""

    action: Action
    """The action, which has no ID."""
    reason: Reason
    """Why it was refused, for programs."""
    message: str
    """Why it was refused, for people."""

    def __str__(self) -> str:
        return f"{self.action}: {self.message}"


@attrs.frozen(kw_only=True, eq=False)
class Receipt:
    """The answer to a call that makes actions. Pass it to `wait` or `cancel`.

    Both lists keep the order of the plan.
    """

    accepted: list[Action]
    """The accepted actions, with their IDs. A repeated call lists those that are open already."""
    refused: list[Refusal]
    """The actions that were refused, each with the reason."""
    plan: int | None
    """The ID of the plan that the accepted actions joined. None if there are none."""


def check_receipted(receipted: Action, found: Action) -> None:
    """Refuse a receipt from another database, where the same ID means some other action."""
    if receipted is not found and str(receipted) != str(found):
        raise NotFound(f"the receipt is of another database: it has {receipted}, not {found}")
