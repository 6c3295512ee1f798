"""The order in which requests are placed: down the queue tree, by priority and then by share.

A share is the dominant resource share, as in DRF, and the smallest goes first. Each placement
changes the shares, so the order is worked out one request at a time. Only the path to the last
request can have changed, so a step takes logarithmic time.

A reservation holds only against the requests that come after its own. It moves its request up
within a fifo leaf, but not past a smaller share, or a backlog would keep all the room that comes
free. *Overdue* requests move up too, and these two kinds go oldest first. So neither an older
application that never stops asking, nor a stream of newer reservations, can starve a request.

Where queues preempt, one that is short of a guarantee goes before one that is not. Room that was
lent to the other would only be taken back at once.
"""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.rings import as_reserving
from vmplan.planners.placement.turns import Lines, SortKey, Turns
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.accounts import Account
from vmplan.tenants.queues import ROOT, Queue, ancestry, units
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_Position = float | tuple[int, float, int]
"""Where a queue or an application stands among its siblings, apart from its priority."""
_Rank = tuple[_Position | str, ...]
_AS_SCARCE = 0.95
"""A resource counts as scarcest if its use is at least this part of the most used resource's."""


class Ask(NamedTuple):
    """A request for room: one waiting VM, or all the waiting placeholders of a gang."""

    app: ApplicationRecord
    record: VMRecord | None
    """None for a gang's placeholders."""
    priority: int
    stranded: bool = False
    """Whether it is a gang that has lost all its hosts."""

    @property
    def reserved(self) -> bool:
        return self.record is not None and self.record.reserves

    @property
    def since(self) -> float:
        return self.record.requested_at if self.record else self.app.added_at


_Predicate = Callable[[Ask], bool]


class Entitlements:
    """The amounts against which each queue's usage is measured, to give its share."""

    def __init__(self, tenants: TenantSnapshot, snapshot: Snapshot) -> None:
        self._tenants = tenants
        self._snapshot = snapshot
        self._capacity = {r: column.sum().item() for r, column in snapshot.hosts.usable.items()}
        self._maxima: dict[str, Mapping[str, float]] = {}
        self._entitlements: dict[str, Mapping[str, float]] = {}

    def maximum(self, queue: str) -> Mapping[str, float]:
        """For each resource the nearest maximum, or else the capacity."""
        if queue not in self._maxima:
            above = self._capacity if queue == ROOT else self.maximum(ancestry(queue)[1])
            self._maxima[queue] = {**above, **units(self._tenants.tree.queue(queue).maximum)}
        return self._maxima[queue]

    def guarantee(self, queue: str) -> Mapping[str, int]:
        return self._tenants.tree.guarantees[queue]

    def entitlement(self, queue: str) -> Mapping[str, float]:
        """A queue's guarantee, or else its maximum."""
        if queue not in self._entitlements:
            self._entitlements[queue] = {**self.maximum(queue), **self.guarantee(queue)}
        return self._entitlements[queue]

    def is_far_ahead(self, one: Ask, other: Ask) -> bool:
        """Whether `one` has the larger share, by more than a few VMs that come and go explain."""
        ours, theirs = (ancestry(ask.app.application.queue) for ask in (one, other))
        if ours != theirs:
            # Compare the two siblings at which their paths from the root part.
            depth = len(set(ours) & set(theirs))
            queues = [ours[-depth - 1], theirs[-depth - 1]]
            accounts = self._tenants.queue_accounts(queues)
        elif self._tenants.tree.queue(ours[0]).order == "fair":
            queues, accounts = [ours[0]] * 2, [one.app.accounts[0], other.app.accounts[0]]
        else:
            return False
        whole, their_whole = map(self.entitlement, queues)
        gap = _dominant_share(accounts[0].assumed, whole)
        gap -= _dominant_share(accounts[1].assumed, their_whole)
        margin = _dominant_share(dict(self._size(one)), whole) / 2
        return gap > margin + 2 * _dominant_share(dict(self._size(other)), their_whole)

    def _size(self, ask: Ask) -> Shape:
        if ask.record is not None:
            return as_reserving(self._snapshot, ask.record).shape
        return total(map(ask.app.size_of, ask.app.placeholders.values()))


