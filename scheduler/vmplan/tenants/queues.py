"""Queues and quotas as users describe them, and the tree that they make."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

import attrs

from vmplan import fields, values
from vmplan.cluster.resources import SCALE, Resources, checked, in_units
from vmplan.errors import InputError, NotFound, at
from vmplan.fields import Label, NonNegativeInt, either

ROOT = "root"
DEFAULT_QUEUE = "default"
EVERYONE = "*"
MAX_DEPTH = 16
MAX_QUEUES = 10_000
MAX_QUOTAS = 100_000


def queue_name(value: object, what: str = "queue") -> str:
    """Check a dotted path, and return it without a leading "root."."""
    name = values.name(value, what).removeprefix(f"{ROOT}.")
    parts = name.split(".")
    if name != ROOT and not all(part.strip() == part and part not in ("", ROOT) for part in parts):
        raise InputError(f"{what} {values.shown(value)} must be names joined by dots, such as ci.a")
    if len(parts) > MAX_DEPTH:
        raise InputError(f"{what} {name} is {len(parts)} levels deep; the limit is {MAX_DEPTH}")
    return name


@functools.lru_cache(maxsize=MAX_QUEUES)
def ancestry(name: str) -> tuple[str, ...]:
    """A queue and its ancestors, up to the root."""
    parts = [] if name == ROOT else name.split(".")
    return (*(".".join(parts[:depth]) for depth in range(len(parts), 0, -1)), ROOT)


def units(amounts: Mapping[str, float]) -> dict[str, int]:
    """Amounts in thousandths. Unlike a shape, this keeps zeros: a limit of zero forbids."""
    return {name: round(amount * SCALE) for name, amount in amounts.items()}


def _maximum(value: object, what: str) -> dict[str, float]:
    """A maximum of nothing but zeros is no limit."""
    amounts = checked(value, what)
    return amounts if any(amounts.values()) else {}


QueueName = Annotated[str, queue_name]
_Maximum = Annotated[Mapping[str, float], _maximum]


@attrs.frozen(field_transformer=fields.checked("queue {self.name}"))
class Queue:
    """A node in the tree of queues, by which applications share the hosts.

    Applications go in leaf queues. A queue's limits apply to the sum of all that is below it.
    """

    name: Annotated[QueueName, Label("a queue's name")]
    """A dotted path, such as "ci.team-a". Its parents need not be listed."""
    guarantee: Resources = attrs.field(factory=dict, kw_only=True, hash=False)
    """The amounts that it is entitled to. They steer order and preemption, and hold no room idle.
    """
    maximum: _Maximum = attrs.field(factory=dict, kw_only=True, hash=False)
    """The most that it may use. A resource that is left out is unlimited.

    A zero forbids a resource, unless all the amounts are zero, which is no limit.
    """
    applications: NonNegativeInt = attrs.field(default=0, kw_only=True)
    """How many applications may run in it at once. Zero is any number."""
    order: Annotated[str, either("fifo", "fair")] = attrs.field(default="fifo", kw_only=True)
    """For a leaf: "fifo" serves the oldest application first, "fair" the one that uses least."""
    by_priority: bool = attrs.field(default=True, kw_only=True)
    """If false, priority only breaks ties among its child queues or applications."""
    priority: int = attrs.field(default=0, kw_only=True)
    """Added to the priority of its requests, as its parent sees them."""
    priority_fence: bool = attrs.field(default=False, kw_only=True)
    """If true, its parent sees only the queue's `priority`, and not those of its requests."""
    preempt: bool | None = attrs.field(default=None, kw_only=True)
    """True lets its requests preempt. False also protects its VMs. None follows the parent."""
    preempt_after: float = attrs.field(default=30, kw_only=True)
    """Seconds that a request waits before it preempts. Set it beside `preempt=True`."""
    preemption_fence: bool = attrs.field(default=False, kw_only=True)
    """If true, its requests preempt only the VMs of this queue and its descendants."""


@attrs.frozen(
    kw_only=True,
    field_transformer=fields.checked("the quota of {self.subject[0]} {self.subject[1]}"),
)
class Quota:
    """A limit on one user or one group, within one queue or across all queues.

    Give either `user` or `group`. The user "*" gives an allowance to each user who has no quota of
    their own in that queue. The group "*" is one pool, shared by the applications that are in no
    named group there.
    """

    user: Annotated[str | None, Label("a quota's user")] = None
    """The user that it limits, or "*"."""
    group: Annotated[str | None, Label("a quota's group")] = None
    """The group that it limits, or "*"."""
    queue: QueueName = ROOT
    """The queue within which usage is counted. The default, "root", counts all queues."""
    resources: Resources = attrs.field(factory=dict, hash=False)
    """The most that may be used. A resource that is left out is unlimited, and a zero forbids it.
    """
    applications: NonNegativeInt = 0
    """How many applications may run at once. Zero is any number."""

    def __attrs_post_init__(self) -> None:
        if (self.user is None) == (self.group is None):
            raise InputError("a quota is for a user or for a group: give one of the two")

    @property
    def subject(self) -> tuple[Literal["user", "group"], str]:
        """Whom it limits: "user" or "group", and the name."""
        return ("group", self.group or "") if self.user is None else ("user", self.user)


