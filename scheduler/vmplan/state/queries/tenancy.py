"""The figures of applications, queues, users and groups, as plain data."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import attrs

from vmplan import values
from vmplan.cluster.record import VMState
from vmplan.cluster.resources import amounts_of
from vmplan.errors import NotFound
from vmplan.state.state import State
from vmplan.tenants.accounts import Account, AccountKind, Key
from vmplan.tenants.application import Application, ApplicationState
from vmplan.tenants.queues import EVERYONE, ROOT, ancestry
from vmplan.tenants.record import ApplicationRecord, task_group_of


@attrs.frozen(kw_only=True)
class Usage:
    """The usage and the limits of one queue, user, group or application.

    Amounts are by resource name. In the four that show usage, a resource that is not in use reads
    as zero.
    """

    kind: AccountKind
    """One of "queue", "user", "group" or "application"."""
    name: str
    """The queue's path, the user's or group's name, or the application's ID."""
    queue: str
    """For a user or a group, the queue within which it is counted. For a queue, its parent."""
    pending: Mapping[str, float]
    """The VMs and placeholders that wait for a host."""
    allocating: Mapping[str, float]
    """The placeholders, and the VMs that have a host but are not confirmed there yet."""
    allocated: Mapping[str, float]
    """The VMs that are confirmed on a host, running or off."""
    assumed: Mapping[str, float]
    """The sum of `allocating` and `allocated`. Every limit applies to this."""
    guarantee: Mapping[str, float]
    """A queue's guarantee. Empty for the other kinds."""
    maximum: Mapping[str, float]
    """The queue's maximum, or the quota. A resource that is left out is unlimited."""
    applications: int
    """How many applications count as running."""
    max_applications: int
    """How many applications may run at once. Zero is any number."""


@attrs.frozen(kw_only=True)
class ApplicationStatus:
    """An application, its state and its usage."""

    application: Application
    """The description with which it was added."""
    state: ApplicationState
    """Where it is in its life."""
    detail: str
    """Why its gang timed out, or which members its gang runs without. Otherwise empty."""
    added_at: float
    """When it was added."""
    group: str | None
    """The group that the application is charged to."""
    tracked: bool
    """Whether the application counts as running against the limits."""
    usage: Usage
    """What its VMs and placeholders use."""
    vms: list[str]
    """The IDs of its known VMs, sorted."""
    placeholders: Mapping[str, int]
    """Its gang's placeholders, counted as pending, held, swapping, replaced and timed_out."""
    gang_until: float | None
    """When its gang's unused placeholders time out. None if there is no such timeout."""


def usage_of(state: State, key: Key) -> Usage:
    return usages_of(state, [key])[0]


def usages_of(state: State, keys: Sequence[Key]) -> list[Usage]:
    tenants = state.tenants
    for key in keys:
        queue = key.name if key.kind == "queue" else key.queue
        if queue not in tenants.tree.queues:
            raise NotFound(f"there is no queue {queue}")
        if key.kind == "application":
            tenants.get(key.name)
    twice: defaultdict[Key, Counter[str]] = defaultdict(Counter)
    wanted = set(keys)
    for app in (tenants.applications[name] for name in tenants.unplaced_gangs):
        if shared := wanted.intersection(account.key for account in app.accounts):
            amounts = _pending_twice(state, app)
            for key in shared:
                twice[key].update(amounts)
    return [_usage(state, tenants.accounts.get(key), twice[key]) for key in keys]


def queues(state: State) -> list[Usage]:
    """Every queue, each before its children."""
    names = sorted(state.tenants.tree.queues, key=lambda name: ancestry(name)[::-1])
    return usages_of(state, [Key("queue", name) for name in names])


def users_and_groups(state: State) -> list[Usage]:
    """The total of each user and group, and its usage in each queue where it has a quota."""
    tenants = state.tenants
    keys = {Key(*quota.subject, quota.queue) for quota in tenants.tree.quotas}
    keys |= {
        key
        for key in tenants.accounts.open
        if key.kind in ("user", "group") and (key.queue == ROOT or tenants.tree.quota(*key))
    }
    return usages_of(state, [key for key in sorted(keys) if key[:2] != ("user", EVERYONE)])


def applications(state: State) -> list[ApplicationStatus]:
    """Every application, oldest first."""
    records = sorted(state.tenants.applications.values(), key=lambda app: app.order)
    return [application_status(state, app) for app in records]


def why_in_part(state: State, app: ApplicationRecord) -> str:
    """Which members a started gang is running without. Empty if none."""
    if not (app.task_groups and 0 < app.placed < len(app.vms)) or app.evicting:
        return ""
    records = (state.inventory.vms[vm] for vm in sorted(app.vms))
    missing = [
        f"{record.vm.id} ({record.state})"
        for record in records
        if record.state is VMState.PARKED or (record.host is None and record.detail)
    ]
    return f"it runs without {values.some(missing)}" if missing else ""


def application_status(state: State, app: ApplicationRecord) -> ApplicationStatus:
    placeholders = app.placeholders.values()
    return ApplicationStatus(
        application=values.private(app.application),
        state=app.state,
        detail=why_in_part(state, app) or app.detail,
        added_at=app.added_at,
        group=app.group,
        tracked=app.tracked,
        usage=_usage(state, app.accounts[0], _pending_twice(state, app)),
        vms=sorted(app.vms),
        placeholders={
            "pending": sum(placeholder.pending for placeholder in placeholders),
            "held": sum(placeholder.idle for placeholder in placeholders),
            "swapping": sum(placeholder.taker is not None for placeholder in placeholders),
            "replaced": app.replaced,
            "timed_out": app.timed_out,
        },
        gang_until=app.gang_until,
    )


def _pending_twice(state: State, app: ApplicationRecord) -> Counter[str]:
    """The amounts that are pending twice: for a gang's members, and for their placeholders."""
    twice = Counter[str]()
    if not app.wanted:
        return twice
    waiting = state.tenants.waiting_vms(app)
    for group in app.task_groups:
        placeholders = [p for p in app.placeholders.values() if p.task_group == group]
        members = [r for r in waiting if task_group_of(r.vm, app.task_groups) == group]
        sizes = (app.size_of(p) for p in placeholders if p.taker is None)
        for member, size in zip(members, sizes, strict=False):
            twice += Counter(dict(member.shape)) & Counter(dict(size))
    return twice


def _usage(state: State, account: Account, pending_twice: Counter[str]) -> Usage:
    key = account.key
    queue, guarantee = key.queue, {}
    if key.kind == "queue":
        queue = "" if key.name == ROOT else ancestry(key.name)[1]
        guarantee = dict(state.tenants.tree.queue(key.name).guarantee)
    return Usage(
        kind=key.kind,
        name=key.name,
        queue=queue,
        pending=_amounts(account.pending - pending_twice),
        allocating=_amounts(account.assumed - account.allocated),
        allocated=_amounts(account.allocated),
        assumed=_amounts(account.assumed),
        guarantee=guarantee,
        maximum=amounts_of(sorted(account.maximum.items())),
        applications=account.running,
        max_applications=account.max_running,
    )


class _Amounts(dict[str, float]):
    """Lists only the resources that are in use. Any other reads as zero."""

    def __missing__(self, name: str) -> float:
        return 0


def _amounts(units: Counter[str]) -> Mapping[str, float]:
    return _Amounts(amounts_of(sorted(item for item in units.items() if item[1])))