class ApplicationNode:
    """One application's requests, in their order. Its gang comes before its VMs."""

    def __init__(
        self, asks: Sequence[Ask], overdue_since: float, key: SortKey, lines: Lines
    ) -> None:
        """The VMs of `asks` are sorted by `key`."""
        self.app, self.first = asks[0].app, asks[0]
        self.waits = True
        """False once `first` was its last request, and is dealt with."""
        records = [ask.record for ask in asks if ask.record is not None]
        if any(record.reserves for record in records):
            records.sort(key=(key := functools.partial(_overdue_first, overdue_since, key)))
        self._turns = Turns(records, key, lines)
        if self.first.record is not None:
            self._update_first()

    def priority(self) -> int:
        return self.first.priority

    def rank(self, parent: "_QueueNode", ask: Ask | None = None) -> _Rank:
        """Its rank now, or once a later request has become its first."""
        order, first = self.app.order, ask or self.first
        if parent.queue.order == "fair":
            share = _dominant_share(self.app.accounts[0].assumed, parent.entitlement)
            return *parent.sort_key(first.priority, share), not first.reserved, order
        if first.reserved or first.since < parent.overdue_since:
            return parent.sort_key(first.priority, (0, first.since, order))
        return parent.sort_key(first.priority, (1, 0, order))

    def advance(self) -> None:
        if self.first.record is not None:
            self._turns.pop()
        self._update_first()

    def next_to_try(self, preceded: _Predicate) -> Ask:
        """The first request that cannot be skipped, or that is preceded by one from elsewhere."""
        if self.first.record is None:
            return self.first
        return self._ask(self._turns.next_to_try(lambda record: preceded(self._ask(record))))

    def skip(self, stop: Ask, in_time: _Predicate) -> list[Ask]:
        """Skip requests up to `stop`, while they are `in_time`. Returns each line's last."""
        if stop.record is None:
            return []
        skipped = self._turns.skip(lambda record: in_time(self._ask(record)), stop.record)
        self._update_first()
        return list(map(self._ask, skipped))

    def _update_first(self) -> None:
        if (record := self._turns.first) is None:
            self.waits = False
        else:
            self.first = self._ask(record)

    def _ask(self, record: VMRecord) -> Ask:
        return Ask(self.app, record, record.vm.priority)


class _QueueNode:
    def __init__(self, queue: Queue, account: Account, shares: Entitlements) -> None:
        self.queue = queue
        self.account = account
        self.maximum = shares.maximum(queue.name)
        self._guarantee = shares.guarantee(queue.name)
        self.entitlement = shares.entitlement(queue.name)
        self.asks: list[tuple[_Rank, int, _QueueNode | ApplicationNode]] = []
        """A heap of the children that have requests, each with its rank and its priority."""
        self.overdue_since = -math.inf
        self.wanted: Sequence[Sequence[str]] = ()
        """If some queue preempts: the scarcest of the resources asked for here, and then all."""
        self._priorities: Counter[int] = Counter()

    @property
    def waits(self) -> bool:
        return bool(self.asks)

    def push(self, child: "_QueueNode | ApplicationNode") -> None:
        self._priorities[priority := child.priority()] += 1
        heapq.heappush(self.asks, (child.rank(self), priority, child))

    def pop(self) -> "_QueueNode | ApplicationNode":
        _, priority, child = heapq.heappop(self.asks)
        self._priorities[priority] -= 1
        if not self._priorities[priority]:
            del self._priorities[priority]
        return child

    def priority(self) -> int:
        if self.queue.priority_fence:
            return self.queue.priority
        highest = self.asks[0][1] if self.queue.by_priority else max(self._priorities)
        return self.queue.priority + highest

    def rank(self, parent: "_QueueNode") -> _Rank:
        share = _dominant_share(self.account.assumed, self.entitlement)
        pending = _dominant_share(self.account.pending, parent.maximum)
        key = parent.sort_key(self.priority(), (self._first_owed(parent.wanted), share, 0))
        return *key, -pending, not self.queue.guarantee, self.queue.name

    def skip_by_age(self, preceded: _Predicate) -> list[Ask]:
        """In a fifo leaf applications take turns by age, so all skip up to the same point."""
        stops: dict[ApplicationNode, Ask] = {}
        until: _Rank | None = None
        while self.asks and (until is None or self.asks[0][0] < until):
            app = self.pop()
            assert isinstance(app, ApplicationNode)
            stops[app] = app.next_to_try(preceded)
            rank = app.rank(self, stops[app])
            until = min(until or rank, rank)
        skipped = []
        for app, stop in stops.items():
            skipped += app.skip(stop, functools.partial(self._ranks_within, until or (), app))
            self.push(app)
        return skipped

    def _ranks_within(self, until: _Rank, app: ApplicationNode, ask: Ask) -> bool:
        return app.rank(self, ask) <= until

    def _first_owed(self, wanted: Sequence[Sequence[str]]) -> int:
        """The index of the first list with a resource that this queue is short of and asks for."""
        account, guarantee = self.account, self._guarantee
        owed = {r for r in guarantee if account.pending[r] and account.assumed[r] < guarantee[r]}
        return next((i for i, names in enumerate(wanted) if owed.intersection(names)), len(wanted))

    def find_scarce(self, in_use: Mapping[str, float]) -> None:
        """Set `wanted`. `in_use` is the share of each resource of the hosts that is used."""
        account, asked = self.account, +self.account.pending
        most = {name: max(limit, 1) for name, limit in self.maximum.items() if name in asked}
        used = {r: max(account.assumed[r] / most[r], in_use.get(r, 0)) for r in most}
        self.wanted = scarcest(used), list(used)

    def sort_key(self, priority: int, share: _Position) -> tuple[_Position, _Position]:
        return (-priority, share) if self.queue.by_priority else (share, -priority)


