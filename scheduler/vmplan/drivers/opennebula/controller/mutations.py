"""Calls that change a VM in oned, and the `resched` flags that vmplan sets to get candidates.

A flag that vmplan set must never be mistaken for an operator's. The VM would be moved for no
reason, or booted a second time while its host is unreachable.
"""

import asyncio

import anyio

from vmplan.drivers.opennebula.controller.rpc import CallRefused, NotServed, Oned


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


class ReschedFlags:
    def __init__(self, mutations: Mutations) -> None:
        self._mutations = mutations
        self.ours: set[int] = set()
        """The VMs whose flag vmplan has set, and has not yet seen cleared."""
        self._clearing: set[int] = set()

    async def mark(self, vm: int) -> None:
        was_ours = vm in self.ours
        self.ours.add(vm)
        self._clearing.discard(vm)
        try:
            await self._mutations.call(vm, "vm.action", "resched", vm)
        except (CallRefused, NotServed):
            if not was_ours:
                self.ours.discard(vm)
            raise

    async def clear(self, vm: int) -> None:
        """Clear the VM's flag, but only if vmplan set it."""
        if vm in self.ours:
            self._clearing.add(vm)
            await self._mutations.call(vm, "vm.action", "unresched", vm)
            if vm in self._clearing:  # Otherwise the flag was set again meanwhile.
                self._clearing.remove(vm)
                self.ours.discard(vm)
