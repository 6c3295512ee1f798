"""The calls that an owner's users make. Each is in the journal before it is made, and is made once.

The VMs are few enough that all of them fit while one host is drained.
"""

import asyncio
import itertools
from collections.abc import Awaitable
from random import Random
from typing import Any

from tests.faults.cloud import data_of
from tests.kills.fleet import HOSTS, OWN_OPERATION
from tests.kills.journal import Journal
from vmplan import VM, Controller, HostState, NotFound, Receipt, StoreError

_MOST_VMS = 12
_SIZES = 1, 2, 3
_CALLS = "release", "release", "stop", "start", "reboot", "move", "resize", "perform", "prefetch"


class Users:
    def __init__(self, controller: Controller, journal: Journal, epoch: int, rng: Random) -> None:
        self._controller = controller
        self._journal = journal
        self._epoch = epoch
        self._rng = rng
        self._names = (f"{epoch}.{number}" for number in itertools.count())

    async def tenant(self) -> None:
        rng = self._rng
        while True:
            vms = self._controller.find()
            running = [each.vm.id for each in vms if each.state in ("running", "off")]
            if len(vms) < _MOST_VMS and (not running or rng.random() < 0.3):
                await self._request()
            else:
                await self._call_on(rng.choice(running * 3 + [each.vm.id for each in vms]))
            await asyncio.sleep(rng.uniform(0, 0.015))

    async def operator(self) -> None:
        """Drain one host at a time."""
        controller = self._controller
        while True:
            await asyncio.sleep(self._rng.uniform(0, 0.08))
            if not await self.undrain():
                host = self._rng.choice(list(HOSTS))
                await self._call("drain", host, controller.drain(host))

    async def undrain(self) -> bool:
        """Put the drained hosts back in service. False if there is none."""
        controller = self._controller
        drained = [each.host.id for each in controller.hosts() if each.state != HostState.ACTIVE]
        for host in drained:
            await self._call("undrain", host, controller.undrain(host))
        return bool(drained)

    async def _request(self) -> None:
        name, size = f"vm{next(self._names)}", {"cpu": self._rng.choice(_SIZES)}
        vm = VM(name, size, image=self._image(), data=data_of(name))
        await self._call("request", name, self._controller.request([vm]))

    async def _call_on(self, vm: str) -> None:
        controller, rng = self._controller, self._rng
        is_off = controller.vm_status(vm).state == "off"
        match kind := rng.choice(_CALLS + ("start",) * 8 * is_off):
            case "move":
                await self._call(kind, vm, controller.move(vm, rng.choice([None, *HOSTS])))
            case "resize":
                cpu = rng.choice(_SIZES)
                await self._call(kind, vm, controller.resize(vm, {"cpu": cpu}), cpu=cpu)
            case "perform":
                data = {"token": next(self._names)}
                await self._call(kind, vm, controller.perform(vm, OWN_OPERATION, data), data=data)
            case "prefetch":
                image = self._image()
                await self._call(kind, image, controller.prefetch(image, [rng.choice(list(HOSTS))]))
            case _:
                await self._call(kind, vm, getattr(controller, kind)([vm]))

    def _image(self) -> str:
        """One of a few, which change with the owners, so that there is always one to fetch."""
        return f"image{self._epoch // 2 + self._rng.randrange(2)}"

    async def _call(self, kind: str, subject: str, call: Awaitable[object], **asked: Any) -> None:
        key = next(self._names)
        self._journal.record("call", key=key, kind=kind, subject=subject, **asked)
        try:
            result = await call
        except (NotFound, StoreError) as error:
            self._journal.record("call fails", key=key, error=repr(error))
            return
        accepted = result.accepted if isinstance(result, Receipt) else ()
        actions = [{"id": a.id, "operation": a.operation, "vm": a.vm} for a in accepted]
        self._journal.record("answer", key=key, actions=actions)
