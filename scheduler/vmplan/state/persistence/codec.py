"""Attrs objects as the JSON that the database holds, and back.

Each class checks its own fields, so decoding only calls the constructors, innermost first. Users'
files are read more leniently, with cattrs, which is too slow to import for every console command.
"""

import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.fields import without_none

T = TypeVar("T")


def encode(value: attrs.AttrsInstance) -> dict[str, Any]:
    """An object as JSON data. Unset optional and hidden fields are left out, for older owners."""

    def wanted(field: "attrs.Attribute[Any]", cell: object) -> bool:
        if field.repr and field.default is not None:
            return True
        return field.init and cell != field.default

    return attrs.asdict(value, filter=wanted)


def decode(data: Any, kind: Callable[..., T], path: str = "") -> T:
    """Make an object from JSON data. An `InputError` gives a path such as `vms[2].groups[0]`."""
    known, required, nested = _layout(kind)
    if not isinstance(data, dict):
        raise _error(path, f"it must be an object, not {values.shown(data)}")
    # Report an unknown field first: it may be from a newer version, and explain other errors.
    if not known.issuperset(data):
        raise _error(path, f"this version knows no field {min(data.keys() - known)!r}")
    for name in required:
        if name not in data:
            raise _error(f"{path}.{name}", "it is missing")
    for name, (inner, is_list) in nested.items():
        value = data.get(name)
        if is_list and value and isinstance(value, (list, tuple)):
            items = [decode(item, inner, f"{path}.{name}[{i}]") for i, item in enumerate(value)]
            data = {**data, name: items}
        elif not is_list and value is not None:
            data = {**data, name: decode(value, inner, f"{path}.{name}")}
    try:
        return kind(**data)
    except (ValueError, TypeError) as error:
        raise _error(path, error) from None


@functools.cache
def _layout(kind: Any) -> tuple[set[str], list[str], dict[str, tuple[type, bool]]]:
    """A class's fields: all, the required ones, and those that hold an object or a list of them."""
    fields = [field for field in attrs.fields(kind) if field.init]
    nested = {}
    for field in fields:
        held = without_none(field.type)
        inner, *_ = typing.get_args(held) or [held]
        if attrs.has(inner):
            nested[field.name] = inner, inner is not held
    required = [field.name for field in fields if field.default is attrs.NOTHING]
    return {field.name for field in fields}, required, nested


def _error(path: str, cause: object) -> InputError:
    return InputError(f"{path.lstrip('.')}: {cause}" if path else str(cause))