class Tree:
    """The queues and quotas, checked against each other. It never changes once it is made."""

    def __init__(self, queues: Iterable[Queue] = (), quotas: Iterable[Quota] = ()) -> None:
        self.given = values.list_of(queues, Queue, "queues")
        self.quotas = values.list_of(quotas, Quota, "quotas")
        if len(self.given) > MAX_QUEUES or len(self.quotas) > MAX_QUOTAS:
            raise InputError(f"the limits are {MAX_QUEUES:,} queues and {MAX_QUOTAS:,} quotas")
        self.queues: dict[str, Queue] = {}
        for queue in self.given:
            if self.queues.setdefault(queue.name, queue) is not queue:
                raise InputError(f"queue {queue.name} is given twice")
        for name in {a for leaf in [DEFAULT_QUEUE, *self.queues] for a in ancestry(leaf)}:
            if name not in self.queues:
                self.queues[name] = Queue(name)
        self.children: dict[str, list[str]] = {name: [] for name in self.queues}
        for name in sorted(self.queues.keys() - {ROOT}):
            self.children[ancestry(name)[1]].append(name)
        self._check(ROOT, {}, None)
        self.preempts = any(queue.preempt for queue in self.given)
        self.longest_preempt_after = max(
            (queue.preempt_after for queue in self.given if queue.preempt), default=0.0
        )
        self.guarantees = {name: +Counter(units(q.guarantee)) for name, q in self.queues.items()}
        """By queue, in thousandths, and without zeros."""
        self._quotas: dict[tuple[str, str, str], Quota] = {}
        self._groups: dict[str, dict[str, int]] = {}
        """By queue, the groups that have a quota there, each with its position among the quotas."""
        for quota in self.quotas:
            self._add_quota(quota)

    def queue(self, name: str) -> Queue:
        """The named queue. A finished application may name a removed one, and gets a default."""
        return self.queues.get(name) or Queue(name)

    def quota(self, kind: str, name: str, queue: str) -> Quota | None:
        named = self._quotas.get((kind, name, queue))
        return named or (self._quotas.get((kind, EVERYONE, queue)) if kind == "user" else None)

    def group_of(self, groups: Iterable[str], leaf: str) -> str | None:
        """The group an application is charged to: the first with a quota, from the leaf up."""
        for queue in ancestry(leaf):
            limited = self._groups.get(queue, {})
            if found := limited.keys() & groups:
                return min(found, key=limited.__getitem__)
            if EVERYONE in limited:
                return EVERYONE
        return None

    def priority(self, leaf: str, priority: int, above: str = ROOT) -> int:
        """A request's priority as the root, or another queue above its own, sees it."""
        path = ancestry(leaf)
        for queue in map(self.queue, path[: path.index(above)]):
            priority = queue.priority + (0 if queue.priority_fence else priority)
        return max(-values.MAX_NUMBER, min(priority, values.MAX_NUMBER))

    def preemption(self, leaf: str) -> Queue | None:
        """The nearest queue, from the leaf up, that sets `preempt`."""
        return next((q for q in map(self.queue, ancestry(leaf)) if q.preempt is not None), None)

    def _add_quota(self, quota: Quota) -> None:
        kind, name = quota.subject
        with at(f"the quota of {kind} {name}"):
            if quota.queue not in self.queues:
                raise NotFound(f"there is no queue {quota.queue}")
            if self._quotas.setdefault((kind, name, quota.queue), quota) is not quota:
                raise InputError(f"it is given twice for queue {quota.queue}")
        if kind == "group":
            self._groups.setdefault(quota.queue, {})[name] = len(self._quotas)

    def _check(self, name: str, above: Mapping[str, Queue], capped: Queue | None) -> Counter[str]:
        """Check a subtree against its ancestors' limits, and return its total guarantee.

        `above` has the nearest ancestor with a maximum of each resource, and `capped` is the
        nearest that limits applications.
        """
        queue = self.queues[name]
        maximum, guarantee = units(queue.maximum), units(queue.guarantee)
        bounds = {**above, **dict.fromkeys(maximum, queue)}
        with at(f"queue {name}"):
            _check_within("its maximum of", maximum, above)
            if capped and queue.applications > capped.applications:
                raise InputError(
                    f"it allows {queue.applications} applications, "
                    f"but queue {capped.name} only {capped.applications}"
                )
        below: Counter[str] = Counter()
        for child in self.children[name]:
            below += self._check(child, bounds, queue if queue.applications else capped)
        with at(f"queue {name}"):
            _check_within("its guarantee of", guarantee, bounds)
            _check_within("its children's summed guarantee of", below, bounds)
            for resource, amount in guarantee.items():
                if below[resource] > amount:
                    raise InputError(
                        f"its children are guaranteed {in_units(resource, below[resource])} "
                        f"{resource} in all, but it only {in_units(resource, amount)}"
                    )
        return below | Counter(guarantee)


def _check_within(what: str, amounts: Mapping[str, int], bounds: Mapping[str, Queue]) -> None:
    for resource, amount in amounts.items():
        if resource in bounds and amount > (most := units(bounds[resource].maximum)[resource]):
            raise InputError(
                f"{what} {in_units(resource, amount)} {resource} exceeds the maximum of "
                f"queue {bounds[resource].name}, {in_units(resource, most)}"
            )
