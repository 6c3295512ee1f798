"""OpenNebula's requirement and rank expressions, evaluated over all hosts at once.

Once an expression has been parsed, evaluating it never raises or warns, and returns a new array.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Self

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from vmplan.cluster.rules.grammar import (
    NEGATE,
    NOT,
    Comparison,
    Variable,
    read_rank,
    read_requirement,
)
from vmplan.errors import InputError
from vmplan.values import shown

Mask = NDArray[np.bool_]

# Scores lie within this of zero, so that sums and differences of them stay finite.
MAX_SCORE = 2.0**53

_MAX_CACHED_PATTERNS = 256
_LEADING_WHOLE = re.compile(r"\s*[-+]?[0-9]+")
_LEADING_NUMBER = re.compile(r"\s*[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_OPERATIONS: dict[str, np.ufunc] = {
    "=": np.equal,
    "@>": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    ">": np.greater,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
}


@attrs.frozen(eq=False)
class Attribute:
    """One attribute over all hosts. It caches derived arrays, so its columns must not change.

    `numbers` is NaN where there is no number. `texts` is None for a purely numeric attribute.
    `has` is set for a list, and finds the hosts whose list has exactly that member.
    """

    numbers: NDArray[np.float64]
    texts: NDArray[np.str_] | None
    present: Mask
    has: Callable[[str], Mask] | None = None
    _matched: dict[str, Mask] = attrs.field(factory=dict, init=False, repr=False)

    @classmethod
    def of_texts(cls, cells: Sequence[str | None]) -> Self:
        """From each host's text, or None. Its number is the one that the text starts with."""
        return cls(
            _leading(_LEADING_NUMBER, cells),
            np.array([cell or "" for cell in cells], dtype=np.str_),
            np.array([cell is not None for cell in cells], dtype=np.bool_),
        )

    @classmethod
    def of_numbers(cls, column: ArrayLike) -> Self:
        """From each host's number, or NaN."""
        numbers = np.asarray(column, dtype=np.float64)
        return cls(numbers, None, ~np.isnan(numbers))

    @classmethod
    def of_lists(cls, has: Callable[[str], Mask], size: int) -> Self:
        """From a test of membership in each host's list."""
        return cls(np.full(size, np.nan), None, np.ones(size, dtype=np.bool_), has)

    def compare(self, comparison: Comparison) -> Mask:
        """The hosts where a comparison holds. On a missing attribute even `!=` is false."""
        operator, text = comparison.operator, comparison.text
        if not text:
            # In OpenNebula nothing equals "", and nothing differs from it.
            return np.zeros_like(self.present)
        if self.has is not None and operator in ("=", "!=", "@>"):
            found = self.has(text)
        elif comparison.matches is not None:
            found = self._matching(text, comparison.matches)
        else:
            numbers = self._wholes if comparison.whole else self.numbers
            holds: Mask = _OPERATIONS[operator](numbers, comparison.number)
            return holds & ~np.isnan(numbers) if operator == "!=" else holds
        return self.present & (~found if operator == "!=" else found)

    @functools.cached_property
    def _wholes(self) -> NDArray[np.float64]:
        """What an integer is compared with: OpenNebula reads the attribute as an integer too."""
        if self.texts is not None:
            return _leading(_LEADING_WHOLE, self.texts.tolist())
        # A sum of fractional sizes can fall a hair short of the whole number that it stands for.
        return np.trunc(self.numbers + np.copysign(1e-6, self.numbers))

    @functools.cached_property
    def _distinct(self) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct texts, and each host's index into them."""
        if self.texts is not None:
            texts, places = np.unique(self.texts, return_inverse=True)
            return texts.tolist(), places
        numbers, places = np.unique(self.numbers, return_inverse=True)
        return [f"{number + 0.0:.15g}" for number in numbers.tolist()], places

    def _matching(self, pattern: str, matches: Callable[[str], bool]) -> Mask:
        found = self._matched.get(pattern)
        if found is None:
            if len(self._matched) >= _MAX_CACHED_PATTERNS:
                self._matched.clear()
            texts, places = self._distinct
            found = np.fromiter(map(matches, texts), np.bool_, len(texts))[places]
            self._matched[pattern] = found
        return found


