"""What `open` returns: a context manager whose type also checks the driver's `probe`.

A protocol cannot have an optional method. So the driver's own type is carried to `__aexit__`, whose
overloads tell a right `probe`, a wrong one and none apart. With a wrong one, type checkers refuse
the `async with`.
"""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypeVar, overload

from vmplan.plan.action import Action, Outcome
from vmplan.runtime.engine import Engine, Setup, running

_Client = TypeVar("_Client", covariant=True)
_Driver = TypeVar("_Driver", covariant=True)
_Exit = Coroutine[Any, Any, None]


class _RightProbe(Protocol):
    def probe(self, action: Action, /) -> Awaitable[Outcome]: ...


class _AnyProbe(Protocol):
    @property
    def probe(self) -> Callable[..., object]: ...


class ProbeMustBeAsyncTakeAnActionAndReturnAnOutcome:
    """Its name is the type checker's message."""


class Opening(AbstractAsyncContextManager[_Client], Generic[_Client, _Driver]):
    """What `open` returns. Use it in `async with` to get the executor or the controller."""

    def __init__(self, client: Callable[[Engine], _Client], setup: Setup) -> None:
        self.setup = setup
        self._client = client
        self._running = running(setup)

    async def __aenter__(self) -> _Client:
        return self._client(await self._running.__aenter__())

    @overload
    def __aexit__(self: "Opening[object, _RightProbe]", *error: Any) -> _Exit: ...

    @overload
    def __aexit__(  # type: ignore[overload-overlap]
        self: "Opening[object, _AnyProbe]", *error: Any
    ) -> ProbeMustBeAsyncTakeAnActionAndReturnAnOutcome: ...

    @overload
    def __aexit__(self, *error: Any) -> _Exit: ...

    def __aexit__(self, *error: Any) -> object:
        return self._running.__aexit__(*error)
