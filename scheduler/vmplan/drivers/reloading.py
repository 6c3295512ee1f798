"""How a running driver takes new settings, when the service reloads.

The service opens a second driver on the new settings, which checks them. The running driver then
copies what it needs from that one. So its open calls, and all that it remembers of them, go on.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol, Self, runtime_checkable

import anyio
import attrs

from vmplan import values
from vmplan.errors import Conflict
from vmplan.plan.action import Action
from vmplan.state.state import State


class InUse:
    """The VMs and actions that depend on a driver's present settings."""

    def __init__(self, state: State) -> None:
        self._state = state

    def vms(self, host: str, *, strays: bool = False) -> list[str]:
        """The VMs on a host. `strays` adds those that only an inventory shows there."""
        if (book := self._state.inventory.hosts.get(host)) is None:
            return []
        found = set(book.residents)
        if strays:
            found.update(stray.vm for stray in book.status.strays)
        return sorted(found)

    def actions(self, host: str | None = None) -> list[Action]:
        """The open actions: all, or those to, on or from one host."""
        ledger = self._state.ledger
        records = ledger.records.values() if host is None else ledger.on_host(host)
        return [record.action for record in records]

    def sent(self, host: str | None = None) -> list[Action]:
        """Those of the `actions` that were sent."""
        return [each for each in self.actions(host) if each.id in self._state.ledger.unsettled]


def refuse_during(actions: Collection[Action], change: str) -> None:
    """Refuse a reload if there are `actions`. `change` begins the message."""
    if actions:
        raise Conflict(f"{change} before the end of {values.some(map(str, actions))}")


@attrs.frozen
class DriverChange:
    """A driver's part in a reload that has been prepared, but not yet committed."""

    apply: Callable[[], None] = lambda: None
    """Called once the reload is committed, before anything more is sent. It must not fail."""
    check: Callable[[InUse], None] = lambda in_use: None
    """Raises `InputError` to refuse the reload. It is part of the reload's own transaction."""
    removed: Collection[str] = ()
    """The hosts that the settings no longer name."""


@runtime_checkable
class ReloadingDriver(Protocol):
    @property
    def fixed_settings(self) -> Mapping[str, object]:
        """By name, the value of each setting that cannot change without a restart."""

    def reloading(self, fresh: Self, /) -> AbstractAsyncContextManager[DriverChange]:
        """Prepare to take the settings of `fresh`, which is closed afterwards.

        Entering may raise `InputError`. Inside the block, the driver reports no inventory.
        """


class Polling:
    """A driver's polling, which stops for a reload, and then starts anew."""

    def __init__(self) -> None:
        self._lock = anyio.Lock(fast_acquire=True)
        self._scope: anyio.CancelScope | None = None

    async def run(self, keep_polling: Callable[[], Awaitable[None]]) -> None:
        while True:
            with anyio.CancelScope() as self._scope:
                async with self._lock:
                    await keep_polling()
                    await anyio.sleep_forever()

    @contextlib.asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        if self._scope is not None:
            self._scope.cancel()
        async with self._lock:
            yield
