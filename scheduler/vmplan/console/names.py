"""Names on the screen: how they are shortened, expanded again, and sorted."""

import functools
import re
from collections.abc import Iterable

from rich.text import Text

from vmplan.errors import InputError

_LONG = re.compile(r"[^\s,;:()]{21,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_FQDN = re.compile(r"[\w-]{1,20}(?:\.[\w-]+)+\.[a-z]+", re.IGNORECASE)
_GAP = "…"


def shortened(cell: Text | str, gap: str = _GAP) -> Text:
    """Shorten each long word: a UUID or FQDN to its first part, and any other to its two ends."""

    def shorten(match: re.Match[str]) -> str:
        word = match[0]
        if _UUID.fullmatch(word):
            return word[:8] + gap
        if _FQDN.fullmatch(word):
            return word.partition(".")[0] + gap
        return word[:9] + gap + word[-9:]

    text = Text(cell) if isinstance(cell, str) else cell
    for match in reversed(list(_LONG.finditer(text.plain))):
        text = text[: match.start()].append(shorten(match)) + text[match.end() :]
    return text


def expanded(short: str, names: Iterable[str], what: str = "VM") -> str:
    """The one name that equals `short`, begins with it or was shortened to it.

    Returns `short` itself if there is none, and raises `InputError` if there are several.
    """
    head, _, tail = short.replace("...", _GAP).partition(_GAP)
    found = {n for n in names if n == short or (head and n.startswith(head) and n.endswith(tail))}
    if short in found or not found:
        return short
    if len(found) > 1:
        some = ", ".join(sorted(found)[:3])
        raise InputError(
            f"no {what} is called {short!r}, and {len(found):,} begin so, such as {some}"
        )
    return found.pop()


@functools.lru_cache(maxsize=1 << 14)
def natural(name: str) -> str:
    """A sort key that puts h2 before h10."""
    parts = re.split(r"(\d+)", name)
    parts[1::2] = [digits.zfill(20) for digits in parts[1::2]]
    return "\0".join(parts)
