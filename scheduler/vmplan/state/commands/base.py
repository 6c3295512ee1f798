"""What every command is: checked arguments, a size, and one method that changes the state."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import attrs

from vmplan.state.persistence.codec import decode, encode
from vmplan.state.state import State
from vmplan.values import some

R = TypeVar("R")

Answer = dict[str, Any]
"""The console's JSON: `message` for the operator, and `ok`, which is false if not all was done."""
_NAMED = 10
_LINES = 20


@attrs.frozen
class Command(abc.ABC, Generic[R]):
    """One change of state. Each subclass is a frozen attrs class that validates its arguments."""

    @abc.abstractmethod
    def run(self, state: State, now: float) -> R:
        """Make the change. A command that raises `InputError` has changed nothing."""

    def size(self, state: State) -> int:
        """About how many VMs, hosts or actions `run` touches. Large batches run on a thread.

        By default, the entries in the command's lists. Override this if `run` reaches further.
        """
        arguments = attrs.astuple(self, recurse=False)
        return sum(len(each) for each in arguments if isinstance(each, (tuple, dict))) or 1


class ConsoleCommand(Command[R]):
    """A command that the console can send to the owner, through the commands table.

    `kind` and the names of the fields are stored, and other versions of vmplan read them, so they
    never change. A field is left out while it has its default, so a new field needs a default.
    """

    kind: ClassVar[str]
    needs_controller: ClassVar[bool] = True
    by_kind: ClassVar[dict[str, type["ConsoleCommand[Any]"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            # attrs makes each class twice, under one name.
            if (other := cls.by_kind.get(cls.kind, cls)).__name__ != cls.__name__:
                raise TypeError(f"{cls.__name__} has the same kind as {other.__name__}")
            ConsoleCommand.by_kind[cls.kind] = cls

    def to_arguments(self) -> dict[str, Any]:
        """The JSON object that is stored with `kind`."""
        arguments = encode(self)
        for field in attrs.fields(type(self)):
            if getattr(self, field.name) == field.default:
                arguments.pop(field.name, None)
        return arguments

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return decode(arguments, cls)

    def check_names(self, state: State) -> None:
        """Refuse a name that an operator cannot have meant. Only the console's are checked.

        Mostly that is an unknown name, which `run` would skip. From an operator it is a typing
        mistake. From a program it is a harmless repeat.
        """

    def harm(self, state: State) -> str:
        """Describe what `run` would destroy or interrupt, for the operator. Empty if nothing.

        It changes nothing, and skips unknown names.
        """
        return ""

    def highest_ids(self) -> tuple[int, int]:
        """The highest action ID and the highest plan ID that the command names; zero for none."""
        return 0, 0

    @abc.abstractmethod
    def answer(self, state: State, result: R) -> Answer:
        """Tell the operator what `run` has just returned."""


def done(message: str, **details: object) -> Answer:
    return {"ok": True, "message": message, **details}


def not_done(message: str) -> Answer:
    return {"ok": False, "message": message}


def clause(names: Iterable[str], of_one: str, of_many: str) -> str:
    """Names followed by a singular or plural predicate: "web and db are off".

    Empty for no names.
    """
    match list(dict.fromkeys(names)):
        case []:
            return ""
        case [only]:
            return f"{only} {of_one}"
        case [*first, last] if len(first) < _NAMED:
            return f"{', '.join(first)} and {last} {of_many}"
        case many:
            return f"{some(many, _NAMED)} {of_many}"


def sentence(*clauses: str) -> str:
    return "; ".join(filter(None, clauses))


def lines(texts: Sequence[str], indent: str = "") -> str:
    """Join the lines of a message, cut off with "and N more"."""
    more = [f"and {len(texts) - _LINES:,} more"] if len(texts) > _LINES else []
    return "\n".join(indent + text for text in [*texts[:_LINES], *more])
