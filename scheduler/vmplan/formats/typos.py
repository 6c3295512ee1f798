"""Tells a typo from a different value that is real. In doubt, the value counts as real.

Real values often differ by little: a digit (rack-11), a last letter (ProdA, Server), a prefix
(inactive), or one letter for another (Iceland). So none of those counts as a typo.
"""

import re

_WORD = re.compile(r"[A-Z][a-z]{5,}|[a-z]{6,}|[A-Z]{6,}(?![a-z])")


def is_typo_of(typed: str, real: str) -> bool:
    """Whether a letter is missing or extra, or two are swapped, inside one long word of `real`."""
    typed = typed.strip().lower()
    if abs(len(typed) - len(real)) > 1:
        return False
    for word in _WORD.finditer(real):
        before, after = real[: word.start() + 1].lower(), real[word.end() - 1 :].lower()
        inside = typed[len(before) : len(typed) - len(after)]
        if typed == before + inside + after and _one_edit_apart(inside, word[0][1:-1].lower()):
            return True
    return False


def _one_edit_apart(typed: str, real: str) -> bool:
    if not typed.isalpha() or typed == real:
        return False
    short, long = sorted((typed, real), key=len)
    shortened = (long[:n] + long[n + 1 :] for n in range(len(long)))
    swapped = (long[:n] + long[n + 1] + long[n] + long[n + 2 :] for n in range(len(long) - 1))
    return short in (*shortened, *swapped)
