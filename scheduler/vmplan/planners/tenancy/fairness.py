"""Whose request is next: down the queue tree, by priority and then by the smallest share.

Shares change with every placement, so the order is worked out one request at a time. Only the
path to the last request can have changed, so each step costs the logarithm of the tenants.

A reservation holds only against the requests after its own. It moves that up within a fifo leaf,
but never past a smaller share: a backlog reserves every host, and would keep all that comes free.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vmplan.cluster.columns import Columns
from vmplan.cluster.record import VMRecord
from vmplan.tenants.accounts import Account, Key
from vmplan.tenants.queues import ROOT, Queue, ancestry, units
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_Rank = tuple[float | str, ...]
_AHEAD = 2**62


class Ask(NamedTuple):
    app: ApplicationRecord
    record: VMRecord | None
    """None for the placeholders of its gang."""
    priority: int

    @property
    def reserved(self) -> bool:
        return self.record is not None and self.record.reserved is not None


class _Application:
    def __init__(self, app: ApplicationRecord, asks: Iterable[Ask]) -> None:
        self.app = app
        self.asks = deque(asks)

    def priority(self) -> int:
        return self.asks[0].priority

    def rank(self, parent: "_Queue") -> _Rank:
        order, first = self.app.order, self.asks[0]
        if parent.queue.order == "fair":
            share = _share(self.app.accounts[0], parent.measure)
            return *parent.ordered(first.priority, share), not first.reserved, order
        # A gang cannot reserve, so it moves up with any younger application that has.
        early = first.reserved or (first.record is None and order < parent.youngest_reserver)
        return parent.ordered(first.priority, order - _AHEAD * early)


class _Queue:
    def __init__(self, queue: Queue, account: Account, maximum: Mapping[str, float]) -> None:
        self.queue = queue
        self.account = account
        self.maximum = {**maximum, **units(queue.maximum)}
        self.measure = self.maximum | {k: v for k, v in units(queue.guarantee).items() if v}
        """What its usage is a share of."""
        self.asks: list[tuple[_Rank, int, _Queue | _Application]] = []
        self.youngest_reserver = 0
        self._priorities: Counter[int] = Counter()

    def push(self, child: "_Queue | _Application") -> None:
        self._priorities[priority := child.priority()] += 1
        heapq.heappush(self.asks, (child.rank(self), priority, child))

    def pop(self) -> "_Queue | _Application":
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

    def rank(self, parent: "_Queue") -> _Rank:
        share = _share(self.account, self.measure)
        pending = _largest(self.account.pending, parent.maximum)
        return (
            *parent.ordered(self.priority(), share),
            -pending,
            not self.queue.guarantee,
            self.queue.name,
        )

    def ordered(self, priority: int, share: float) -> tuple[float, float]:
        return (-priority, share) if self.queue.by_priority else (share, -priority)


class Fairness:
    def __init__(
        self, tenants: TenantSnapshot, hosts: Columns, asks: Mapping[str, list[Ask]]
    ) -> None:
        """`turns` holds each application's requests in their order."""
        capacity = {name: column.sum().item() for name, column in hosts.usable.items()}
        nodes: dict[str, _Queue] = {}
        for name, requests in asks.items():
            app, maximum = tenants.applications[name], capacity
            for queue in reversed(ancestry(app.application.queue)):
                if queue not in nodes:
                    account = tenants.accounts[Key("queue", queue)]
                    nodes[queue] = _Queue(tenants.tree.queue(queue), account, maximum)
                maximum = nodes[queue].maximum
            if any(ask.reserved for ask in requests):
                leaf = nodes[app.application.queue]
                leaf.youngest_reserver = max(leaf.youngest_reserver, app.order)
        for name, requests in asks.items():
            app = tenants.applications[name]
            nodes[app.application.queue].push(_Application(app, requests))
        for queue in sorted(nodes.keys() - {ROOT}, key=lambda name: -name.count(".")):
            nodes[ancestry(queue)[1]].push(nodes[queue])
        self._root = nodes.get(ROOT)
        self._path: list[_Queue] = []
        self._first: _Application | None = None
        self._descend()

    def peek(self) -> Ask | None:
        return self._first.asks[0] if self._first else None

    def advance(self, charged: bool) -> None:
        """Move past the first request, once its tenant has been charged for it or it is skipped."""
        assert self._first is not None
        asks = self._first.asks
        last = asks.popleft()
        ordinary = last.record is not None and not last.reserved
        if charged or not (asks and ordinary and asks[0].priority == last.priority):
            for node in reversed(self._path):
                if (child := node.pop()).asks:
                    node.push(child)
            self._descend()

    def _descend(self) -> None:
        node: _Queue | _Application | None = self._root
        self._path = []
        while isinstance(node, _Queue):
            self._path.append(node)
            node = node.asks[0][2] if node.asks else None
        self._first = node


def _share(account: Account, measure: Mapping[str, float]) -> float:
    return _largest(account.assumed, measure)


def _largest(amounts: Mapping[str, int], measure: Mapping[str, float]) -> float:
    return max((n / max(1, measure.get(name, 0)) for name, n in amounts.items()), default=0)
