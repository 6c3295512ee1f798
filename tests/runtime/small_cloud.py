"""A controller over a few hosts, and ways to look at it. Sizes are of memory unless named."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

from vmplan import VM, Controller, Host, StoreError
from vmplan.simulation.preview import forecast
from vmplan.testing import MemoryStore


def vm(name, size=1, **options):
    return VM(name, {"memory": size}, **options)


def host(name, size=8, **options):
    return Host(name, {"memory": size}, **options)


def now():
    return asyncio.get_running_loop().time()


async def settle():
    """On the virtual clock: let everything happen that needs no time."""
    await asyncio.sleep(0.001)


async def until(time):
    await asyncio.sleep(time - now())


@contextlib.asynccontextmanager
async def cloud(driver, hosts=None, *, running=None, store=":memory:", **settings):
    """`hosts` maps IDs to sizes, and `running` maps hosts to the VMs that are adopted there."""
    # A timer is always set, so without this a hang would run the virtual clock for ever.
    async with asyncio.timeout(5000), Controller.open(store, driver, clock=now, **settings) as c:
        await c.add_hosts(host(name, size) for name, size in (hosts or {}).items())
        for name, vms in (running or {}).items():
            await c.adopt(vms, host=name)
        yield c


async def previewed(controller, name):
    """`preview_drain` needs a real thread, and the virtual clock has none."""
    stored = await controller._engine.store.load()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(forecast, stored, [], name, now()).result()


def sent(driver):
    return [f"{action.operation} {action.vm} {action.host}" for action in driver.sent]


def books(controller, name):
    """A host's allocated and claimed memory."""
    usage = controller.host(name)
    return usage.allocated["memory"], usage.claimed["memory"]


def where(controller, name):
    explanation = controller.explain(name)
    return "unknown" if explanation.outcome_unknown else explanation.state, explanation.host


def homes(controller):
    """Each known VM's host, or None."""
    return {name: controller.explain(name).host for name in sorted(controller.vms())}


def kinds(controller, name):
    return [reason.kind for reason in controller.explain(name).reasons]


def racked(size=8, **racks):
    """Hosts by ID, each in a rack."""
    return [host(name, size, labels={"rack": rack}) for name, rack in racks.items()]


class Watcher:
    """A filter that notes each time that a cycle looks at a VM that has room."""

    def __init__(self, allow=True):
        self.allow = allow
        self.looks = []

    def __call__(self, vm, hosts):
        self.looks.append((vm.id, round(now(), 1)))
        return self.allow


class FailingStore(MemoryStore):
    """While `broken`, every commit fails, and with `unreadable` every load. Commits take `lag`."""

    broken = unreadable = False
    lag = 0
    commits = 0

    async def commit(self, changes, now):
        self.commits += 1
        await asyncio.sleep(self.lag)
        if self.broken:
            raise StoreError("the disk is full")
        await super().commit(changes, now)

    async def load(self):
        if self.broken and self.unreadable:
            raise StoreError("the disk is gone")
        return await super().load()
