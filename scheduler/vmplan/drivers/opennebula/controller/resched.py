"""The `resched` flags that vmplan sets on VMs, so that oned lists candidates for them.

A flag that vmplan set must never be mistaken for an operator's. The VM would be moved for no
reason, or booted a second time while its host is unreachable.
"""

import contextlib
import copy
from collections.abc import AsyncIterator

import anyio

from vmplan.drivers.opennebula.controller.mutations import Mutations
from vmplan.drivers.opennebula.controller.outcome import Observation
from vmplan.drivers.opennebula.controller.rpc import CallRefused, NotServed
from vmplan.errors import VmplanError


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

    async def try_clear(self, vm: int) -> None:
        """As `clear`. If that fails, the flag stays in `ours`, and a later poll clears it."""
        with anyio.CancelScope(shield=True), contextlib.suppress(VmplanError):
            await self.clear(vm)

    @contextlib.asynccontextmanager
    async def flagged(self, observed: Observation) -> AsyncIterator[None]:
        """Flag a VM unless someone else has, and clear it on failure. A migration clears it too."""
        if self.without_ours(observed).vm.resched:
            yield
            return
        try:
            await self.mark(observed.vm.id)
            yield
        except BaseException:
            await self.try_clear(observed.vm.id)
            raise

    def without_ours(self, observed: Observation) -> Observation:
        """The observation with its `resched` flag cleared, if vmplan itself set that flag."""
        if observed.vm.resched and observed.vm.id in self.ours:
            observed = copy.deepcopy(observed)
            observed.vm.resched = False
        return observed
