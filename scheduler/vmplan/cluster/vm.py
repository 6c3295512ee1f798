"""A VM as users describe it. A `VM` that exists has well-formed rules."""

import operator
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.cluster.resources import checked
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.globs import glob
from vmplan.errors import InputError, at

MAX_RULES = 1_000
"""Entries in each of a VM's lists but `hosts`."""
MAX_HOSTS = 100_000
MAY_BE_SOFT = ("pin", "hosts", "requires", "requirement", "beside", "conflicts")


@attrs.frozen
class VM:
    id: str
    resources: Mapping[str, float] = attrs.field(hash=False)
    priority: int = attrs.field(default=0, kw_only=True)
    """Higher is placed, and sent, first."""
    cluster: str | None = attrs.field(default=None, kw_only=True)
    """The only cluster that it may run in; None is any."""
    pin: str | None = attrs.field(default=None, kw_only=True)
    """The only host that it may run on."""
    hosts: Collection[str] | None = attrs.field(default=None, kw_only=True)
    """The only hosts that it may run on; None is any."""
    requires: Mapping[str, str | Collection[str]] | None = attrs.field(
        default=None, kw_only=True, hash=False
    )
    """Labels that its host must have, each with one value or with alternatives."""
    requirement: str | None = attrs.field(default=None, kw_only=True)
    """An expression that its host must satisfy."""
    rank: str | None = attrs.field(default=None, kw_only=True)
    """An expression by which it prefers hosts, highest first. The policy breaks ties."""
    beside: Collection[str] = attrs.field(default=(), kw_only=True)
    """VMs whose host it must share."""
    conflicts: Collection[str] = attrs.field(default=(), kw_only=True)
    """Patterns of VMs that never share its host."""
    replaces: Collection[str] = attrs.field(default=(), kw_only=True)
    """Patterns of VMs that must move off the host that it is given."""
    groups: Collection[Group] = attrs.field(default=(), kw_only=True)
    soft: Collection[str] = attrs.field(default=(), kw_only=True)
    """Those of its rules that yield when no host satisfies them, by their fields' names."""
    image: str | None = attrs.field(default=None, kw_only=True)
    movable: bool = attrs.field(default=True, kw_only=True)
    """Whether a planner may migrate it."""
    application: str | None = attrs.field(default=None, kw_only=True)
    task_group: str | None = attrs.field(default=None, kw_only=True)
    """The part of its application's gang whose placeholder it takes."""
    preempts: bool = attrs.field(default=True, kw_only=True)
    """Whether others may be preempted for it, where its queue allows that."""
    preemptible: bool = attrs.field(default=True, kw_only=True)
    """False makes it the last resort of a preemption."""
    data: Any = attrs.field(default=None, kw_only=True, repr=False, hash=False)
    """Any JSON, which a driver gets in `action.spec`. It is stored, and never shown."""

    def __attrs_post_init__(self) -> None:
        values.name(self.id, "a VM's id")
        try:
            priority = values.integer(self.priority, "priority")
            if self.cluster is not None:
                values.name(self.cluster, "cluster")
            resources = checked(self.resources)
            if not any(resources.values()):
                raise InputError("it asks for no resources")
            if self.data is not None:
                object.__setattr__(self, "data", values.json_data(self.data, "data"))
            if not all(map(operator.is_, _options(self), _DEFAULTS)):
                for key, value in _checked_options(self).items():
                    object.__setattr__(self, key, value)
                _refuse_contradictions(self)
        except InputError as error:
            raise InputError(f"VM {self.id}: {error}") from None
        object.__setattr__(self, "priority", priority)
        object.__setattr__(self, "resources", resources)

    def __repr__(self) -> str:
        given = {"priority": self.priority or None, "cluster": self.cluster, **options_of(self)}
        rest = "".join(f", {key}={value!r}" for key, value in given.items() if value is not None)
        return f"VM({self.id!r}, {self.resources!r}{rest})"


_OPTIONS = MappingProxyType({field.name: field.default for field in attrs.fields(VM)[4:-1]})
_options = operator.attrgetter(*_OPTIONS)
_DEFAULTS = tuple(_OPTIONS.values())


def options_of(vm: VM) -> dict[str, Any]:
    """Its fields from `pin` on, but for `data`, that are not at their default."""
    if (given := _options(vm)) == _DEFAULTS:
        return {}
    return {key: v for key, v in zip(_OPTIONS, given, strict=True) if v != _OPTIONS[key]}


def bound_to_hosts(vm: VM) -> bool:
    """Whether it has a rule about hosts. The census knows who has rules about other VMs."""
    return bool(vm.pin or vm.requires or vm.requirement) or vm.hosts is not None


def unruled(vm: VM) -> bool:
    """Whether it says nothing of where it may be, and belongs to no application."""
    ties = vm.groups or vm.conflicts or vm.beside or vm.replaces
    return not (ties or vm.cluster or vm.application or bound_to_hosts(vm))


def _alternatives(value: Any, what: str) -> tuple[str, ...]:
    found = values.names([value] if isinstance(value, str) else value, what, MAX_RULES)
    if not found:
        raise InputError(f"{what} names no value")
    return found


def _checked_options(vm: VM) -> dict[str, object]:
    found: dict[str, object] = {}
    for key in "pin", "image", "application", "task_group":
        if (text := getattr(vm, key)) is not None:
            values.name(text, key)
    for key in "movable", "preempts", "preemptible":
        values.instance(getattr(vm, key), bool, key)
    if vm.hosts is not None:
        found["hosts"] = values.names(vm.hosts, "hosts", MAX_HOSTS)
    if vm.requires is not None:
        found["requires"] = values.mapping(vm.requires, "requires", _alternatives) or None
    for key, parse in ("requirement", expressions.requirement), ("rank", expressions.rank):
        if (text := getattr(vm, key)) is not None:
            with at(key):
                parse(values.instance(text, str, "it"))
    found["beside"] = values.names(vm.beside, "beside", MAX_RULES)
    for key in "conflicts", "replaces":
        found[key] = patterns = values.names(getattr(vm, key), key, MAX_RULES)
        for index, pattern in enumerate(patterns):
            with at(f"{key}[{index}]"):
                glob(pattern)
    found["groups"] = groups = values.list_of(vm.groups, Group, "groups")
    if len(values.names([group.name for group in groups], "groups", MAX_RULES)) < len(groups):
        raise InputError("groups names a group twice")
    found["soft"] = soft = values.names(vm.soft, "soft")
    for index, rule in enumerate(soft):
        if rule not in MAY_BE_SOFT:
            known = ", ".join(MAY_BE_SOFT)
            raise InputError(f"soft[{index}] must be one of {known}, not {values.shown(rule)}")
    return found


def _refuse_contradictions(vm: VM) -> None:
    if vm.task_group is not None and vm.application is None:
        raise InputError("it has a task_group but no application")
    for leader in vm.beside:
        if leader == vm.id:
            raise InputError("beside names the VM itself")
        for key, patterns in ("conflicts", vm.conflicts), ("replaces", vm.replaces):
            for index, pattern in enumerate(patterns):
                if glob(pattern).matches(leader):
                    raise InputError(f"it is beside {leader}, which {key}[{index}] matches")
