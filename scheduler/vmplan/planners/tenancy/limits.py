"""Room held under a queue's maximum or a quota, so that smaller requests do not starve a large one.

It works as a reservation on a host does, and only an overdue request joins an earlier one. A
request gathers its room from the inside out: under its user's quotas, its group's, its queues'
maxima, and then on a host. It keeps what it has while it waits for the next, but holds nothing
beyond that. So a user who is over a quota keeps no room from others.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vmplan.cluster.record import Expiry, VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.planners.placement.forecast import Forecast, Gap, Lack, share_lacking
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.accounts import Account, Key
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_BREADTH = {"application": 0, "user": 1, "group": 2, "queue": 3}
_CHEAP_SHARE = 0.01
"""A trial that holds at most this share of a limit idle is cheap, and lasts a day at a time."""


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
    has_a_host: bool = False
    """Whether it is a VM that has reserved one until now."""


def limited_accounts(app: ApplicationRecord) -> list[Account]:
    """An application's accounts that have a maximum, from the innermost to the outermost."""
    return sorted((a for a in app.accounts if a.maximum), key=lambda a: _BREADTH[a.key.kind])


def lack_under(account: Account, shape: Shape) -> Lack:
    most, used = account.maximum, account.assumed
    return {name: used[name] + units - most[name] for name, units in shape if name in most}


def first_full(app: ApplicationRecord, shape: Shape) -> Account | None:
    return next((a for a in limited_accounts(app) if a.why_over_limit(shape, False)), None)


def exceeded_for_good(app: ApplicationRecord, shape: Shape) -> Account | None:
    """An account whose whole limit is too small for a request."""
    return next((a for a in app.accounts for r, n in shape if n > a.maximum.get(r, n)), None)


def demands(
    requests: Iterable[tuple[ApplicationRecord, Shape]],
) -> dict[Account, tuple[Shape, int]]:
    """What some requests ask of each account: room, and places for new applications."""
    found: dict[Account, list[tuple[ApplicationRecord, Shape]]] = {}
    for app, shape in requests:
        for account in app.accounts:
            found.setdefault(account, []).append((app, shape))
    return {
        account: (total(shape for _, shape in asked), len({a for a, _ in asked if not a.tracked}))
        for account, asked in found.items()
    }


def _holds_little(account: Account, lack: Lack) -> bool:
    most, used = account.maximum, account.assumed
    return all(
        most[r] - used[r] <= most[r] * _CHEAP_SHARE for r, units in lack.items() if units > 0
    )


def held_accounts(app: ApplicationRecord, limit: str) -> list[Account]:
    """The accounts in which a reservation holds room: up to its `limit`, or with none, all."""
    accounts = limited_accounts(app)
    names = [str(account.key) for account in accounts]
    return accounts[: names.index(limit) + 1] if limit in names else accounts


