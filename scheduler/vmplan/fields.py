"""Checks for the fields of attrs classes, taken from each field's annotation.

    @attrs.frozen(field_transformer=fields.checked("VM {self.id}"))
    class VM:
        id: Annotated[str, Label("a VM's id")]
        pin: str | None = None
        rank: Annotated[str, _rank] | None = None

A plain type gets its usual check from `vmplan.values`, and `Annotated` names another. Each check
becomes the field's attrs converter. They are not written as `converter=`, because type checkers
would then take the constructor's signature from the converters, which accept anything.
"""

import typing
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any

import attrs

from vmplan import values
from vmplan.errors import InputError

Check = Callable[[Any, str], Any]
"""Takes a value and its name for messages. Returns the value to keep, or raises `InputError`."""
Transformer = Callable[[type, list["attrs.Attribute[Any]"]], list["attrs.Attribute[Any]"]]

MAX_ENTRIES = 1_000
"""The limit of a `Collection[str]` field."""

PositiveInt = Annotated[int, partial(values.integer, least=1)]
NonNegativeInt = Annotated[int, partial(values.integer, least=0)]
PositiveFloat = Annotated[float, partial(values.number, positive=True)]
Json = Annotated[Any, values.json_data]
Remark = Annotated[str, lambda text, what: values.remark(values.instance(text, str, what))]

_USUAL: dict[object, Check] = {
    str: values.name,
    int: values.integer,
    float: values.number,
    Collection[str]: partial(values.names, most=MAX_ENTRIES),
}


class Label(str):
    """What messages call a field, in place of the subject and the field's name."""


def one_of(*words: str) -> Check:
    """A check for one of these words, in any letter case."""
    return partial(_word, words, f"one of {', '.join(words)}")


def either(first: str, second: str) -> Check:
    return partial(_word, (first, second), f"{first} or {second}")


def _word(words: Collection[str], choices: str, value: object, what: str) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word not in words:
        raise InputError(f"{what} must be {choices}, not {values.shown(value)}")
    return word


def checked(subject: str = "") -> Transformer:
    """An attrs `field_transformer` that gives every field its check.

    `subject` begins each message. It may refer to the leading fields that have a `Label`.
    """
    return lambda _, fields: [_with_check(field, subject) for field in fields]


def without_none(annotation: Any) -> Any:
    """`X` for `X | None`. Any other annotation is returned as it is."""
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        members = [member for member in typing.get_args(annotation) if member is not NoneType]
        if len(members) == 1:
            return members[0]
    return annotation


def _with_check(field: "attrs.Attribute[Any]", subject: str) -> "attrs.Attribute[Any]":
    if field.converter is not None:
        return field
    check, default = _check_for(field.type), field.default
    labels = [note for note in _notes(field.type) if isinstance(note, Label)]
    what = labels[0] if labels else field.name

    def convert(value: object, instance: object) -> object:
        if value is default:  # Most fields are, and making a VM is on a hot path.
            return value
        try:
            return check(value, what)
        except InputError as error:
            if labels or not subject:
                raise
            raise InputError(f"{subject.format(self=instance)}: {error}") from None

    # cattrs and `help` are shown the type without its checks.
    convert.__annotations__["value"] = field.type
    plain = convert.__annotations__["value"] = typing.get_type_hints(convert)["value"]
    return field.evolve(type=plain, converter=attrs.Converter(convert, takes_self=True))


def _notes(annotation: object) -> tuple[Any, ...]:
    return getattr(annotation, "__metadata__", ())


def _check_for(annotation: Any) -> Check:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return next(filter(callable, _notes(annotation)), None) or _check_for(arguments[0])
    if annotation in _USUAL:
        return _USUAL[annotation]
    if (present := without_none(annotation)) is not annotation:
        check = _check_for(present)
        return lambda value, what: None if value is None else check(value, what)
    if origin is Mapping:
        check = _check_for(arguments[1])
        return lambda value, what: values.mapping(value, what, check)
    if origin is Collection:
        return lambda value, what: values.list_of(value, arguments[0], what)
    if annotation is bool or attrs.has(annotation):
        return lambda value, what: values.instance(value, annotation, what)
    raise TypeError(f"{annotation} has no usual check; give it one with Annotated")
