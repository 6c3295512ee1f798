"""The order of a cycle's requests, once some belong to applications.

Three lines are merged by priority. Within a priority, *first claims* go before all: a gang's member
that has lost its host, a gang that is gathering room, and a VM whose reservation has outlasted its
first period. Then come the applications' requests in their fair order, and among them by age the
VMs that have none. Two requests go before a claim: one that could take the room back by preemption,
and an overdue one of a much smaller share, or a deep backlog of large VMs would get all the room.
"""

import functools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from vmplan.cluster.record import VMRecord
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.fairness import Ask, Entitlements, FairQueue, scarcest
from vmplan.tenants.queues import ancestry
from vmplan.tenants.snapshot import TenantSnapshot

_STRANDED, _GATHERING, _RENEWED = range(3)
"""The kinds of first claim, the strongest first."""


class _FirstClaim(NamedTuple):
    kind: int
    order: int
    """The request's position among all requests, oldest first."""
    ask: Ask


def _shares_in_use(snapshot: Snapshot) -> dict[str, float]:
    """The share of each resource of the hosts that is used or reserved."""
    hosts = snapshot.hosts
    with snapshot.reservations_held():
        free = {name: column.clip(0).sum() for name, column in hosts.free.items()}
    return {name: 1 - free[name] / max(hosts.usable[name].sum(), 1) for name in free}


class RequestOrder:
    def __init__(
        self,
        tenants: TenantSnapshot,
        scorer: HostScorer,
        gangs: Iterable[Ask],
        records: Iterable[VMRecord],
    ) -> None:
        self._tenants = tenants
        self._tree = tenants.tree
        self._unowned = deque[VMRecord]()
        """The VMs that have no application."""
        given = list(gangs)
        for record in records:
            if (owner := tenants.of(record)) is None:
                self._unowned.append(record)
            else:
                given.append(Ask(owner, record, record.vm.priority))
        asks: dict[str, list[Ask]] = {}
        claims: list[_FirstClaim] = []
        for ask in given:
            if (kind := self._claim_kind(ask)) is None:
                asks.setdefault(ask.app.application.id, []).append(ask)
            else:
                claims.append(_FirstClaim(kind, (ask.record or ask.app).order, ask))
        self._overdue_since = scorer.now - (scorer.tuning.reserve_for or float("inf"))
        self._shares = Entitlements(tenants, scorer.snapshot)
        self._in_use = _shares_in_use(scorer.snapshot) if self._tree.preempts else {}
        claims.sort(key=functools.cmp_to_key(self._compare))
        self._claims = deque(claim.ask for claim in claims)
        self._fair = FairQueue(tenants, self._shares, asks, self._overdue_since, self._in_use)
        self._from_fair = False

    def next(self) -> VMRecord | Ask | None:
        """The next VM, or the next gang. Call `advance` once it is dealt with."""
        ask, others = self._fair.peek(), self._unowned
        self._from_fair = False
        if self._claims and self._comes_first(self._claims[0], ask):
            ask = self._claims.popleft()
        elif others and (ask is None or self._goes_before(others[0], ask)):
            return others.popleft()
        else:
            self._from_fair = True
        if ask is None or ask.record is None:
            return ask
        return ask.record

    def advance(self, *, charged: bool) -> None:
        if self._from_fair:
            self._fair.advance(charged)

    def _claim_kind(self, ask: Ask) -> int | None:
        if (record := ask.record) is None:
            if ask.stranded or not ask.app.gang_waits:
                return _STRANDED
            return _GATHERING if ask.app.reserves or ask.app.held else None
        if ask.app.task_groups and self._tenants.is_stranded(record):
            return _STRANDED
        return _RENEWED if record.lapses and record.reserves else None

    def _priority(self, ask: Ask) -> int:
        return self._tree.priority(ask.app.application.queue, ask.priority)

    def _comes_first(self, claim: Ask, ask: Ask | None) -> bool:
        """Whether no request waits that has a higher priority, or could preempt for the room."""
        if self._unowned and self._unowned[0].vm.priority > self._priority(claim):
            return False
        return ask is None or self._lead(claim, ask) >= 0

    def _compare(self, one: _FirstClaim, other: _FirstClaim) -> int:
        """Order two claims as a claim and a request are ordered, or two could swap for ever."""
        return (
            self._lead(other.ask, one.ask)
            or other.ask.priority - one.ask.priority
            or one.kind - other.kind
            or one.order - other.order
        )

    def _lead(self, one: Ask, other: Ask) -> int:
        """Positive if `one` goes first regardless of claims, and negative if `other` does."""
        ours, theirs = one.app.application.queue, other.app.application.queue
        shared = next(queue for queue in ancestry(ours) if queue in ancestry(theirs))
        lead = self._tree.priority(ours, one.priority, shared)
        lead -= self._tree.priority(theirs, other.priority, shared)
        return (
            lead
            or self._is_owed(one, shared) - self._is_owed(other, shared)
            or self._is_starved(one, other) - self._is_starved(other, one)
        )

    def _is_starved(self, ask: Ask, by: Ask) -> bool:
        if ask.since >= self._overdue_since or self._claim_kind(by) == _STRANDED:
            return False
        return self._shares.is_far_ahead(by, ask)

    def _is_owed(self, ask: Ask, shared: str) -> bool:
        """Whether a request may preempt, and is short of a scarce guarantee or of every one."""
        path = ancestry(leaf := ask.app.application.queue)
        if (setting := self._tree.preemption(leaf)) is None or not setting.preempt:
            return False
        asked = dict(ask.record.shape) if ask.record else +ask.app.accounts[0].pending
        short = {
            name: account.assumed[name] < amount
            for account in self._tenants.queue_accounts(path[: path.index(shared)])
            for name, amount in self._tree.guarantees[account.key.name].items()
            if name in asked
        }
        scarce = scarcest({name: self._in_use.get(name, 0) for name in asked})
        return (bool(short) and all(short.values())) or any(map(short.get, scarce))

    def _goes_before(self, record: VMRecord, ask: Ask) -> bool:
        """Whether a VM that has no application goes before an application's next request."""
        if record.vm.priority != (theirs := self._priority(ask)):
            return record.vm.priority > theirs
        if record.reserves != ask.reserved:
            return not ask.reserved
        order = ask.record.order if ask.record else 0
        return (record.requested_at, record.order) < (ask.since, order)
