"""What a rebalancing would do, for people to read and for the executor to apply."""

import heapq
from collections.abc import Mapping, Sequence

import attrs

from vmplan.plan.action import Action, Cause, Operation, Outcome
from vmplan.plan.ledger import Ledger
from vmplan.plan.limits import Limits
from vmplan.plan.merge import merge
from vmplan.plan.submission import Plan


@attrs.frozen(kw_only=True)
class Move:
    """One migration of a rebalancing."""

    vm: str
    """The VM's ID."""
    source: str
    """The host that it leaves."""
    host: str
    """The host that it goes to."""
    reason: str
    """Why it moves, in words."""
    after: tuple[int, ...] = ()
    """The positions in `Preview.moves` of the moves that must be done first."""
    allocation: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict, hash=False)
    """The cells and devices that the VM is to get, as in `Action.allocation`."""


@attrs.frozen(kw_only=True)
class HostLoad:
    """One host's load before and after a rebalancing.

    A load of 1 is a full host. VMs that are on their way to the host count too, in the loads and in
    the numbers of VMs.
    """

    host: str
    """The host's ID."""
    before: float
    """The weighted mean of the host's loads now."""
    after: float
    """The weighted mean of the host's loads once all the moves are done."""
    loads_before: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    """The present load of each resource that has a weight and that the host has."""
    loads_after: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    """The same, once all the moves are done."""
    vms_before: int
    """How many VMs the host has now."""
    vms_after: int
    """How many it has once all the moves are done."""
    draining: bool
    """Whether the host takes no new VMs, for any reason. It is then never a move's target."""


@attrs.frozen(kw_only=True)
class Preview:
    """What a rebalancing of one cluster would do."""

    cluster: str
    """The cluster's name."""
    goal: str
    """Either "spread" or "pack"."""
    hosts: Sequence[HostLoad]
    """The load of each of the cluster's hosts."""
    moves: Sequence[Move]
    """The migrations, each after those that it must follow. Empty if there is nothing to do."""
    seconds: float
    """How long the moves would take within the `Limits`, with no other action in their way."""
    note: str = ""
    """What kept the planner from doing more, other than the rules and the hosts' sizes."""

    @property
    def plan(self) -> Plan:
        """The moves as a plan, to `submit`."""
        return _plan(self.cluster, self.moves)


def duration(
    cluster: str,
    moves: Sequence[Move],
    limits: Limits,
    migration_seconds: float,
    cause: Cause = Cause.REBALANCE,
) -> float:
    """How many seconds the moves take, found by playing them through the executor's own ledger."""
    ledger = Ledger(attrs.evolve(limits, manual=()), None)
    merge(ledger, _plan(cluster, moves), 0, cause)
    timeout = limits.timeout_of(Operation.MIGRATE)
    now = 0.0
    events: list[tuple[float, int, Outcome]] = []
    while True:
        for action in ledger.dispatch(now):
            heapq.heappush(events, (now + migration_seconds, action.id, Outcome.DONE))
            if timeout < migration_seconds:  # Its slots come free at its deadline.
                heapq.heappush(events, (now + timeout, action.id, Outcome.UNKNOWN))
        if not events:
            return now
        now = events[0][0]
        while events and events[0][0] == now:
            _, action_id, outcome = heapq.heappop(events)
            ledger.report(action_id, outcome, now)
        ledger.expire(now)


def _plan(cluster: str, moves: Sequence[Move]) -> Plan:
    # `after` looks up actions' names before VMs' IDs, so a VM called "move 1" does no harm.
    followed = {position for move in moves for position in move.after}
    actions = [
        Action.migrate(
            move.vm,
            source=move.source,
            host=move.host,
            cluster=cluster,
            name=f"move {position + 1}" if position in followed else None,
            after=[f"move {earlier + 1}" for earlier in move.after],
        )
        for position, move in enumerate(moves)
    ]
    return Plan(actions, optimizes=cluster)
