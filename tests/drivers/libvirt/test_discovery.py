"""Polls at awkward moments, which cannot be arranged on real hosts."""

import asyncio
import contextlib

import anyio
import pytest

from tests.drivers.libvirt.samples import domain
from vmplan import VM, Controller
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.observation import HostInfo
from vmplan.drivers.libvirt.settings import HostSettings, LibvirtSettings
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.libvirt

WEB = VM("web", {"cpu": 1}, conflicts=["db"])


class SlowClient:
    """It reports the domains that it had when the poll began."""

    def __init__(self, name, seconds):
        self.id, self.seconds = name, seconds
        self.settings = HostSettings(id=name, uri=f"test:///{name}")
        self.last = self.poll_error = None
        self.changed = asyncio.Event()
        self.cpus, self.wanted = {}, ()

    async def poll(self):
        domains = {
            name: domain(name, resources={"cpu": cpus}, definition=None, fault="none is needed")
            for name, cpus in self.cpus.items()
        }
        host_info = HostInfo(anyio.current_time(), {"cpu": 8}, domains)
        await anyio.sleep(self.seconds)
        self.last = host_info


@contextlib.asynccontextmanager
async def watched(folder):
    from vmplan.drivers.libvirt.context import DriverContext
    from vmplan.drivers.libvirt.discovery import Discovery

    h1, h2 = SlowClient("h1", 0.1), SlowClient("h2", 9)
    h1.cpus["web"] = 1
    async with Controller.open(":memory:", FakeDriver()) as controller:
        settings = LibvirtSettings(hosts=[h1.settings, h2.settings], interval=1)
        discovery = Discovery(
            DriverContext(settings, {"h1": h1, "h2": h2}, Archive(folder)), controller
        )
        task = asyncio.create_task(discovery.run())
        await anyio.sleep(21)
        await controller.update([WEB])
        yield controller, h1, h2
        task.cancel()


async def test_a_domain_moved_by_hand_between_two_polls_keeps_its_rules(tmp_path):
    async with watched(tmp_path) as (controller, h1, h2):
        h1.cpus, h2.cpus = {}, h1.cpus
        await anyio.sleep(60)
        assert (controller.vm("web"), controller.explain("web").host) == (WEB, "h2")
        h2.cpus = {}
        await anyio.sleep(60)
        assert controller.vm("web") is None


async def test_a_domain_enlarged_by_hand_is_counted_at_its_new_size(tmp_path):
    async with watched(tmp_path) as (controller, h1, _):
        h1.cpus["web"] = 3
        await anyio.sleep(30)
        assert (controller.vm("web"), controller.host("h1").allocated) == (WEB, {"cpu": 3})