class LimitReservations:
    """The reservations under quotas and maxima in one cycle."""

    def __init__(
        self, snapshot: Snapshot, tenants: TenantSnapshot, forecast: Forecast, now: float
    ) -> None:
        self._snapshot = snapshot
        self._tenants = tenants
        self._forecast = forecast
        self._now = now
        self._held: dict[Key, Counter[str]] = {}
        """What this cycle has booked so far."""
        self._gaps: dict[Key, list[Gap]] = {}
        self._taken: dict[Key, float] = {}
        """The accounts in which this cycle has booked a reservation, with its request's time."""
        self._holders: dict[str, tuple[tuple[int, int], float]] = {}
        """The rank and the request's time of each account's first holder, as the cycle began."""
        for record in snapshot.reserving:
            if app := tenants.of(record):
                priority, since = record.vm.priority, record.waiting_since
                self._note_holder(app, record.reserved_limit, record.shape, priority, since)

    def note_gang(self, app: ApplicationRecord, priority: int) -> None:
        if app.reserved_limit:
            size = total(map(app.size_of, app.placeholders.values()))
            self._note_holder(app, app.reserved_limit, size, priority, -math.inf)

    def refusing(
        self, app: ApplicationRecord, shape: Shape, ends_at: float = math.inf
    ) -> list[Account]:
        """The accounts that lack room for a request. One that ends soon may use reserved room."""
        new = not app.tracked
        return [each for each in app.accounts if self._refuses(each, shape, new, ends_at)]

    def refusing_all(self, requests: Iterable[tuple[ApplicationRecord, Shape]]) -> list[Account]:
        """The accounts that lack room for some requests together."""
        asked = demands(requests).items()
        return [each for each, (shape, new) in asked if self._refuses(each, shape, new, math.inf)]

    def may_be_taken(self, app: ApplicationRecord, shape: Shape) -> bool:
        """False if `is_taken` is false for this size, whatever a request's priority and age."""
        return bool(self._taken or (self._holders and (self._held or first_full(app, shape))))

    def is_taken(self, app: ApplicationRecord, shape: Shape, priority: int, since: float) -> bool:
        """Whether a request cannot reserve, since one that is no less urgent has.

        As on a host, one that has waited for a whole period takes over from a newer one.
        """
        if (account := self._in_the_way(app, shape, since)) is None:
            return False
        if self._comes_too_late(account, since):
            return True
        if str(account.key) not in self._holders:
            return False
        theirs, their_time = self._holders[str(account.key)]
        ours = self._rank(app, priority)
        if theirs == ours:
            return not (self._forecast.is_overdue(since) and since < their_time)
        return theirs > ours

    def reserve(self, claimant: Claimant) -> tuple[str, Expiry] | None:
        """Keep or make a reservation. An empty limit with an expiry means that it has run out."""
        app, shape, priority, since, *_ = claimant
        forecast = self._forecast
        if exceeded_for_good(app, shape) or app.why_over_limit(()):
            return None
        account = self._in_the_way(app, shape, since)
        if account is None or self._comes_too_late(account, since):
            return self._keep(claimant, account)
        lack = lack_under(account, shape)
        share, cheap = share_lacking(shape, lack), _holds_little(account, lack)

        def expected() -> bool:
            vms = _vms_in(self._snapshot, self._tenants, account.key)
            return forecast.expects(vms, lack, since)

        def worthwhile() -> bool:
            return (cheap and not forecast.ends_a_day(claimant.expiry)) or expected()

        if claimant.limit:
            if (expiry := forecast.extended(claimant.expiry, share, worthwhile)) is None:
                return "", forecast.lapsed(claimant.expiry)
        elif not forecast.may_survey or self.is_taken(app, shape, priority, since):
            return None
        elif ((cheap or claimant.may_try) and account.unreserved_until <= self._now) or expected():
            begin = forecast.carried_over if claimant.has_a_host else forecast.begun
            expiry = begin(claimant.expiry, share)
        else:
            forecast.looked_in_vain(len(self._snapshot.vms))
            return None
        self._taken[account.key] = since
        vms = functools.partial(_vms_in, self._snapshot, self._tenants, account.key)
        gap = forecast.gap(lambda: [(vms(), lack)], expiry)
        self.book(app, shape, gap, str(account.key))
        return str(account.key), expiry

    def book(self, app: ApplicationRecord, shape: Shape, gap: Gap, limit: str = "") -> None:
        """Keep room from the requests that come later in this cycle."""
        for account in held_accounts(app, limit):
            self._held.setdefault(account.key, Counter()).update(dict(shape))
            self._gaps.setdefault(account.key, []).append(gap)

    def _refuses(self, account: Account, shape: Shape, new: int, ends_at: float) -> bool:
        if account.why_over_limit(shape, new):
            return True
        return account.key in self._held and self._is_reserved(account, shape, ends_at)

    def _in_the_way(self, app: ApplicationRecord, shape: Shape, since: float) -> Account | None:
        """The innermost limit that is full. For an overdue request, also one that is reserved."""
        full = first_full(app, shape)
        if full or not (self._held and self._forecast.is_overdue(since)):
            return full
        held = (account for account in limited_accounts(app) if account.key in self._held)
        return next((a for a in held if self._is_reserved(a, shape, math.inf)), None)

    def _comes_too_late(self, account: Account, since: float) -> bool:
        """Whether this cycle has reserved in an account. Only an older, overdue VM may join."""
        earlier = self._taken.get(account.key)
        return earlier is not None and not (self._forecast.is_overdue(since) and since < earlier)

    def _note_holder(
        self, app: ApplicationRecord, limit: str, shape: Shape, priority: int, since: float
    ) -> None:
        """Note a reservation's holder, unless it has its room, so the next gets what is left."""
        if limit and (account := first_full(app, shape)) and str(account.key) == limit:
            holder = self._rank(app, priority), since
            holders = holder, self._holders.get(limit, holder)
            self._holders[limit] = max(holders, key=lambda each: (each[0], -each[1]))

    def _keep(self, claimant: Claimant, full: Account | None) -> tuple[str, Expiry] | None:
        """Keep a request's room for the rest of its period, while it awaits what else it lacks."""
        limit, expiry = claimant.limit, claimant.expiry
        if not limit or full in held_accounts(claimant.app, limit):
            return None
        if self._now >= expiry.until:
            return "", self._forecast.lapsed(expiry)
        self.book(claimant.app, claimant.shape, lambda: expiry.until, limit)
        return limit, expiry

    def _is_reserved(self, account: Account, shape: Shape, ends_at: float) -> bool:
        held = self._held[account.key]
        if all(lack + held[name] <= 0 for name, lack in lack_under(account, shape).items()):
            return False
        return ends_at == math.inf or any(ends_at > gap() for gap in self._gaps[account.key])

    def _rank(self, app: ApplicationRecord, priority: int) -> tuple[int, int]:
        return self._tenants.tree.priority(app.application.queue, priority), priority


def _vms_in(snapshot: Snapshot, tenants: TenantSnapshot, key: Key) -> Iterator[VMRecord]:
    """The VMs that are charged to an account, the latest requests first."""
    charged: dict[str | None, bool] = {None: False}
    for record in snapshot.newest_placed():
        if (name := record.vm.application) not in charged:
            charged[name] = any(a.key == key for a in tenants.known[name or ""].accounts)
        if charged[name]:
            yield record
