"""The calls that change a VM in oned, and the `resched` flags that we raise to ask for a list.

A flag of ours must never be taken for an operator's wish, or the VM would be moved for no reason,
or booted a second time while its host is out of touch.
"""

import asyncio

import anyio

from vmplan.drivers.opennebula.controller.rpc import NotServed, Oned, Refused


class Changes:
    """Calls that are never broken off, or nobody could say whether they will take effect."""

    def __init__(self, oned: Oned) -> None:
        self._oned = oned
        self._calls: dict[asyncio.Task[str], int] = {}

    def under_way(self, vm: int) -> bool:
        return vm in self._calls.values()

    async def make(self, vm: int, method: str, *arguments: int | str) -> None:
        earlier = [task for task, other in self._calls.items() if other == vm]

        async def call() -> str:
            if earlier:  # A flag must not be lowered before it is raised.
                await asyncio.wait(earlier)
            return await self._oned.call(method, *arguments)

        task = asyncio.create_task(call(), name="vmplan oned call")
        self._calls[task] = vm
        task.add_done_callback(self._ended)
        await asyncio.wait([task])
        task.result()

    async def aclose(self) -> None:
        """A call that has begun gets its answer, so that the next start sees what it did."""
        with anyio.CancelScope(shield=True):
            if self._calls:
                await asyncio.wait(list(self._calls))

    def _ended(self, task: asyncio.Task[str]) -> None:
        del self._calls[task]
        if not task.cancelled():
            task.exception()  # Whoever made the call may be gone.


class Flags:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self.ours: set[int] = set()
        """The VMs whose flag we have raised, and have not seen go down."""
        self._lowering: set[int] = set()

    async def hoist(self, vm: int) -> None:
        was_ours = vm in self.ours
        self.ours.add(vm)
        self._lowering.discard(vm)
        try:
            await self._changes.make(vm, "vm.action", "resched", vm)
        except (Refused, NotServed):
            if not was_ours:
                self.ours.discard(vm)
            raise

    async def lower(self, vm: int) -> None:
        """Only if it is ours."""
        if vm in self.ours:
            self._lowering.add(vm)
            await self._changes.make(vm, "vm.action", "unresched", vm)
            if vm in self._lowering:  # Or else we have raised it again meanwhile.
                self._lowering.remove(vm)
                self.ours.discard(vm)
