"""Counts that keep no zeros, so that their keys are exactly what is present."""

from collections import Counter
from typing import TypeVar

K = TypeVar("K")


def tally(counts: Counter[K], key: K, change: int) -> None:
    if count := counts.get(key, 0) + change:
        counts[key] = count
    else:
        counts.pop(key)
