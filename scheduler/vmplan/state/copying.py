"""A copy of the whole state, which answers queries while a large batch changes the original.

Records are immutable, so the copy shares them and costs only the containers that hold them.
`copy.deepcopy` would copy every record too, and take twenty times as long.
"""

import enum
import functools
import gc
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from vmplan.collector import untrack
from vmplan.state.state import State

_CONTAINERS = dict, list, set, deque


def prepare_copy(state: State) -> Callable[[], State]:
    """Returns a function that makes the copy. It may run on a thread, beside queries.

    Queries fill three caches, which are therefore copied here, before the thread starts.
    """
    columns, affinity = state.inventory.columns(), state.inventory.affinity
    copier = _Copier(
        {
            id(columns): columns.copy(),
            id(affinity): affinity.copy(),
            id(state.watch): state.watch.copy(),
            # The embedder's code is not ours to copy, and no query reads the cycles' own caches.
            **{id(each): each for each in (state.planner, state.roster, state.refusals)},
        }
    )
    return functools.partial(copier.copy, state)


def discard_copy(copy: State) -> None:
    """Break a copy's reference cycles. Freeing it would otherwise lengthen a garbage collection."""
    vars(copy.inventory).clear()
    vars(copy).clear()


@functools.cache
def _is_shared(kind: type) -> bool:
    """Whether instances are immutable, or are neither containers nor of vmplan's own classes.

    That includes numpy's arrays, which the state holds only in the caches that are copied apart.
    """
    if issubclass(kind, _CONTAINERS) or kind in (tuple, types.MethodType):
        return False
    frozen = attrs.has(kind) and kind.__setattr__ is not object.__setattr__
    ours = kind.__module__.startswith("vmplan.")
    return frozen or issubclass(kind, (tuple, enum.Enum)) or not ours


@functools.cache
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(name for name in getattr(kind, "__slots__", ()) if name != "__weakref__")


def _all_shared(items: Iterable[object]) -> bool:
    return all(map(_is_shared, set(map(type, items))))


class _Copier:
    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        """By the original's identity, so that what two objects share, their copies share too."""

    def copy(self, value: Any) -> Any:
        kind: type = type(value)
        if kind is tuple:  # The collector stops tracking a tuple of plain values.
            return tuple(map(self.copy, value)) if gc.is_tracked(value) else value
        if _is_shared(kind):
            return value
        if (known := self._copies.get(id(value))) is not None:
            return known
        if kind is types.MethodType:
            return types.MethodType(value.__func__, self.copy(value.__self__))
        made = self._container(value) if isinstance(value, _CONTAINERS) else self._object(value)
        if not gc.is_tracked(value):
            untrack(made)
        return made

    def _container(self, value: Any) -> Any:
        if type(value) is Counter:  # Its own `copy` is slow, and each host has several.
            made: Any = Counter.__new__(Counter)
            dict.update(made, value)
        else:
            made = value.copy()
        self._copies[id(value)] = made
        if not (gc.is_tracked(value) and made):  # Then it holds only plain values.
            return made
        if _all_shared(made) and (not isinstance(made, dict) or _all_shared(made.values())):
            return untrack(made)
        if isinstance(made, dict):
            items = list(made.items())
            made.clear()
            for key, item in items:
                made[self.copy(key)] = self.copy(item)
        else:
            members = list(map(self.copy, made))
            made.clear()
            (made.update if isinstance(made, set) else made.extend)(members)
        return made

    def _object(self, value: Any) -> Any:
        kind: type = type(value)
        made: Any = object.__new__(kind)
        self._copies[id(value)] = made
        for name in _slots(kind) or list(vars(value)):
            setattr(made, name, self.copy(getattr(value, name)))
        return made
