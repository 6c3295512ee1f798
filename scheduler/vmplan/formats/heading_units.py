"""Refuses plain numbers under a heading that names a unit, if vmplan would read them in another.

The heading is not used as the scale, since `GB` means 1024 MiB in some exports and 954 in others.
"""

import functools
import re
from collections.abc import Mapping

from vmplan.errors import InputError

_MILLI = {"milli|millis|millicores?|millicpus?|mcpu|m": "scale = 0.001"}
_RESOURCE_UNITS = {
    "memory": (
        "MiB",
        {
            "bytes?|b": f"scale = {2**-20}",
            "ki?b|ki|k": f"scale = {2**-10}",
            "gi?b|gi|gigabytes?|g": "scale = 1024",
            "ti?b|ti|terabytes?|t": f"scale = {2**20}",
        },
    ),
    "cpu": ("cores", _MILLI | {"[mg]hz": "a scale that turns it into cores"}),
    "gpu": ("devices", _MILLI),
}
"""By resource: the unit of a plain number, and the advice for each other unit."""
_TIME_UNITS = {
    "ms|millis|milliseconds?": "scale = 0.001",
    "minutes?|mins|min(?![ _-]*[a-z])": "scale = 60",  # `Min boot` is a minimum.
    "hours?|hrs?|h": "scale = 3600",
    "days?|d": "scale = 86400",
}


@functools.lru_cache(maxsize=256)
def check_resource(heading: str, resource: str) -> None:
    """Check the heading of a resource's column. A custom resource has no unit, so any passes."""
    if resource in _RESOURCE_UNITS:
        _check(heading, *_RESOURCE_UNITS[resource])


@functools.lru_cache(maxsize=256)
def check_time(heading: str) -> None:
    _check(heading, "seconds", _TIME_UNITS)


def _check(heading: str, plain: str, others: Mapping[str, str]) -> None:
    for units, advice in others.items():
        # A whole word, also at the end of `MemoryGB`. One letter counts only in brackets.
        word = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?=[A-Za-z]{{2}})(?i:{units})(?![A-Za-z])"
        if found := re.search(rf"{word}|(?<=[(\[])(?i:{units})(?=[)\]])", heading):
            raise InputError(
                f"its heading says {found[0]}, but a plain number is in {plain}; give the column "
                f"{advice}, or scale = 1 if it does hold {plain}"
            )
