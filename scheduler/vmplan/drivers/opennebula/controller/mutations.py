"""Calls that change a VM in oned."""

import asyncio

import anyio

from vmplan.drivers.opennebula.controller.rpc import Oned


class Mutations:
    """Runs calls in order for each VM, shielded from cancellation so that each gets its answer."""

    def __init__(self, oned: Oned) -> None:
        self._oned = oned
        self._calls: dict[asyncio.Task[str], int] = {}

    def in_flight(self, vm: int) -> bool:
        return vm in self._calls.values()

    async def call(self, vm: int, method: str, *arguments: int | str) -> None:
        earlier = [task for task, other in self._calls.items() if other == vm]

        async def call() -> str:
            if earlier:  # An `unresched` must not overtake its `resched`.
                await asyncio.wait(earlier)
            return await self._oned.call(method, *arguments)

        task = asyncio.create_task(call(), name="vmplan oned call")
        self._calls[task] = vm
        task.add_done_callback(self._ended)
        await asyncio.wait([task])
        task.result()

    async def aclose(self) -> None:
        """Wait for the calls in flight, so that the next process sees their effects."""
        with anyio.CancelScope(shield=True):
            if self._calls:
                await asyncio.wait(list(self._calls))

    def _ended(self, task: asyncio.Task[str]) -> None:
        del self._calls[task]
        if not task.cancelled():
            task.exception()  # Mark it as retrieved, since the caller may have been cancelled.
