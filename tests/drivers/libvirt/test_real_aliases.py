"""Two entries of the settings that reach one daemon, and two daemons that look like one."""

import asyncio

import pytest

from tests.drivers.libvirt.daemons import GUEST, settings
from tests.drivers.libvirt.test_real_driver import UUID
from tests.drivers.libvirt.test_trial_hosts import until
from tests.service.reloaded import reloadable
from vmplan import VM, Controller, Host, Unmanaged
from vmplan.testing import FakeDriver

pytestmark = [pytest.mark.libvirt, pytest.mark.real_time, pytest.mark.timeout(300)]

ASIDE = "h3 is set aside, since it reaches the same libvirt daemon as h1"


class Name:
    """A way to a daemon that can be changed, as a name in the DNS can."""

    def __init__(self, host, path):
        self.settings = {"id": host, "uri": f"qemu+unix:///session?socket={path}"}
        self._path = path

    def point_at(self, daemon):
        self._path.unlink(missing_ok=True)
        self._path.symlink_to(daemon.folder / "run/libvirt/libvirt-sock")


@pytest.fixture
def name(hosts):
    path = hosts[0].folder.parent / "name"
    yield lambda host: Name(host, path)
    path.unlink(missing_ok=True)


@pytest.fixture
def clones(hosts):
    """The two hosts, with one host UUID."""
    h1, h2 = hosts
    own = h2.config.read_text()
    h2.config.write_text(h1.config.read_text())
    h2.kill()
    h2.ready()
    yield hosts
    h2.config.write_text(own)
    h2.kill()


def driver(*entries):
    return {"name": "libvirt", **settings([]), "hosts": entries}


def alias_of(daemon):
    return {"id": "h3", "uri": f"{daemon.uri}&no_tty=1"}


def define(daemon, vm, more=""):
    return daemon.ready().defineXML(GUEST.format(f"<name>{vm}</name>{more}", ""))


def alerts(controller):
    return " ".join(controller.status().alerts.values())


def books(controller):
    return {each.host.id: [*each.vms, *each.unmanaged] for each in controller.hosts()}


@pytest.mark.parametrize("guests", [{}, {"a": "off"}, {"a": "running"}], ids=str)
async def test_an_alias_is_refused_at_a_reload_and_set_aside_at_a_start(hosts, tmp_path, guests):
    h1, _ = hosts
    for vm, state in guests.items():
        domain = define(h1, vm)
        if state == "running":
            domain.create()
    good, bad = driver(h1.settings()), driver(alias_of(h1), h1.settings())
    async with reloadable(tmp_path, good) as service:
        await until(lambda: books(service.controller) == {"h1": list(guests)})
        assert "h3 reaches the same libvirt daemon as h1" in await service.reload(bad)
    async with reloadable(tmp_path, bad) as service:
        controller = service.controller
        await until(lambda: ASIDE in alerts(controller))
        await controller.request([VM("b", {"cpu": 1})])
        await controller.wait_for("b")
        assert list(controller.status().alerts) == ["libvirt hosts"]
        assert await service.reload(good) == ""
        await until(lambda: not alerts(controller))
        assert books(controller) == {"h1": [*guests, "b"]}
    assert h1.domains() == guests | {"b": "running"}


async def test_an_alias_that_answers_only_later_is_set_aside(hosts, name, tmp_path):
    (h1, _), h3 = hosts, name("h3")
    define(h1, "a").create()
    async with reloadable(tmp_path, driver(h1.settings())) as service:
        await until(lambda: service.controller.vm("a"))
        assert await service.reload(driver(h3.settings, h1.settings())) == ""
        h3.point_at(h1)
        await until(lambda: ASIDE in alerts(service.controller))
        assert (books(service.controller), h1.domains()) == ({"h1": ["a"]}, {"a": "running"})


async def test_an_alias_does_not_stand_in_for_a_host_that_has_yet_to_answer(hosts, name, tmp_path):
    (daemon, _), h1 = hosts, name("h1")
    define(daemon, "a").create()
    async with reloadable(tmp_path, driver(daemon.settings())) as service:
        await until(lambda: service.controller.vm("a"))
    async with reloadable(tmp_path, driver(alias_of(daemon), h1.settings)) as service:
        await until(
            lambda: "h3 is set aside, since it runs the VMs of h1" in alerts(service.controller)
        )
        h1.point_at(daemon)
        await until(lambda: ASIDE in alerts(service.controller))
        assert (books(service.controller), daemon.domains()) == ({"h1": ["a"]}, {"a": "running"})


