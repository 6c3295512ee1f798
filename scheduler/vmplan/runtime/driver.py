"""The `Driver` protocol, and reading what a driver declares that it can do."""

import inspect
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import BASIC_OPERATIONS, Action, Outcome
from vmplan.state.state import Abilities

log = logging.getLogger("vmplan")

if TYPE_CHECKING:
    # Type checkers hold a subclass of `Driver` to these signatures. Since they are not members of
    # the protocol, no driver has to have them, and a subclass inherits nothing at run time.
    class _OptionalMethods:
        async def probe(self, action: Action, /) -> Outcome:
            raise NotImplementedError

        async def progress(self, action: Action, /) -> str:
            raise NotImplementedError

        async def abort(self, action: Action, /) -> object:
            raise NotImplementedError

else:

    class _OptionalMethods(Protocol):
        pass


class Driver(_OptionalMethods, Protocol):  # type: ignore[misc]
    """Does actions on real infrastructure.

    Any object with an async `apply` is a driver. Subclass this to have a type checker check all its
    methods. The other members are optional:

    - `operations`: the set of operations that it can do, by name. It is given no others. The
      default is deploy, migrate, terminate, poweroff and resume.
    - `async def probe(self, action) -> Outcome` says what became of an action: DONE, FAILED,
      RUNNING, ABSENT or UNKNOWN. Without it, every probe is UNKNOWN.
    - `async def progress(self, action) -> str` says how far a running action has come.
    - `async def abort(self, action)` asks an action to stop. The result still comes from `apply`, a
      probe or `report`.
    - `abortable`: the operations that `abort` works for, if not all.
    - `fenceable`: the hosts that it can power off, if not all.
    - `can_probe = False`, if its probe knows only its own calls, and cannot ask a host.
    - `no_fence`: a text that says why it cannot restart the VMs of a fenced host.
    - `no_early_resize`: a text that says why its deploy would ignore a resize of a VM that has no
      host yet.
    - `no_set`: a text that says why `vmplan set` is refused, if its back end would overwrite the
      VMs' descriptions.
    """

    async def apply(self, action: Action, /) -> Outcome:
        """Do an action, and return `DONE`, or `RUNNING` if a probe or `report` gives the result.

        Raise `ActionFailed` if it definitely failed. Any other exception leaves the outcome
        unknown, and vmplan then probes the action.
        """


AnyDriver = TypeVar("AnyDriver", bound=Driver)


def check_driver(driver: object) -> None:
    if isinstance(driver, type) or not callable(getattr(driver, "apply", None)):
        raise InputError(
            f"driver must be an object with an async apply(action), not {values.shown(driver)}"
        )
    for name in "apply", "probe", "progress", "abort":
        if inspect.ismethod(method := getattr(driver, name, None)):
            _check_method(name, method)


def _check_method(name: str, method: Callable[..., Any]) -> None:
    """Refuse a method that cannot be called and awaited, before any action depends on it."""
    wanted = f"the driver's {name} must be `async def {name}(self, action)`"
    signature = inspect.signature(method, follow_wrapped=False)
    try:
        signature.bind("action")
    except TypeError as error:
        raise InputError(f"{wanted}: {error}") from None
    unwrapped = inspect.unwrap(method, stop=inspect.iscoroutinefunction)
    if inspect.iscoroutinefunction(unwrapped):
        return
    # A plain function may return an awaitable. Only its annotation can say that it does not.
    returns = signature.return_annotation
    if returns in (Outcome, str, bool, None, "Outcome", "str", "bool", "None"):
        raise InputError(f"{wanted}, but it is not async")
    if returns is signature.empty:
        log.warning("%s, or return an awaitable; it is not async", wanted)


def _objection(driver: Driver, name: str) -> str:
    """Read an attribute such as `no_fence`. Only text or True counts, since mocks have them all."""
    why = getattr(driver, name, "")
    if why is True:
        return "its driver does not allow that"
    return values.remark(why) if isinstance(why, str) else ""


def can_probe(driver: Driver) -> bool:
    return getattr(driver, "can_probe", hasattr(driver, "probe"))


def operations_of(driver: Driver) -> tuple[str, ...]:
    """The declared operations. Only a collection of names counts: a mock has every attribute."""
    given = getattr(driver, "operations", None)
    if isinstance(given, str):
        raise InputError(f"the driver's operations must be a set of names, not {given!r}")
    if not isinstance(given, (set, frozenset, list, tuple)):
        return BASIC_OPERATIONS
    if not given or not all(isinstance(name, str) for name in given):
        return BASIC_OPERATIONS
    return tuple(sorted({values.name(str(name), "an operation of the driver") for name in given}))


def _only(driver: Driver, name: str) -> tuple[str, ...] | None:
    """Read an attribute such as `abortable`.

    Only a collection counts, since mocks have them all.
    """
    given = getattr(driver, name, None)
    if isinstance(given, str):
        raise InputError(f"the driver's {name} must be a set of names, not {given!r}")
    if not isinstance(given, (set, frozenset, list, tuple)):
        return None
    return tuple(sorted(values.name(str(each), f"the driver's {name}") for each in given))


def abilities_of(driver: Driver) -> Abilities:
    return Abilities(
        operations=operations_of(driver),
        probes=hasattr(driver, "probe"),
        aborts=callable(getattr(driver, "abort", None)),
        abortable=_only(driver, "abortable"),
        fenceable=_only(driver, "fenceable"),
        no_fence=_objection(driver, "no_fence"),
        no_early_resize=_objection(driver, "no_early_resize"),
        no_set=_objection(driver, "no_set"),
    )
