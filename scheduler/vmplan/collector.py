"""Keeps vmplan's many small records out of the embedder's garbage collections.

A full collection stops every thread while it walks each object that the collector tracks. With a
few records for each of 50,000 VMs, that takes hundreds of milliseconds. The collector exists only
to find reference cycles, and a record that holds only checked values is part of none. So such a
record is taken off the collector's list, as CPython itself does with a tuple of strings. Reference
counting frees it as before. The collector's settings, and all other objects, are left alone.
"""

import ctypes
import enum
import gc
from typing import TypeVar

T = TypeVar("T")

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def untrack(record: T) -> T:
    """Hide a record from the collector. Nothing that it refers to may ever refer back to it.

    A dictionary is skipped too, for as long as it is given only plain values and hidden tuples.
    """
    if gc.is_tracked(record):
        _untrack(record)
    return record


def untrack_all(*values: object) -> None:
    """Hide some checked values whole: JSON data, frozen attrs objects, and tuples of those."""
    for value in values:
        if gc.is_tracked(value) and not isinstance(value, (type, enum.Enum)):
            _untrack(value)
            untrack_all(*gc.get_referents(value))
