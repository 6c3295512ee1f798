"""A VM as users describe it. Its fields are checked when it is made.

The database, queued commands, inventory files and scenarios all take a VM's fields from this class.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import attrs

from vmplan import fields, values
from vmplan.cluster.group import Group
from vmplan.cluster.hardware import CellCount
from vmplan.cluster.resources import checked
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.globs import glob
from vmplan.errors import InputError, at
from vmplan.fields import Json, Label, PositiveFloat

MAX_RULES = fields.MAX_ENTRIES
"""The most entries in each of a VM's lists, except `hosts`."""
MAX_HOSTS = 100_000
MAY_BE_SOFT = ("pin", "hosts", "requires", "requirement", "beside", "conflicts")


def _size(value: object, what: str) -> dict[str, float]:
    amounts = checked(value, what)
    if not any(amounts.values()):
        raise InputError("it asks for no resources")
    return amounts


def _ranked_hosts(value: Any, what: str) -> tuple[str, ...]:
    if isinstance(value, set | frozenset):
        raise InputError(f"{what} must be a list, best first; a set has no order")
    return values.names(value, what, MAX_RULES)


def _label_values(value: Any, what: str) -> tuple[str, ...]:
    found = values.names([value] if isinstance(value, str) else value, what, MAX_RULES)
    if not found:
        raise InputError(f"{what} names no value")
    return found


def _required_labels(value: object, what: str) -> dict[str, tuple[str, ...]] | None:
    return values.mapping(value, what, _label_values) or None


def _expression(parse: Callable[[str], object], value: Any, what: str) -> object:
    with at(what):
        parse(values.instance(value, str, "it"))
    return value


def _patterns(value: Any, what: str) -> tuple[str, ...]:
    patterns = values.names(value, what, MAX_RULES)
    for index, pattern in enumerate(patterns):
        with at(f"{what}[{index}]"):
            glob(pattern)
    return patterns


def _groups(value: Any, what: str) -> tuple[Group, ...]:
    groups = values.list_of(value, Group, what)
    if len(values.names([group.name for group in groups], what, MAX_RULES)) < len(groups):
        raise InputError(f"{what} names a group twice")
    return groups


def _soft_rules(value: Any, what: str) -> tuple[str, ...]:
    rules = values.names(value, what)
    for index, rule in enumerate(rules):
        if rule not in MAY_BE_SOFT:
            known = ", ".join(MAY_BE_SOFT)
            raise InputError(f"{what}[{index}] must be one of {known}, not {values.shown(rule)}")
    return rules


Size = Annotated[Mapping[str, float], _size]
HostIds = Annotated[Collection[str], partial(values.names, most=MAX_HOSTS)]
RequiredLabels = Annotated[Mapping[str, str | Collection[str]], _required_labels]
Requirement = Annotated[str, partial(_expression, expressions.requirement)]
Rank = Annotated[str, partial(_expression, expressions.rank)]
OnLost = Annotated[Literal["forget", "restart"], fields.either("forget", "restart")]
Patterns = Annotated[Collection[str], _patterns]