# Takes an attribute's name in upper case. Returns None if no host has that attribute.
Lookup = Callable[[str], Attribute | None]


def _leading(number: re.Pattern[str], cells: Sequence[str | None]) -> NDArray[np.float64]:
    """The number that each text starts with, as a C++ stream reads it: `10G` is 10."""
    values: dict[str | None, float] = {}
    for cell in set(cells):
        match = number.match(cell or "")
        value = float(match[0].strip()) if match else math.nan
        values[cell] = value if math.isfinite(value) else math.nan
    return np.array([values[cell] for cell in cells], dtype=np.float64)


@attrs.frozen
class Requirement:
    """A condition on hosts. `names` are the attributes that it reads, in upper case."""

    text: str
    names: frozenset[str]
    _steps: tuple[Comparison | str, ...] = attrs.field(eq=False, repr=False)

    def test(self, lookup: Lookup, size: int, unknown: Collection[str] = ()) -> Mask:
        """Which of `size` hosts meet the requirement.

        A comparison on an `unknown` attribute is assumed to favour the host, so False
        means that the host fails whatever those attributes are.
        """
        known = {name: lookup(name) for name in self.names if name not in unknown}
        stack: list[Mask] = []
        for step in self._steps:
            if isinstance(step, Comparison):
                if step.name not in known:
                    stack.append(np.full(size, not step.negated))
                elif (attribute := known[step.name]) is None:
                    stack.append(np.zeros(size, dtype=np.bool_))
                else:
                    stack.append(attribute.compare(step))
            elif step == NOT:
                stack[-1] = ~stack[-1]
            else:
                right = stack.pop()
                stack[-1] = _OPERATIONS[step](stack[-1], right)
        return stack[0] if stack else np.ones(size, dtype=np.bool_)


@attrs.frozen
class Rank:
    """A preference among hosts. `names` are the attributes that it reads, in upper case."""

    text: str
    names: frozenset[str]
    _steps: tuple[Variable | float | str, ...] = attrs.field(eq=False, repr=False)

    def score(self, lookup: Lookup, size: int) -> NDArray[np.float64]:
        """A whole number for each of `size` hosts; the highest is the best.

        A host whose rank is not finite, as after a division by zero, gets `-MAX_SCORE`.
        """
        # Single precision and a dropped fraction are OpenNebula's, and decide which hosts tie.
        with np.errstate(all="ignore"):
            columns = {name: _terms(lookup(name)) for name in self.names}
            stack: list[NDArray[np.float32] | np.float32] = []
            for step in self._steps:
                if isinstance(step, Variable):
                    stack.append(columns[step.name])
                elif isinstance(step, float):
                    stack.append(np.float32(step))
                elif step == NEGATE:
                    stack[-1] = -stack[-1]
                else:
                    right = stack.pop()
                    stack[-1] = _OPERATIONS[step](stack[-1], right)
            scores = np.full(size, np.trunc(stack[0]) if stack else 0, dtype=np.float64)
        scores[~np.isfinite(scores)] = -MAX_SCORE
        return scores.clip(-MAX_SCORE, MAX_SCORE, out=scores)


def _terms(attribute: Attribute | None) -> NDArray[np.float32] | np.float32:
    """An attribute as a rank counts it: zero where there is no number."""
    if attribute is None:
        return np.float32(0)
    terms = attribute.numbers.astype(np.float32)
    terms[np.isnan(terms)] = 0
    return terms


@functools.lru_cache(maxsize=1024)
def requirement(text: str) -> Requirement:
    """Parse a requirement, such as `FREE_CPU > 50 & HYPERVISOR = "kvm"`. A blank one holds."""
    try:
        steps = read_requirement(text)
    except InputError as error:
        raise InputError(f"{shown(text)} is not a valid requirement: {error}") from None
    return Requirement(text, frozenset(s.name for s in steps if isinstance(s, Comparison)), steps)


@functools.lru_cache(maxsize=1024)
def rank(text: str) -> Rank:
    """Parse a rank, such as `- RUNNING_VMS`. A blank one is zero."""
    try:
        steps = read_rank(text)
    except InputError as error:
        raise InputError(f"{shown(text)} is not a valid rank: {error}") from None
    return Rank(text, frozenset(s.name for s in steps if isinstance(s, Variable)), steps)
