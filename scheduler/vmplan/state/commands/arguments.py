"""What a console command is given, and what it answers."""

from collections.abc import Callable
from typing import Any, TypeVar

from vmplan import values
from vmplan.errors import InputError
from vmplan.state.state import State

T = TypeVar("T")

Answer = dict[str, Any]
"""`message` for the operator, `ok` false if not all was done, and `error` for bad input."""


class Arguments(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise InputError(f"the command lacks its argument {key!r}")

    def id(self, key: str) -> int:
        return values.integer(self[key], key)

    def each(self, key: str, make: Callable[[Any], T]) -> list[T]:
        try:
            return [make(fields) for fields in self[key]]
        except (TypeError, AttributeError) as error:
            raise InputError(f"the command's {key} cannot be read: {error}") from None


Command = Callable[[State, float, Arguments], Answer]