@attrs.frozen(field_transformer=fields.checked("VM {self.id}"))
class VM:
    """A VM as you describe it: its ID, its size, and the rules for where it may run.

    Only `id` and `resources` are required, and the other fields are keyword-only. An invalid field
    raises `InputError`.
    """

    id: Annotated[str, Label("a VM's id")]
    """Its name, which is unique among the controller's VMs."""
    resources: Size = attrs.field(hash=False)
    """Its size, by resource name. By convention, `cpu` is in cores and `memory` in MiB."""
    priority: int = attrs.field(default=0, kw_only=True)
    """A VM with a higher priority is placed first, and its actions are sent first."""
    cluster: str | None = attrs.field(default=None, kw_only=True)
    """The only cluster that it may run in. None allows any."""
    pin: str | None = attrs.field(default=None, kw_only=True)
    """The only host that it may run on."""
    hosts: HostIds | None = attrs.field(default=None, kw_only=True)
    """The only hosts that it may run on. None allows any."""
    prefers: Annotated[Collection[str], _ranked_hosts] = attrs.field(default=(), kw_only=True)
    """The hosts that it would rather run on, best first. Any other host comes last."""
    requires: RequiredLabels | None = attrs.field(default=None, kw_only=True, hash=False)
    """The labels that its host must have, each with one value or a list of allowed values."""
    requirement: Requirement | None = attrs.field(default=None, kw_only=True)
    """An expression that its host must satisfy."""
    rank: Rank | None = attrs.field(default=None, kw_only=True)
    """An expression that scores hosts. The highest is preferred, and the policy breaks ties."""
    beside: Collection[str] = attrs.field(default=(), kw_only=True)
    """The IDs of VMs whose host it must share."""
    conflicts: Patterns = attrs.field(default=(), kw_only=True)
    """Glob patterns for the IDs of VMs that must not share its host."""
    replaces: Patterns = attrs.field(default=(), kw_only=True)
    """Glob patterns for the IDs of VMs that are moved off its host to make way for it."""
    groups: Annotated[Collection[Group], _groups] = attrs.field(default=(), kw_only=True)
    """The affinity and anti-affinity groups that it belongs to."""
    soft: Annotated[Collection[str], _soft_rules] = attrs.field(default=(), kw_only=True)
    """The rules that are only preferences, and are dropped when no host satisfies them.

    They can be "pin", "hosts", "requires", "requirement", "beside" and "conflicts".
    """
    cells: CellCount | None = attrs.field(default=None, kw_only=True)
    """The number of NUMA cells that it is split over evenly. None leaves it unbound."""
    image: str | None = attrs.field(default=None, kw_only=True)
    """The name of the image that it boots from. Placement counts the time to download it."""
    movable: bool = attrs.field(default=True, kw_only=True)
    """False keeps vmplan from planning any migration for it."""
    application: str | None = attrs.field(default=None, kw_only=True)
    """The ID of the application that owns it, whose queue and quotas it counts against."""
    task_group: str | None = attrs.field(default=None, kw_only=True)
    """The task group that it belongs to, in its application's gang."""
    preempts: bool = attrs.field(default=True, kw_only=True)
    """Whether other VMs may be preempted for it, where its queue allows that."""
    preemptible: bool = attrs.field(default=True, kw_only=True)
    """False means that it is preempted only as a last resort."""
    deadline: PositiveFloat | None = attrs.field(default=None, kw_only=True)
    """Seconds after its request at which it is dropped, unless its deploy has been sent."""
    ttl: PositiveFloat | None = attrs.field(default=None, kw_only=True)
    """Seconds after it first runs at which it is released."""
    on_lost: OnLost | None = attrs.field(default=None, kw_only=True)
    """What to do if its host is fenced, or it vanishes or crashes: "restart" or "forget".

    With None, it restarts only after the loss of its host.
    """
    data: Json = attrs.field(default=None, kw_only=True, repr=False, hash=False)
    """Any JSON, up to 1 MiB.

    A driver gets it as `action.spec.data`. It is never shown or logged.
    """

    def __attrs_post_init__(self) -> None:
        if self.task_group is not None and self.application is None:
            raise InputError(f"VM {self.id}: it has a task_group but no application")
        for leader in self.beside:
            with at(f"VM {self.id}"):
                self._check_beside(leader)

    def _check_beside(self, leader: str) -> None:
        if leader == self.id:
            raise InputError("beside names the VM itself")
        for key, patterns in ("conflicts", self.conflicts), ("replaces", self.replaces):
            for index, pattern in enumerate(patterns):
                if glob(pattern).matches(leader):
                    raise InputError(f"it is beside {leader}, which {key}[{index}] matches")

    def __repr__(self) -> str:
        given = {"priority": self.priority or None, "cluster": self.cluster, **options_of(self)}
        rest = "".join(f", {key}={value!r}" for key, value in given.items() if value is not None)
        return f"VM({self.id!r}, {self.resources!r}{rest})"


_OPTIONS = {
    field.name: field.default
    for field in attrs.fields(VM)
    if field.name not in ("id", "resources", "priority", "cluster", "data")
}
_options = operator.attrgetter(*_OPTIONS)
_DEFAULTS = tuple(_OPTIONS.values())


def options_of(vm: VM) -> dict[str, Any]:
    """The fields that have no column of their own in the database, and are not at their default."""
    if (given := _options(vm)) == _DEFAULTS:
        return {}
    return {key: v for key, v in zip(_OPTIONS, given, strict=True) if v != _OPTIONS[key]}
