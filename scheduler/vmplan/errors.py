"""The exceptions that cross vmplan's boundary. Each message names the place and the cause."""

import contextlib
from collections.abc import Iterator


class VmplanError(Exception):
    """The base of every error that vmplan raises on purpose."""


class InputError(VmplanError, ValueError):
    """An argument, a file or a database is not acceptable. Nothing was changed."""


class StoreError(VmplanError):
    """The database could not be read or written. Nothing that the call held was sent."""


class DatabaseInUse(StoreError):
    """Another process owns the database."""


class Closed(VmplanError):
    """The executor or controller was used after its block was left."""


class ActionFailed(Exception):
    """Raised by a driver: the action definitely failed, and left the VM as it was."""


@contextlib.contextmanager
def at(place: object) -> Iterator[None]:
    """Put a place, such as a file or a line, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
