"""Room held under a queue's maximum or a quota, so that smaller requests do not starve a large one.

It works as a reservation on a host does, and an account has one at a time. A request gathers its
room from the inside out: under its user's quotas, its group's, its queues' maxima, and then on a
host. It keeps what it has while it waits for the next, but holds nothing beyond that. So a user who
is over a quota keeps no room from others.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from vmplan.cluster.record import Expiry, VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.placement.forecast import Forecast, Lack, share_lacking
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.accounts import Account, Key
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_BREADTH = {"application": 0, "user": 1, "group": 2, "queue": 3}
_LITTLE = 0.01
"""A trial that holds no more than this share of a limit idle costs little, and may last a day."""


class Claimant(NamedTuple):
    """A VM or a gang that waits for room under its limits."""

    app: ApplicationRecord
    shape: Shape
    priority: int
    since: float
    limit: str
    """The account in which it has a reservation, if it has one."""
    expiry: Expiry
    may_try: bool
    """Whether it may reserve although no room is expected."""


def limited_accounts(app: ApplicationRecord) -> list[Account]:
    """Those with a maximum, from the inside out."""
    return sorted((a for a in app.accounts if a.maximum), key=lambda a: _BREADTH[a.key.kind])


def lack_under(account: Account, shape: Shape) -> Lack:
    most, used = account.maximum, account.assumed
    return {name: used[name] + units - most[name] for name, units in shape if name in most}


def held_accounts(app: ApplicationRecord, limit: str) -> list[Account]:
    """The accounts in which a reservation holds room: up to its `limit`, or with none, all."""
    accounts = limited_accounts(app)
    names = [str(account.key) for account in accounts]
    return accounts[: names.index(limit) + 1] if limit in names else accounts


class LimitReservations:
    def __init__(
        self, snapshot: Snapshot, tenants: TenantSnapshot, forecast: Forecast, now: float
    ) -> None:
        self._snapshot = snapshot
        self._tenants = tenants
        self._forecast = forecast
        self._now = now
        self._held: dict[Key, Counter[str]] = {}
        """What this cycle has booked so far."""
        self._lacks: dict[Key, list[tuple[Lack, Expiry]]] = {}
        self._gaps: dict[Key, float] = {}
        self._taken: set[Key] = set()
        """The accounts whose one reservation this cycle has booked."""
        self._priorities: dict[str, tuple[int, int]] = {}
        """Of the reservation that each account had when the cycle began."""
        for record in snapshot.reserving:
            if record.reserved_limit and (app := tenants.of(record)):
                self._priorities[record.reserved_limit] = self._rank(app, record.vm.priority)
        self._applications: dict[Key, set[str]] = {}

    def note_gang(self, app: ApplicationRecord, priority: int) -> None:
        if app.reserved_limit:
            self._priorities[app.reserved_limit] = self._rank(app, priority)

    def refusing(
        self, app: ApplicationRecord, shape: Shape, ends_at: float = math.inf
    ) -> list[Account]:
        """The accounts that lack room for a request. One that ends soon may use reserved room."""
        new = not app.tracked
        return [
            account
            for account in app.accounts
            if account.why_over_limit(shape, new)
            or (account.key in self._held and self._is_reserved(account, shape, ends_at))
        ]

    def is_taken(self, app: ApplicationRecord, shape: Shape, priority: int) -> bool:
        """Whether a request cannot reserve, since one that is no less urgent has."""
        rank = self._rank(app, priority)
        return any(
            account.key in self._taken or self._priorities.get(str(account.key), ()) >= rank
            for account in limited_accounts(app)
            if account.why_over_limit(shape, False)
        )

    def reserve(self, claimant: Claimant) -> tuple[str, Expiry] | None:
        """Keep or make a reservation. An empty limit with an expiry means that it has run out."""
        app, shape, forecast = claimant.app, claimant.shape, self._forecast
        accounts = limited_accounts(app)
        never = any(units > a.maximum.get(name, units) for a in accounts for name, units in shape)
        if never or app.why_over_limit(()):
            return None
        full = [account for account in accounts if account.why_over_limit(shape, False)]
        if any(account.key in self._taken for account in full):
            return None
        lack = sum(share_lacking(shape, lack_under(account, shape)) for account in full)

        def expected() -> bool:
            since = claimant.since
            return all(forecast.expects(self._vms_in(a), lack_under(a, shape), since) for a in full)

        def worthwhile() -> bool:
            cheap = forecast.within_a_day(claimant.expiry) and all(map(holds_little, full))
            return bool(full) and (cheap or expected())

        def holds_little(account: Account) -> bool:
            most, used = account.maximum, account.assumed
            lacking = (name for name, units in lack_under(account, shape).items() if units > 0)
            return all(most[name] - used[name] <= most[name] * _LITTLE for name in lacking)

        if claimant.limit:
            if (expiry := forecast.extended(claimant.expiry, lack, worthwhile)) is None:
                return "", forecast.lapsed(claimant.expiry)
        elif not (full and forecast.may_survey) or self.is_taken(app, shape, claimant.priority):
            return None
        else:
            rested = all(account.unreserved_until <= self._now for account in full)
            if not ((claimant.may_try and rested) or expected()):
                forecast.looked_in_vain(len(self._snapshot.vms))
                return None
            expiry = forecast.begun(claimant.expiry, lack)
        limit = str(full[-1].key) if full else claimant.limit
        self._taken.update(account.key for account in full)
        self.book(app, shape, expiry, limit)
        return limit, expiry

    def book(self, app: ApplicationRecord, shape: Shape, expiry: Expiry, limit: str = "") -> None:
        """Keep room from the requests that come later in this cycle."""
        for account in held_accounts(app, limit):
            self._held.setdefault(account.key, Counter()).update(dict(shape))
            self._lacks.setdefault(account.key, []).append((lack_under(account, shape), expiry))
            self._gaps.pop(account.key, None)

    def _is_reserved(self, account: Account, shape: Shape, ends_at: float) -> bool:
        held = self._held[account.key]
        if all(lack + held[name] <= 0 for name, lack in lack_under(account, shape).items()):
            return False
        return ends_at == math.inf or ends_at > self._gap(account)

    def _gap(self, account: Account) -> float:
        if (key := account.key) not in self._gaps:
            vms = list(self._vms_in(account))
            self._gaps[key] = min(self._forecast.gap_until(vms, *each) for each in self._lacks[key])
        return self._gaps[key]

    def _rank(self, app: ApplicationRecord, priority: int) -> tuple[int, int]:
        return self._tenants.tree.priority(app.application.queue, priority), priority

    def _vms_in(self, account: Account) -> Iterator[VMRecord]:
        """The VMs that are charged to an account, the latest requests first."""
        if (key := account.key) not in self._applications:
            known = self._tenants.known.items()
            members = {name for name, app in known if any(a.key == key for a in app.accounts)}
            self._applications[key] = members
        members = self._applications[key]
        return (r for r in self._snapshot.newest_first() if r.vm.application in members and r.host)
