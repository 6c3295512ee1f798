"""The exceptions that cross vmplan's boundary. Each message names the place and the cause."""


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
