"""What planners decide. `state/apply.py` checks each decision again, and carries it out.

A `Proposal` asks for actions. The other decisions are notes, which only change the state.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

from vmplan.cluster.admission import Wishes
from vmplan.cluster.backlog import WakeCondition
from vmplan.cluster.lines import Line, Stretch
from vmplan.cluster.record import Expiry, VMRecord, VMState
from vmplan.cluster.resources import Shape
from vmplan.plan.action import Action, Cause, Operation, trusted
from vmplan.plan.submission import Plan
from vmplan.tenants.record import Placeholder

# Python 3.11 is slow to look up an enum's member, and every placement needs these.
DEPLOY, _REQUEST = Operation.DEPLOY, Cause.REQUEST


class Proposal(NamedTuple):
    """Actions that a planner, the rebalancer or a caller wants."""

    cause: Cause
    actions: Plan | Sequence[Action]
    """A `Plan` is merged as it is. Bare actions get their cluster and priority when applied."""
    atomic: bool = False
    """Whether one refused action refuses them all."""
    basis: Sequence[VMRecord] = ()
    """The bare actions' VMs as the planner saw them. The VM that the plan is for comes first."""
    supersedes: int | None = None
    """An unsent deploy that this one replaces."""
    placeholders: Sequence[int] = ()
    """For each VM of `basis`, the placeholder of its gang that it takes over."""
    parts: Wishes = MappingProxyType({})
    """The cells and devices that the planner chose. Where they lack room, the applier chooses."""

    def with_parts(self, chosen: Wishes) -> "Proposal":
        """The proposal with those of a snapshot's `allocations` that are for its actions."""
        keys = ((action.vm, action.host) for action in self.bare_actions)
        return self._replace(parts={key: chosen[key] for key in keys if key in chosen})

    @property
    def bare_actions(self) -> Sequence[Action]:
        return self.actions.actions if isinstance(self.actions, Plan) else self.actions

    @property
    def deployed(self) -> Sequence[VMRecord]:
        """Of a proposal that places waiting VMs: those, without the VMs that make way for them."""
        return [record for record in self.basis if record.host is None]


class Migration(NamedTuple):
    """One step of a search, before it becomes an action."""

    record: VMRecord
    host: str
    after: tuple[str, ...] = ()
    """The VMs whose migrations in the same proposal must be done first."""
    parts: Shape = ()
    """The cells and devices that the search booked for it on `host`."""


def deploy(record: VMRecord, host: str) -> Proposal:
    """Start a waiting VM."""
    cause = _REQUEST if record.last_cluster is None else Cause.RESTART
    return Proposal(cause, (trusted(DEPLOY, record.vm.id, host),), False, (record,))


def prefetch(image: str, host: str) -> Proposal:
    """Fetch an image ahead of the VMs that are expected to ask for it."""
    return Proposal(Cause.DEMAND, (Action.prefetch(image, host=host),))


def migrate(cause: Cause, moves: Sequence[Migration]) -> Proposal:
    """Move some VMs, all or none."""
    return Proposal(cause, _migrations(moves), True, [move.record for move in moves])


def deploy_after(
    cause: Cause,
    record: VMRecord,
    host: str,
    moves: Sequence[Migration],
    evicted: Sequence[VMRecord] = (),
    *,
    power_off: bool = True,
) -> Proposal:
    """Start a VM once others have moved or been evicted to make way for it, all or none."""
    actions = [*_migrations(moves), *_evictions(evicted, power_off)]
    others = [*(move.record for move in moves), *evicted]
    after = tuple(other.vm.id for other in others)
    actions.append(trusted(DEPLOY, record.vm.id, host, None, after))
    return Proposal(cause, actions, True, [record, *others])


def evict(
    moves: Sequence[Migration], evicted: Sequence[VMRecord], *, power_off: bool = True
) -> Proposal:
    """Clear room that a gang has reserved, all or none."""
    actions = [*_migrations(moves), *_evictions(evicted, power_off)]
    return Proposal(Cause.PREEMPT, actions, True, [*(move.record for move in moves), *evicted])


