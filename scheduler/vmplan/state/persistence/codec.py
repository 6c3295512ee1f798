"""Attrs objects as the JSON that the database holds, and back.

Each class checks its own fields, so decoding only builds the nested objects. Users' files, which
are read more leniently, go through `vmplan.formats.structure`.
"""

import typing
from collections.abc import Collection
from enum import Enum
from typing import Any, TypeVar

import attrs
import cattrs
from cattrs.cols import list_structure_factory

from vmplan.cluster.facts import Facts
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.action import Action

T = TypeVar("T")


def encode(value: attrs.AttrsInstance) -> dict[str, Any]:
    """A field that the repr hides is left out unless set: an older owner knows no `data`."""
    return attrs.asdict(
        value, filter=lambda field, cell: bool(field.repr) or (field.init and cell != field.default)
    )


def decode(data: object, kind: type[T]) -> T:
    """Raises `InputError`, which gives the cause and the path, such as `vms[2].groups[0]`."""
    try:
        return _converter.structure(data, kind)
    except cattrs.BaseValidationError as error:
        # A field of a newer version may be the reason for the other faults, so it is told first.
        faults = error.subgroup(cattrs.ForbiddenExtraKeysError) or error
        first, *_ = cattrs.transform_error(faults, "", _cause)
        cause, _, path = first.rpartition(" @ ")
        raise InputError(f"{path.lstrip('.')}: {cause}" if path else cause) from None


def _cause(error: BaseException, kind: object) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        return f"this version knows no field {min(error.extra_fields)!r}"
    return "it is missing" if isinstance(error, KeyError) else str(error)


def _unchanged(value: object, kind: object) -> Any:
    return value


def _is_collection(kind: Any) -> bool:
    return getattr(kind, "__origin__", None) is Collection


def _is_plain(kind: Any) -> bool:
    """Whether a type has no attrs class in it."""
    return not attrs.has(kind) and all(map(_is_plain, typing.get_args(kind)))


attrs.resolve_types(Action, localns={"VM": VM, "Facts": Facts})
_converter = cattrs.Converter(forbid_extra_keys=True)
_converter.register_structure_hook_factory(
    _is_collection, lambda kind: list_structure_factory(kind, _converter)
)
_converter.register_structure_hook_func(_is_plain, _unchanged)
# cattrs's own hooks for these take precedence, and would turn 1.5 into 1, or None into "None".
for _scalar in str, int, float, Enum:
    _converter.register_structure_hook(_scalar, _unchanged)
