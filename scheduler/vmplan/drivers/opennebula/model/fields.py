"""Parsing the numbers and lists in oned's records the way oned does.

Some fields are written by oned itself, so anything but a number there makes the record invalid.
Other fields hold whatever a user or a monitoring probe supplied. oned reads those with C++ streams,
which take the number at the start of the text and ignore the rest.
"""

import re
from collections.abc import Collection
from xml.etree.ElementTree import Element

from vmplan import values
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_ID = 2**31 - 1
NO_ID = -1

_LEADING = re.compile(r"\s*([+-]?)0*([0-9]{1,20})")


def leading_int(text: str) -> int | None:
    """The whole number that a text starts with: 512 for `512.0` and for `512MB`."""
    found = _LEADING.match(text)
    return int(found[1] + found[2]) if found else None


def lenient_int(element: Element, path: str, default: int = 0) -> int:
    """A number that a user or a probe supplied. Returns `default` if missing or unreadable."""
    number = leading_int(xml.text(element, path))
    return default if number is None else number


def read_count(element: Element, path: str) -> int:
    """As `lenient_int`, for a number that must not be negative."""
    return values.integer(lenient_int(element, path), f"{element.tag} {path}", least=0)


def parse_id(name: str) -> int:
    """The number that one of vmplan's IDs stands for in oned, or `NO_ID` if it is not one."""
    plain = name.isascii() and name.isdecimal() and str(int(name)) == name
    return int(name) if plain and int(name) <= MAX_ID else NO_ID


def read_id(element: Element) -> int:
    if not 0 <= (number := xml.integer(element, "ID")) <= MAX_ID:
        raise InputError(f"ID must be from 0 to {MAX_ID}, not {number}")
    return number


def read_ids(element: Element, path: str) -> frozenset[int]:
    """A list of IDs that oned wrote, as `<ID>` children or as text with commas."""
    text = ids_text(element, path)
    try:
        ids = frozenset(map(int, text.replace(",", " ").split()))
        if not ids or (min(ids) >= 0 and max(ids) <= MAX_ID):
            return ids
    except ValueError:
        pass
    raise InputError(f"{path} must be a list of IDs, not {values.shown(text)}")


def ids_text(element: Element, path: str) -> str:
    found = section(element, path)
    return ",".join([child.text or "" for child in found]) or found.text or ""


def read_attributes(element: Element, sections: Collection[str]) -> dict[str, str]:
    """The leaf values of a record and of its `sections`.

    If a name repeats at one level, the first value wins. A section's value overrides the record's
    own.
    """
    found: dict[str, str] = {}
    for child in element:
        if child.tag in sections and len(child):
            found = read_attributes(child, sections) | found
        elif not len(child):
            found.setdefault(child.tag, child.text or "")
    return found


def section(element: Element, path: str) -> Element:
    """The element at `path`, or an empty one."""
    found = element.find(path)
    return Element(path) if found is None else found