def deploy_together(
    members: Iterable[tuple[VMRecord, str]], placeholders: Sequence[int] = ()
) -> Proposal:
    """Start VMs, each on its host, all or none."""
    records, hosts = zip(*members, strict=True)
    deploys = list(map(deploy, records, hosts))
    actions = [proposal.bare_actions[0] for proposal in deploys]
    # A plan has one cause, so they all restart if any of them does.
    cause = Cause.RESTART if any(p.cause is Cause.RESTART for p in deploys) else Cause.REQUEST
    return Proposal(cause, actions, True, records, placeholders=placeholders)


def deploy_gang(members: Sequence[tuple[VMRecord, str, int]]) -> Proposal:
    """Start a gang's VMs, all or none. Each has its host and the placeholder that it takes."""
    return deploy_together([each[:2] for each in members], [each[2] for each in members])


def _migrations(moves: Iterable[Migration]) -> list[Action]:
    return [trusted(Operation.MIGRATE, r.vm.id, to, r.host, after) for r, to, after, _ in moves]


def _evictions(victims: Sequence[VMRecord], power_off: bool) -> Iterable[Action]:
    """Stop the victims. Those that failed before go first, so a new failure hurts no other."""
    failed_before = tuple(victim.vm.id for victim in victims if victim.retry_at)
    for victim in sorted(victims, key=lambda victim: not victim.retry_at):
        vm, host, after = victim.vm.id, victim.host or "", () if victim.retry_at else failed_before
        if victim.state is VMState.RUNNING and power_off:
            yield trusted(Operation.POWEROFF, vm, host, None, after)
            after = ()
        # A VM that is merely off would keep its capacity.
        yield trusted(Operation.TERMINATE, vm, host, None, after)


class Unplaced(NamedTuple):
    """A VM goes on waiting, with this veto and this reservation in place of those that it had."""

    record: VMRecord
    veto: str = ""
    host: str | None = None
    limit: str = ""
    expiry: Expiry | None = None
    """Without a host or a limit, it means that the reservation has run out."""
    parts: Shape = ()
    """The cells and devices that it waits for on that host."""

    def applied_to(self, record: VMRecord) -> VMRecord:
        record = record.with_reservation(self.host, self.limit, self.expiry)
        return record._replace(veto=self.veto, parts=self.parts)

    def if_news(self) -> "Unplaced | None":
        """The note, or None if it would change nothing."""
        return None if self.applied_to(self.record) == self.record else self


class Unmoved(NamedTuple):
    """A drain found no way to move a VM."""

    record: VMRecord
    why: str


class Breach(NamedTuple):
    """The rule that a VM breaks where it is. Empty if it no longer breaks any."""

    record: VMRecord
    rule: str


class GangHosts(NamedTuple):
    """What becomes of some placeholders of a gang, and of its reservation."""

    application: str
    order: int
    """Which application of that name, since a finished one can be added anew."""
    placeholders: Mapping[int, Placeholder]
    limit: str = ""
    expiry: Expiry = Expiry()


class LinedUp(NamedTuple):
    """Waiting VMs that are equivalent, so that later cycles need not try them all."""

    line: Line


class Blocked(NamedTuple):
    """Waiting VMs that no cycle need try again until something could help them."""

    vms: Sequence[str]
    condition: WakeCondition
    stretches: Sequence[Stretch] = ()
    """Those that are in lines."""


class GaveUp(Enum):
    """A costly search found nothing, and should pause before it runs again."""

    MOVES = auto()
    VICTIMS = auto()
    ROOM = auto()


class Revisit(NamedTuple):
    """A waiting VM may do better from this time on, so a cycle should run then."""

    at: float


Note = Unplaced | Unmoved | Breach | GangHosts | LinedUp | Blocked | GaveUp | Revisit
Decision = Proposal | Note