class FairQueue:
    def __init__(
        self,
        tenants: TenantSnapshot,
        shares: Entitlements,
        applications: Sequence[ApplicationNode],
        overdue_since: float,
        in_use: Mapping[str, float],
    ) -> None:
        nodes: dict[str, _QueueNode] = {}
        for app in (each.app for each in applications):
            for queue in reversed(ancestry(app.application.queue)):
                if queue not in nodes:
                    account = tenants.queue_account(queue)
                    nodes[queue] = _QueueNode(tenants.tree.queue(queue), account, shares)
            nodes[app.application.queue].overdue_since = overdue_since
        if tenants.tree.preempts:
            for node in nodes.values():
                node.find_scarce(in_use)
        for each in applications:
            nodes[each.app.application.queue].push(each)
        for queue in sorted(nodes.keys() - {ROOT}, key=lambda name: -name.count(".")):
            nodes[ancestry(queue)[1]].push(nodes[queue])
        self._root = nodes.get(ROOT)
        self._path: list[_QueueNode] = []
        self._first: ApplicationNode | None = None
        self._descend()

    def peek(self) -> Ask | None:
        return self._first.first if self._first else None

    def advance(self, charged: bool) -> None:
        """Move past the first request. `charged` says whether its accounts were charged for it."""
        assert self._first is not None
        app, last = self._first, self._first.first
        app.advance()
        leaf = self._path[-1]
        overdue = len(leaf.asks) > 1 and last.since < leaf.overdue_since
        ordinary = last.record is not None and not (last.record.reserves or overdue)
        # If nothing was charged and the application's next request is as urgent, no queue's rank
        # changes. The application's own does only if it went by that request's age or reservation.
        alike = not charged and app.waits and app.first.priority == last.priority
        if not (alike and ordinary):
            for node in [leaf] if alike else reversed(self._path):
                if (child := node.pop()).waits:
                    node.push(child)
            self._descend()

    def skip(self, preceded: _Predicate) -> list[Ask]:
        """Skip the first requests, which would be left waiting. Returns each line's last.

        It stops at one that is `preceded` by a request from outside the queues. No queue's rank
        changes, since nothing is charged and no line comes to its end.
        """
        assert self._first is not None
        if (leaf := self._path[-1]).queue.order == "fair":
            return self._first.skip(self._first.next_to_try(preceded), lambda _: True)
        skipped = leaf.skip_by_age(preceded)
        self._descend()
        return skipped

    def _descend(self) -> None:
        node: _QueueNode | ApplicationNode | None = self._root
        self._path = []
        while isinstance(node, _QueueNode):
            self._path.append(node)
            node = node.asks[0][2] if node.asks else None
        self._first = node


def _overdue_first(overdue_since: float, key: SortKey, record: VMRecord) -> tuple[float, ...]:
    """Sorts an application's VMs with the overdue ones before newer ones that have reserved."""
    since = record.requested_at
    if record.hard_pin:
        since = -math.inf
    elif since >= overdue_since and not record.reserves:
        since = math.inf
    return -record.vm.priority, since, *key(record)


def scarcest(used: Mapping[str, float]) -> list[str]:
    """The resources of which about the largest share is used."""
    return [name for name in used if used[name] >= max(used.values()) * _AS_SCARCE]


def _dominant_share(amounts: Mapping[str, int], whole: Mapping[str, float]) -> float:
    return max((n / max(1, whole.get(name, 0)) for name, n in amounts.items()), default=0)
