"""The exceptions that vmplan raises, and the one that drivers raise."""

import contextlib
from collections.abc import Iterator
from typing import Literal, get_args

Culprit = Literal["host", "vm", "nobody"]
"""Who may be at fault when an action fails."""


class VmplanError(Exception):
    """The base class of every error that vmplan raises on purpose.

    The message says what went wrong, and names the argument, file or database concerned.
    """


class InputError(VmplanError, ValueError):
    """An argument, a file or a database is not acceptable. Nothing was changed.

    It is also raised for a call that needs an operation which the driver lacks, and while the
    backlog is full. It is a `ValueError` too.
    """


class NotFound(InputError):
    """The call names an unknown VM, host, cluster, application, queue, plan or action."""


class Conflict(InputError):
    """The call is well formed, but contradicts the current state.

    Examples are requesting a known VM with a different description, adopting a VM on a fenced
    host, and decommissioning a host that still has VMs.
    """


class EventsLost(InputError):
    """An event stream cannot resume from the given sequence number.

    Either the next event is no longer stored, or the number comes from another database. Read the
    current state again, and follow the events from there.
    """

    def __init__(self, message: str, oldest: int = 0) -> None:
        super().__init__(message)
        self.oldest = oldest
        """The sequence number of the oldest event that is still stored."""


class StoreError(VmplanError):
    """The database could not be read or written.

    If a commit fails, none of its actions is sent. The commit may still have reached the disk, so
    the call may yet take effect.
    """


class DatabaseInUse(StoreError):
    """Another process owns the database.

    `open` raises it unless `standby` is set. The calls of an owner raise it after another process
    has taken over; leave the `async with` block, and open the database again as a standby.
    """


class Closed(VmplanError):
    """The executor or controller was used after its `async with` block had ended."""


class ActionFailed(Exception):
    """Raised by a driver to say that an action definitely failed, and left the VM as it was.

    The message becomes the action's detail. Any other exception from a driver leaves the outcome
    unknown. This is not a `VmplanError`.
    """

    blame: Culprit = "host"
    """Who is at fault.

    - `"host"`: the failure counts towards parking the VM, and towards setting the host aside.
    - `"vm"`: it counts only towards parking the VM.
    - `"nobody"`: the cause is transient, such as a full quota, so the VM is retried without limit.
    """
    retry: bool = True
    """False if no other attempt can succeed. The VM is parked at once, and no host is blamed."""

    def __init__(self, *args: object, blame: Culprit = "host", retry: bool = True) -> None:
        super().__init__(*args)
        self.blame = check_blame(blame)
        self.retry = retry


def check_blame(blame: Culprit) -> Culprit:
    """Return `blame`, or raise `InputError` if it is not a `Culprit`."""
    if blame not in get_args(Culprit):
        raise InputError(f"blame must be one of {', '.join(get_args(Culprit))}, not {blame!r}")
    return blame


@contextlib.contextmanager
def at(place: object) -> Iterator[None]:
    """Prefix the message of any `InputError` from the block with a place, such as a file."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
