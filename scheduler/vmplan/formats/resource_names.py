"""Names of resources in files: their letter case, and other words for the built-in ones.

Any name is a valid resource, so a misspelt one would be a new resource that nothing else uses.
"""

import functools
import re
import unicodedata
from collections.abc import Collection, Sequence

from vmplan.errors import InputError

Uses = Sequence[tuple[str, Collection[str]]]
"""Pairs of a place, such as "host h1", and the names of the resources that it uses."""

_WORDS = {
    "cpu": r"[vp]?(?:cpu|core|processor|thread)s?",
    "memory": r"mem|memory|ram",
    "gpu": r"gpus?",
}
_QUALIFIER = (
    r"(?:n|no|nr|num|number|of|in|count|size|total|max|real|physical|logical|virtual|installed"
    r"|[kmgt]i?b?|bytes)"
)
"""Words that say how much or in what unit, and not of what."""
_SYNONYMS = {
    resource: re.compile(rf"{_QUALIFIER}{{0,3}}(?:{words}){{1,2}}{_QUALIFIER}{{0,3}}")
    for resource, words in _WORDS.items()
}
_GPU_WORDS = {"gpu", "gpus", "vgpu", "cuda", "tensor", "video"}


def canonical(name: str) -> str:
    """In a heading, `cpu` and `memory` may be in any letter case. Every other name is exact."""
    return lower if (lower := name.strip().lower()) in ("cpu", "memory") else name


def synonym_of(name: str) -> str | None:
    """The built-in resource that a name is another word for: `memory` for `RAM (GB)`."""
    letters = "".join(_words(name))
    return next((each for each, form in _SYNONYMS.items() if form.fullmatch(letters)), None)


def mentioned_in(name: str) -> list[str]:
    """Which of `cpu` and `memory` a name has a word for: `cpu` in `Cores socket 1`."""
    words = _words(name)
    if _GPU_WORDS.intersection(words):
        return []
    return [each for each in ("cpu", "memory") if each in map(synonym_of, words)]


def check_spelling(hosts: Uses, demands: Uses) -> None:
    """Refuse a resource that only hosts have, or only demands, if the others have a synonym."""
    offered, wanted = _by_meaning(hosts), _by_meaning(demands)
    for uses, others, whose in (demands, offered, "no host has"), (hosts, wanted, "nothing uses"):
        for place, names in uses:
            for name in names:
                alike = others.get(_meaning(name), ())
                if alike and not any(each in names for each in alike):
                    raise InputError(
                        f"{place}: {whose} the resource {name!r}; did you mean {min(alike)!r}?"
                    )


def _by_meaning(uses: Uses) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for name in {name for _, names in uses for name in names}:
        found.setdefault(_meaning(name), set()).add(name)
    return found


@functools.lru_cache(maxsize=1024)
def _meaning(name: str) -> str:
    return synonym_of(name) or name.casefold()


def _words(name: str) -> list[str]:
    """In lower case. A capital after a small letter begins a word, as in `MemoryMB`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())
