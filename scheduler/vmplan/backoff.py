"""Exponential backoff. It has no jitter, so that a simulation's seed repeats its run."""

_MAX_DOUBLINGS = 64
"""Reaches any cap in use, and keeps the product from overflowing a float."""


def backoff(retries: int, *, first: float = 1, longest: float) -> float:
    """Seconds to wait: `first`, doubled for each earlier retry, up to `longest`."""
    return min(first * (1 << min(retries, _MAX_DOUBLINGS)), longest)
