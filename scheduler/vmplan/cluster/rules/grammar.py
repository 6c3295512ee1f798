"""The grammar of OpenNebula's requirement and rank expressions: from text to postfix steps.

Any text gives steps or an `InputError` with a position. Nothing here recurses.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import attrs

from vmplan.cluster.rules.globs import wildcard
from vmplan.errors import InputError, at
from vmplan.values import shown

T = TypeVar("T")

MAX_LENGTH = 65_536
MAX_NESTING = 32

NOT = "not"
NEGATE = "negate"

# Precedence; operators of equal rank go from left to right. These are OpenNebula's, odd as
# they are: `&` binds no tighter than `|`, and a sign no tighter than a subtraction.
_LOGIC = {"&": 1, "|": 1}
_ARITHMETIC = {"+": 1, "-": 1, "*": 2, "/": 2}
_PRECEDENCE = {"(": 0, NOT: 1, NEGATE: 1, **_LOGIC, **_ARITHMETIC}

_EQUALITIES = ("=", "!=", "@>")
_ORDERINGS = ("<", ">", "<=", ">=")

# OpenNebula skips single quotes, so they work around one word or number and nowhere else.
_TOKEN = re.compile(
    r"""(?x)
      (?P<quote> '? )
      (?: (?P<word> [A-Za-z][A-Za-z0-9_]*+ ) | (?P<number> -?[0-9]++ (?: \.[0-9]++ )? ) )
      (?P=quote)
    | " (?P<quoted> [^"]*+ ) "
    | (?P<symbol> !\s*+= | @\s*+> | [<>]= | [-+*/()!&|=<>] )
    | (?P<invalid> \S )
    """
)


@attrs.frozen
class Comparison:
    """Compares an attribute with a number, or with a pattern if `matches` is set."""

    name: str
    operator: str
    negated: bool
    """Whether the comparison is under an odd number of `!`."""
    text: str
    number: float = 0.0
    whole: bool = False
    """Whether the number was written as an integer."""
    matches: Callable[[str], bool] | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen
class Variable:
    """An attribute's value in a rank."""

    name: str


class _Token(NamedTuple):
    kind: str  # "word", "quoted", "number", "end", or the symbol itself
    text: str
    position: int

    def instead_of(self, wanted: str) -> InputError:
        found = "the end" if self.kind == "end" else shown(self.text)
        return InputError(f"expected {wanted} at position {self.position}, not {found}")


def read_requirement(text: str) -> tuple[Comparison | str, ...]:
    """A requirement's comparisons and operators in postfix order; none for a blank text."""
    return _postfix(_tokens(text), _comparison, _LOGIC, {"!": NOT})


def read_rank(text: str) -> tuple[Variable | float | str, ...]:
    """A rank's operands and operators in postfix order; none for a blank text."""
    return _postfix(_with_subtractions(_tokens(text)), _operand, _ARITHMETIC, {"-": NEGATE})


def _tokens(text: str) -> Iterator[_Token]:
    if len(text) > MAX_LENGTH:
        raise InputError(f"it is {len(text)} characters long; the limit is {MAX_LENGTH}")
    for match in _TOKEN.finditer(text):
        kind, position = str(match.lastgroup), match.start() + 1
        found = match[kind]
        if kind == "symbol":
            kind = found = "".join(found.split())
        elif kind == "invalid" and found == '"':
            raise InputError(f'the " at position {position} is never closed')
        elif kind == "invalid":
            raise InputError(
                f"the {shown(found)} at position {position} can stand only inside double quotes"
            )
        yield _Token(kind, found, position)
    yield _Token("end", "", len(text) + 1)


def _with_subtractions(tokens: Iterator[_Token]) -> Iterator[_Token]:
    """Read `A-1` as a subtraction, where the sign was taken for a part of the number."""
    previous = ""
    for token in tokens:
        signed = token.kind == "number" and token.text.startswith("-")
        if signed and previous in ("word", "quoted", "number", ")"):
            yield _Token("-", "-", token.position)
            yield _Token("number", token.text[1:], token.position + 1)
        else:
            yield token
        previous = token.kind


def _postfix(
    tokens: Iterator[_Token],
    operand: Callable[[_Token, Iterator[_Token], bool], T],
    infix: Mapping[str, int],
    prefix: Mapping[str, str],
) -> tuple[T | str, ...]:
    """The shunting-yard algorithm. `operand` parses one operand from the tokens."""
    steps: list[T | str] = []
    pending: list[str] = []
    opened: list[int] = []

    def flush(precedence: int) -> None:
        while pending and _PRECEDENCE[pending[-1]] >= precedence:
            steps.append(pending.pop())

    token = next(tokens)
    if token.kind == "end":
        return ()
    while True:
        while token.kind == "(" or token.kind in prefix:
            pending.append(prefix.get(token.kind, "("))
            if pending.count(pending[-1]) > MAX_NESTING:
                raise InputError(
                    f"the {token.kind} at position {token.position} is nested too deeply; "
                    f"the limit is {MAX_NESTING}"
                )
            if token.kind == "(":
                opened.append(token.position)
            token = next(tokens)
        steps.append(operand(token, tokens, pending.count(NOT) % 2 == 1))
        while (token := next(tokens)).kind == ")":
            if not opened:
                raise InputError(f"the ) at position {token.position} closes nothing")
            flush(1)
            pending.pop()
            opened.pop()
        if token.kind == "end":
            break
        if token.kind not in infix:
            raise token.instead_of(" or ".join(infix))
        flush(infix[token.kind])
        pending.append(token.kind)
        token = next(tokens)
    if opened:
        raise InputError(f"the ( at position {opened[-1]} is never closed")
    flush(1)
    return tuple(steps)


def _is_name(token: _Token) -> bool:
    return token.kind in ("word", "quoted") and bool(token.text)


def _comparison(first: _Token, tokens: Iterator[_Token], negated: bool) -> Comparison:
    if not _is_name(first):
        raise first.instead_of("an attribute")
    name = first.text.upper()
    operator = next(tokens)
    if operator.kind not in _EQUALITIES + _ORDERINGS:
        raise operator.instead_of("=, !=, <, >, <=, >= or @>")
    value = next(tokens)
    if value.kind == "number":
        return Comparison(
            name, operator.kind, negated, value.text, float(value.text), "." not in value.text
        )
    if operator.kind in _ORDERINGS:
        raise value.instead_of("a number")
    if value.kind not in ("word", "quoted"):
        raise value.instead_of("a number or a text")
    with at(f"the pattern at position {value.position}"):
        return Comparison(name, operator.kind, negated, value.text, matches=wildcard(value.text))


def _operand(token: _Token, _tokens: Iterator[_Token], _negated: bool) -> Variable | float:
    if token.kind == "number":
        return float(token.text)
    if not _is_name(token):
        raise token.instead_of("an attribute or a number")
    return Variable(token.text.upper())
