"""The order of a cycle's requests, once some belong to applications.

Three sequences are merged by priority. Within a priority, *first claims* go before all: a gang's
member that has lost its host, a gang that is gathering room, and a VM whose reservation has
outlasted its first period. Then come the applications' requests in their fair order, and among them
by age the VMs that have none. Two requests go before a claim: one that could take the room back by
preemption, and an overdue one of a much smaller share, or a deep backlog of large VMs would get all
the room.
"""

import functools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from vmplan.cluster.record import VMRecord
from vmplan.planners.placement.turns import Lines, SortKey, Turns
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.fairness import ApplicationNode, Ask, Entitlements, FairQueue, scarcest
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
        key: SortKey,
        lines: Lines,
    ) -> None:
        """`records` are sorted by `key`."""
        self._lines = lines
        self._tenants = tenants
        self._tree = tenants.tree
        given, unowned = list(gangs), []
        for record in records:
            if (owner := tenants.of(record)) is None:
                unowned.append(record)
            else:
                given.append(Ask(owner, record, record.vm.priority))
        self._unowned = Turns(unowned, key, lines)
        """The VMs that have no application."""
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
        apps = [ApplicationNode(each, self._overdue_since, key, lines) for each in asks.values()]
        self._fair = FairQueue(tenants, self._shares, apps, self._overdue_since, self._in_use)
        self._from_fair = False

    def next(self) -> VMRecord | Ask | None:
        """The next VM, or the next gang. Call `advance` once it is dealt with."""
        if self._lines:
            self._skip()
        ask, other = self._fair.peek(), self._unowned.first
        self._from_fair = False
        if self._claim_comes_first(ask):
            ask = self._claims.popleft()
        elif other and self._goes_before(other, ask):
            return self._unowned.pop()
        else:
            self._from_fair = True
        if ask is None or ask.record is None:
            return ask
        return ask.record

    def advance(self, *, charged: bool) -> None:
        if self._from_fair:
            self._fair.advance(charged)

    def _skip(self) -> None:
        """Skip the VMs that would be left waiting, up to the next request of any sequence."""
        unowned, passed = self._unowned, list[Ask | None]()
        if (ask := self._fair.peek()) and ask.record and self._lines.may_skip(ask.record):
            other = unowned.first and unowned.next_to_try()

            def preceded(ask: Ask) -> bool:
                return self._claim_comes_first(ask) or bool(other and self._goes_before(other, ask))

            passed += self._fair.skip(preceded)
        if not self._claim_comes_first(ask := self._fair.peek()):
            passed.append(ask)
        unowned.skip(lambda record: any(self._goes_before(record, ask) for ask in passed))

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

    def _claim_comes_first(self, ask: Ask | None) -> bool:
        """Whether no request waits that has a higher priority, or could preempt for the room."""
        if not self._claims:
            return False
        claim, other = self._claims[0], self._unowned.first
        if other and other.vm.priority > self._priority(claim):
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

    def _goes_before(self, record: VMRecord, ask: Ask | None) -> bool:
        """Whether a VM that has no application goes before an application's next request."""
        if ask is None:
            return True
        if record.vm.priority != (theirs := self._priority(ask)):
            return record.vm.priority > theirs
        if record.reserves != ask.reserved:
            return not ask.reserved
        order = ask.record.order if ask.record else 0
        return (record.requested_at, record.order) < (ask.since, order)
