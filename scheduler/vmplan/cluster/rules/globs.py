"""Patterns on names: Go's `path.Match` in placement rules, C's `fnmatch` inside expressions.

A match never takes more steps than the length of the pattern times the length of the name.
"""

import functools
import re
from collections.abc import Callable, Sequence

import attrs

from vmplan.errors import InputError
from vmplan.values import MAX_NAME, shown

# Room for any name with every character escaped, and for some wildcards.
MAX_PATTERN = 4 * MAX_NAME
# Compiling a range visits each character in it.
MAX_RANGE = 1024

# A pattern is parsed into pieces. Each is a star, or a regular expression for one character.
_STAR = "*"
_NOTHING = "(?!)"
_SPECIAL = re.compile(r"[*?\[\\]")
_NAMED_CLASS = re.compile(r"\[:[a-z]{0,16}:\]")
_C_CLASS = re.compile(rf"(?s)\[ [!^]?+ \]?+ (?: {_NAMED_CLASS.pattern} | \\. | [^]] )*+ \]", re.X)
_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


@attrs.frozen
class Glob:
    """A pattern for whole names. Each match starts with `prefix`.

    A `literal` pattern has no wildcard, and its prefix is the one name that it matches.
    """

    text: str
    prefix: str
    literal: bool
    matches: Callable[[str], bool] = attrs.field(eq=False, repr=False)


def escape(name: str) -> str:
    """The pattern that matches this name alone."""
    return _SPECIAL.sub(r"\\\g<0>", name)


@functools.lru_cache(maxsize=16384)
def glob(text: str) -> Glob:
    """Parse a placement rule's pattern, in which `*` and `?` never match a slash."""
    try:
        return _glob(text)
    except InputError as error:
        raise InputError(f"{shown(text)} is not a valid pattern: {error}") from None


def _glob(text: str) -> Glob:
    _check_length(text)
    pieces: list[str] = []
    prefix, literal = "", True
    i = 0
    while i < len(text):
        if text[i] == "[":
            piece, i = _go_class(text, i)
            literal = False
        elif text[i] in "*?":
            piece, i = _STAR if text[i] == "*" else "[^/]", i + 1
            literal = False
        else:
            character, i = _character(text, i)
            piece = re.escape(character)
            if literal:
                prefix += character
        pieces.append(piece)
    matches = prefix.__eq__ if literal else _matcher(pieces, "[^/]")
    return Glob(text, prefix, literal, matches)


def _check_length(text: str) -> None:
    if len(text) > MAX_PATTERN:
        raise InputError(f"it is {len(text)} characters long; the limit is {MAX_PATTERN}")


def _character(text: str, i: int) -> tuple[str, int]:
    """The character at `i`, which may be escaped, and where the next one starts."""
    if text[i] != "\\":
        return text[i], i + 1
    if i + 1 == len(text):
        raise InputError(f"the \\ at position {i + 1} has nothing to escape")
    return text[i + 1], i + 2


def _go_class(text: str, start: int) -> tuple[str, int]:
    """Translate Go's `[...]` at `start`. Returns a regular expression, and where it ends."""

    def bound(i: int) -> tuple[str, int]:
        if i == len(text):
            raise InputError(f"the [ at position {start + 1} is never closed")
        if text[i] in "-]":
            raise InputError(
                f"expected a character at position {i + 1}; for a {text[i]} write \\{text[i]}"
            )
        return _character(text, i)

    negated = text.startswith("^", start + 1)
    members = ""
    i = start + (2 if negated else 1)
    while not (members and text.startswith("]", i)):
        low, end = bound(i)
        high, end = bound(end + 1) if text.startswith("-", end) else (low, end)
        if low > high:
            raise InputError(f"the range at position {i + 1} runs backwards")
        members += _range(low, high, i)
        i = end
    return _class(members, negated), i + 1


def wildcard(text: str) -> Callable[[str], bool]:
    """The test that `fnmatch` makes with no flags, where a slash is like any other character.

    No pattern is malformed: an unclosed `[` matches itself, and other nonsense matches nothing.
    Only a pattern that exceeds a size limit is refused.
    """
    if not _SPECIAL.search(text):
        return text.__eq__
    _check_length(text)
    pieces: list[str] = []
    i = 0
    while i < len(text):
        if _C_CLASS.match(text, i):
            piece, i = _c_class(text, i)
        elif text[i] in "*?":
            piece, i = _STAR if text[i] == "*" else ".", i + 1
        elif text[i:] == "\\":
            piece, i = _NOTHING, i + 1
        else:
            character, i = _character(text, i)
            piece = re.escape(character)
        pieces.append(piece)
    return _matcher(pieces, ".")


def _c_class(text: str, start: int) -> tuple[str, int]:
    """Translate `fnmatch`'s `[...]` at `start`, which is known to be closed."""
    negated = text.startswith(("!", "^"), start + 1)
    members = ""
    i = first = start + (2 if negated else 1)
    while text[i] != "]" or i == first:
        if named := _NAMED_CLASS.match(text, i):
            if (kind := named[0][2:-2]) not in _NAMED_CLASSES:
                return _NOTHING, len(text)
            members += _NAMED_CLASSES[kind]
            i = named.end()
            continue
        low, end = _character(text, i)
        ranged = text[end] == "-" and text[end + 1] != "]"
        high, end = _character(text, end + 1) if ranged else (low, end)
        if low <= high:
            members += _range(low, high, i)
        i = end
    return _class(members, negated), i + 1


def _range(low: str, high: str, i: int) -> str:
    if ord(high) - ord(low) >= MAX_RANGE:
        raise InputError(
            f"the range at position {i + 1} is too wide; the limit is {MAX_RANGE} characters"
        )
    return f"{re.escape(low)}-{re.escape(high)}"


def _class(members: str, negated: bool) -> str:
    if not members:
        return "." if negated else _NOTHING
    return f"[^{members}]" if negated else f"[{members}]"


def _matcher(pieces: Sequence[str], anything: str) -> Callable[[str], bool]:
    parts = [""]
    for piece in pieces:
        if piece != _STAR:
            parts[-1] += piece
        elif parts[-1] or len(parts) == 1:
            parts.append("")
    # What stands between two stars is taken where it first fits, as Go and C take it. The atomic
    # group forbids a second try, which is what makes `*a*a*a*b` cheap.
    middle = "".join(f"(?>{anything}*?{part})" for part in parts[1:-1])
    last = f"{anything}*{parts[-1]}" if len(parts) > 1 else ""
    match = re.compile(parts[0] + middle + last, re.DOTALL).fullmatch
    return lambda name: match(name) is not None
