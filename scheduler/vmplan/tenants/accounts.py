"""What each queue, user and group uses, and may use. Every limit is on assumed resources."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vmplan import values
from vmplan.cluster.resources import Shape, plain
from vmplan.errors import InputError
from vmplan.tenants.application import Application
from vmplan.tenants.queues import ROOT, Tree, ancestry, queue_name, units


class Key(NamedTuple):
    kind: str
    """"queue", "user", "group" or "application"."""
    name: str
    queue: str = ROOT
    """Within which a user or a group is counted."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + f" in queue {self.queue}" * (self.queue != ROOT)


def key_of(user: str | None, group: str | None, queue: str | None, application: str | None) -> Key:
    given = {"user": user, "group": group, "application": application}
    named = [(kind, values.name(name, kind)) for kind, name in given.items() if name is not None]
    if len(named) > 1 or (application is not None and queue is not None):
        raise InputError("give a user or a group, with or without a queue; or an application")
    queue = ROOT if queue is None else queue_name(queue)
    return Key(*named[0], queue) if named else Key("queue", queue)


class Account:
    def __init__(self, key: Key, maximum: Mapping[str, int], most: int) -> None:
        self.key = key
        self.maximum = maximum
        self.most = most
        """How many applications may run; zero is any number."""
        self.pending: Counter[str] = Counter()
        self.assumed: Counter[str] = Counter()
        """What is allocated, and what is decided but not yet confirmed."""
        self.allocated: Counter[str] = Counter()
        self.leaving: Counter[str] = Counter()
        """The part of `assumed` that is released or preempted, and not yet gone."""
        self.running = 0
        self.members = 0
        """How many known applications are counted here, running or not."""

    def copy(self) -> "Account":
        """For a planner, which must not read `allocated`."""
        twin = copy.copy(self)
        twin.pending, twin.assumed = self.pending.copy(), self.assumed.copy()
        twin.leaving = self.leaving.copy()
        return twin

    def objection(
        self, shape: Shape, entering: bool, freed: Mapping[str, int] | None = None
    ) -> str:
        """Why it cannot take on a VM, whose application may be `entering`; empty if it can."""
        if entering and self.most and self.running >= self.most:
            return f"{self.key} runs {self.running} of its limit of {self.most} applications"
        for name, need in shape if self.maximum else ():
            used = self.assumed[name] - (freed.get(name, 0) if freed else 0)
            if name in self.maximum and used + need > self.maximum[name]:
                return (
                    f"{self.key} uses {plain(used)} of its limit of {plain(self.maximum[name])} "
                    f"{name}, and this needs {plain(need)}"
                )
        return ""


class Charge(NamedTuple):
    """What one VM or placeholder counts for."""

    pending: Shape = ()
    assumed: Shape = ()
    allocated: Shape = ()
    leaving: Shape = ()


def post(accounts: Iterable[Account], charge: Charge, sign: int) -> None:
    for account in accounts:
        for name, amount in charge.pending:
            account.pending[name] += sign * amount
        for name, amount in charge.assumed:
            account.assumed[name] += sign * amount
        for name, amount in charge.allocated:
            account.allocated[name] += sign * amount
        for name, amount in charge.leaving:
            account.leaving[name] += sign * amount


def repost(accounts: Sequence[Account], old: Charge, new: Charge) -> None:
    """Replace one charge by another, touching only the parts that differ."""
    for charge, other, sign in (old, new, -1), (new, old, +1):
        parts = [part * (part != same) for part, same in zip(charge, other, strict=True)]
        if any(parts):
            post(accounts, Charge(*parts), sign)


def objection(accounts: Iterable[Account], shape: Shape, entering: bool) -> str:
    return next(filter(None, (account.objection(shape, entering) for account in accounts)), "")


class Accounts:
    """An account exists while some application is counted in it."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.open: dict[Key, Account] = {}

    def get(self, key: Key) -> Account:
        """An open account, or a blank one with the limits that it would have."""
        if key in self.open:
            return self.open[key]
        if key.kind == "queue":
            queue = self._tree.queue(key.name)
            return Account(key, units(queue.maximum), queue.applications)
        quota = self._tree.quota(*key)
        return (
            Account(key, units(quota.resources), quota.applications)
            if quota
            else Account(key, {}, 0)
        )

    def join(self, application: Application, group: str | None) -> tuple[Account, ...]:
        """The accounts of an application: its own, and then those of each level, leaf first."""
        keys = [Key("application", application.id)]
        for queue in ancestry(application.queue):
            keys.append(Key("queue", queue))
            for kind, name in ("user", application.user), ("group", group):
                keys += [Key(kind, name, queue)] if name is not None else []
        for key in keys:
            self.open.setdefault(key, self.get(key)).members += 1
        return tuple(self.open[key] for key in keys)

    def leave(self, accounts: Iterable[Account]) -> None:
        for account in accounts:
            account.members -= 1
            if not account.members:
                del self.open[account.key]
