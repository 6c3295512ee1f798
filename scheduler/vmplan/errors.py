"""The exceptions that cross vmplan's boundary. Each message names the place and the cause."""

import contextlib
from collections.abc import Iterator
from typing import Literal, get_args

Culprit = Literal["host", "vm", "nobody"]
"""Who may be at fault when an action fails."""


class VmplanError(Exception):
    """The base of every error that vmplan raises on purpose."""


class InputError(VmplanError, ValueError):
    """An argument, a file or a database is not acceptable. Nothing was changed."""


class NotFound(InputError):
    """The call names a VM, a host, an action, a plan or an application that is not known."""


class Conflict(InputError):
    """The call is well formed, but contradicts what is known or is under way."""


class EventsLost(InputError):
    """The events after some sequence number cannot be replayed from this database."""

    def __init__(self, message: str, oldest: int = 0) -> None:
        super().__init__(message)
        self.oldest = oldest
        """The number at which the stored events begin."""


class StoreError(VmplanError):
    """The database could not be read or written. None of the call's actions was sent."""


class DatabaseInUse(StoreError):
    """Another process owns the database."""


class Closed(VmplanError):
    """The executor or controller was used after its `async with` block ended."""


class ActionFailed(Exception):
    """Raised by a driver: the action definitely failed, and left the VM as it was.

    By default the failure counts against both the host and the VM. With `blame="vm"` the host is
    not at fault. With `blame="nobody"` the cause is transient, such as a full quota, so the VM is
    retried without limit. With `retry=False` no other try can succeed, so the VM is parked at once.
    """

    blame: Culprit = "host"
    retry: bool = True

    def __init__(self, *args: object, blame: Culprit = "host", retry: bool = True) -> None:
        super().__init__(*args)
        self.blame = check_blame(blame)
        self.retry = retry


def check_blame(blame: Culprit) -> Culprit:
    if blame not in get_args(Culprit):
        raise InputError(f"blame must be one of {', '.join(get_args(Culprit))}, not {blame!r}")
    return blame


@contextlib.contextmanager
def at(place: object) -> Iterator[None]:
    """Put a place, such as a file or a line, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
