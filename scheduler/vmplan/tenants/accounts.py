"""The usage and the limits of each queue, user, group and application.

Limits apply to assumed resources, which include the VMs that are still starting.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from vmplan import values
from vmplan.cluster.resources import Shape, in_units
from vmplan.errors import InputError
from vmplan.tenants.application import Application
from vmplan.tenants.queues import ROOT, Tree, ancestry, queue_name, units

AccountKind = Literal["queue", "user", "group", "application"]


class Key(NamedTuple):
    kind: AccountKind
    name: str
    queue: str = ROOT
    """The queue within which a user or a group is counted."""

    def __str__(self) -> str:
        text = f"{self.kind} {self.name}"
        return text if self.queue == ROOT else f"{text} in queue {self.queue}"


def key_of(user: str | None, group: str | None, queue: str | None, application: str | None) -> Key:
    """The account that a caller's arguments name. With none, it is the root queue's."""
    given: dict[AccountKind, str | None] = {
        "user": user,
        "group": group,
        "application": application,
    }
    named = [(kind, values.name(name, kind)) for kind, name in given.items() if name is not None]
    if len(named) > 1 or (application is not None and queue is not None):
        raise InputError("give a user or a group, with or without a queue; or an application")
    queue = ROOT if queue is None else queue_name(queue)
    return Key(*named[0], queue) if named else Key("queue", queue)


class Account:
    def __init__(self, key: Key, maximum: Mapping[str, int], max_running: int) -> None:
        self.key = key
        self.maximum = maximum
        self.max_running = max_running
        """How many applications may run. Zero means no limit."""
        self.pending: Counter[str] = Counter()
        self.assumed: Counter[str] = Counter()
        """What is allocated, plus what is placed but not yet confirmed."""
        self.allocated: Counter[str] = Counter()
        self.leaving: Counter[str] = Counter()
        """The part of `assumed` that is released or preempted, and not yet gone."""
        self.running = 0
        self.members = 0
        """How many known applications belong to this account, running or not."""
        self.unreserved_until = 0.0
        """No trial reservation is made under this limit before this time. It is not stored."""

    def copy(self) -> "Account":
        """A copy for a planner. `allocated` is shared, so the planner must not read it."""
        clone = copy.copy(self)
        clone.pending, clone.assumed = self.pending.copy(), self.assumed.copy()
        clone.leaving = self.leaving.copy()
        return clone

    def why_over_limit(
        self, shape: Shape, new_applications: int, freed: Mapping[str, int] | None = None
    ) -> str:
        """Which limit one more VM would exceed, once `freed` is given back. Empty if none."""
        if new_applications and 0 < self.max_running < self.running + new_applications:
            why = f"{self.key} runs {self.running} of its limit of {self.max_running} applications"
            return why + (f", and this needs {new_applications}" if new_applications > 1 else "")
        if not self.maximum:
            return ""
        for name, need in shape:
            used = self.assumed[name] - (freed.get(name, 0) if freed else 0)
            if name in self.maximum and used + need > self.maximum[name]:
                return (
                    f"{self.key} uses {in_units(name, used)} of its limit of "
                    f"{in_units(name, self.maximum[name])} {name}, "
                    f"and this needs {in_units(name, need)}"
                )
        return ""


class Charge(NamedTuple):
    """What one VM or placeholder adds to the `Account` totals of the same names."""

    pending: Shape = ()
    assumed: Shape = ()
    allocated: Shape = ()
    leaving: Shape = ()


NO_CHARGE = Charge()


def recharge(accounts: Sequence[Account], old: Charge, new: Charge) -> None:
    """Replace one charge by another in each account."""
    for field, before, after in zip(Charge._fields, old, new, strict=True):
        if before != after:
            for account in accounts:
                totals = getattr(account, field)
                for name, amount in before:
                    totals[name] -= amount
                for name, amount in after:
                    totals[name] += amount


class Accounts:
    """All accounts. An account is open for as long as some application belongs to it."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.open: dict[Key, Account] = {}
        self.queues: dict[str, Account] = {}
        """The open accounts of queues, by name."""

    def get(self, key: Key) -> Account:
        """An open account, or a blank one with the limits that it would have."""
        if key in self.open:
            return self.open[key]
        if key.kind == "queue":
            queue = self._tree.queue(key.name)
            return Account(key, units(queue.maximum), queue.applications)
        if quota := self._tree.quota(*key):
            return Account(key, units(quota.resources), quota.applications)
        return Account(key, {}, 0)

    def join(self, application: Application, group: str | None) -> tuple[Account, ...]:
        """Open an application's accounts: its own, then those of each queue from the leaf up."""
        keys = [Key("application", application.id)]
        for queue in ancestry(application.queue):
            keys.append(Key("queue", queue))
            if application.user is not None:
                keys.append(Key("user", application.user, queue))
            if group is not None:
                keys.append(Key("group", group, queue))
        for key in keys:
            account = self.open[key] = self.get(key)
            account.members += 1
            if key.kind == "queue":
                self.queues[key.name] = account
        return tuple(self.open[key] for key in keys)

    def leave(self, accounts: Iterable[Account]) -> None:
        for account in accounts:
            account.members -= 1
            if not account.members:
                del self.open[account.key]
                if account.key.kind == "queue":
                    del self.queues[account.key.name]
