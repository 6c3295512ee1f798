"""Describes what a new description changes in a known host, and the effect on its VMs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from vmplan.cluster.host import Host, HostBook
from vmplan.cluster.resources import SCALE, in_units, shape_of
from vmplan.state.commands.base import sentence
from vmplan.state.state import State
from vmplan.values import counted, some

_MOST_CHANGES = 8
_MOST_HARMS = 5
_PREFIXES = {"resources": "", "labels": "label "}


def differences(pairs: Iterable[tuple[Host, Host]]) -> list[str]:
    """A line for each set of hosts with the same changes, from (old, new) descriptions."""
    alike = defaultdict(list)
    for old, new in pairs:
        alike[tuple(_changes(old, new))].append(new.id)
    return [f"{some(hosts)}: {_first(changes, _MOST_CHANGES)}" for changes, hosts in alike.items()]


def harm_to_vms(state: State, hosts: Iterable[Host]) -> str:
    """What the VMs of known hosts lose by new descriptions. Empty if nothing."""
    books = state.inventory.hosts
    harms = []
    for host in {host.id: host for host in hosts}.values():
        book = books.get(host.id)
        if book and book.vms and book.host != host and (losses := [*_losses(state, book, host)]):
            said = some(losses, _MOST_CHANGES)
            harms.append(f"{host.id}, with {counted(book.vms, 'VM')}, {said}")
    if (more := len(harms) - _MOST_HARMS) > 0:
        harms[_MOST_HARMS:] = [f"the VMs of {counted(more, 'more host')} are affected too"]
    return sentence(*harms)


def _first(texts: tuple[str, ...], most: int) -> str:
    return sentence(*texts[:most], f"and {len(texts) - most:,} more" if len(texts) > most else "")


def _changes(old: Host, new: Host) -> Iterator[str]:
    for field in attrs.fields_dict(Host):
        was, now = getattr(old, field), getattr(new, field)
        if was == now:
            continue
        if field == "images":
            yield f"images {_gained_and_lost(set(was), set(now)) or 'in another order'}"
        elif not isinstance(was, Mapping):
            yield f"{field} {_shown(field, was)} -> {_shown(field, now)}"
        else:
            changed = [key for key in {**was, **now} if was.get(key) != now.get(key)]
            for key in changed:
                resource = key if field in ("resources", "occupied") else ""
                ends = (_shown(resource, each.get(key)) for each in (was, now))
                yield f"{_PREFIXES.get(field, f'{field} ')}{key} {' -> '.join(ends)}"


def _gained_and_lost(old: set[str], new: set[str]) -> str:
    gained, lost = sorted(new - old), sorted(old - new)
    return some([*(f"-{name}" for name in lost), *(f"+{name}" for name in gained)])


def _shown(name: str, value: Any) -> str:
    """The value of a field, or the amount of a resource."""
    if isinstance(value, str):
        return value or "''"
    if isinstance(value, int | float):
        return in_units(name, round(value * SCALE))
    if isinstance(value, Mapping):  # A NUMA cell.
        return " and ".join(f"{_shown(key, amount)} {key}" for key, amount in value.items())
    return f"[{some(_shown(name, each) for each in value)}]" if value else "none"


def _losses(state: State, book: HostBook, new: Host) -> Iterator[str]:
    old = book.host
    if new.cluster != old.cluster:
        yield f"moves from cluster {old.cluster} to {new.cluster}"
    promised = {name: n * new.overcommit.get(name, 1) for name, n in new.resources.items()}
    capacity = dict(shape_of(promised))
    for name, had in book.capacity.items():
        left, used = capacity.get(name, 0), book.allocated[name] + book.claimed[name]
        if left < min(had, used):
            kept = f"keeps only {in_units(name, left)}" if left else "loses its"
            yield f"{kept} {name} ({in_units(name, used)} in use)"
    for key, value in old.labels.items():
        if new.labels.get(key) != value:
            for vm in (state.inventory.vms[vm].vm for vm in book.residents):
                wanted = () if "requires" in vm.soft else (vm.requires or {}).get(key, ())
                if value in wanted and new.labels.get(key) not in tuple(wanted):
                    yield f"loses the label {key}={value} (required by {vm.id})"
                    break