async def test_a_host_whose_name_goes_astray_keeps_its_vms_and_comes_back(hosts, name, tmp_path):
    (h1, h2), h3 = hosts, name("h3")
    define(h2, "b").create()
    h3.point_at(h2)
    both = driver(h3.settings, h1.settings())
    async with reloadable(tmp_path, both) as service:
        controller = service.controller
        await until(lambda: books(controller) == {"h1": [], "h3": ["b"]})
        h3.point_at(h1)
        h2.kill()
        await until(lambda: ASIDE in alerts(controller))
        assert books(controller) == {"h1": [], "h3": ["b"]}
        assert "cannot be removed while it has b" in await service.reload(driver(h1.settings()))
        await asyncio.to_thread(h2.ready)
        h3.point_at(h2)
        assert await service.reload(both) == ""
        await until(lambda: not alerts(controller) and controller.host("h3").state == "active")
        assert controller.explain("b").state == "running"


async def test_what_is_recorded_on_an_alias_passes_to_the_host_that_is_kept(hosts, tmp_path):
    h1, _ = hosts
    a, b, c = (VM(vm, {"cpu": 1, "memory": 32}) for vm in "abc")
    for vm in "abc":
        define(h1, vm)
    h1.ready().lookupByName("a").create()
    async with Controller.open(tmp_path / "state.db", FakeDriver()) as controller:
        await controller.sync(
            [Host(host, {"cpu": 8, "memory": 1024}) for host in ("h1", "h3")],
            running={"h1": [a], "h3": []},
            off={"h1": [b], "h3": [c]},
            unmanaged={"h3": [Unmanaged("a", {}, reason="a copy that is paused")]},
        )
    async with reloadable(tmp_path, driver(alias_of(h1), h1.settings())) as service:
        await until(lambda: books(service.controller) == {"h1": ["a", "b", "c"], "h3": []})
        assert await service.reload(driver(h1.settings())) == ""
    assert h1.domains() == {"a": "running", "b": "off", "c": "off"}


async def test_clones_are_two_hosts_and_a_true_copy_is_paused_in_vmplans_name(clones, tmp_path):
    h1, h2 = clones
    async with reloadable(tmp_path, driver(h1.settings())) as service:
        controller = service.controller
        await until(controller.hosts)
        assert await service.reload(driver(h1.settings(), h2.settings())) == ""
        await until(lambda: books(controller) == {"h1": [], "h2": []})
        define(h1, "a", UUID).create()
        await until(lambda: controller.vm("a"))
        copy = h2.ready().createXML(GUEST.format(f"<name>a</name>{UUID}", ""))
        await until(lambda: "its copy on h2 is paused" in alerts(controller))
        assert (h1.domains(), h2.domains()) == ({"a": "running"}, {"a": "paused"})
    h1.clear()
    async with reloadable(tmp_path, driver(h1.settings(), h2.settings())) as service:
        await until(lambda: "vmplan paused it" in str(service.controller.explain("a")))
        copy.resume()
        await until(lambda: service.controller.explain("a").state == "running")
        copy.suspend()
        await until(lambda: "somebody has suspended it" in str(service.controller.explain("a")))


async def test_a_marker_that_a_killed_service_left_is_no_vm_and_is_removed(hosts, tmp_path):
    h1, _ = hosts
    define(h1, "vmplan-marker-0-0")
    async with reloadable(tmp_path, driver(h1.settings(), alias_of(h1))) as service:
        await until(lambda: ASIDE in alerts(service.controller))
        assert service.controller.vms() == []
    await until(lambda: not h1.domains())


async def test_an_alias_that_may_define_nothing_is_set_aside_once_it_shows_a_guest(
    hosts, tmp_path, monkeypatch
):
    import libvirt

    def refuse(*_):
        raise libvirt.libvirtError("access denied")

    h1, _ = hosts
    monkeypatch.setattr("vmplan.drivers.libvirt.calls.shows_marker", refuse)
    async with reloadable(tmp_path, driver(h1.settings(), alias_of(h1))) as service:
        await until(lambda: len(service.controller.hosts()) == 2)
        define(h1, "a").create()
        await until(lambda: ASIDE in alerts(service.controller) and service.controller.vm("a"))
        assert books(service.controller) == {"h1": ["a"], "h3": []}
    assert h1.domains() == {"a": "running"}
