import asyncio
import contextlib
import os
import re
import time
from pathlib import Path

import attrs
import pytest

from tests.drivers.opennebula.controller.loopback_oned import (
    DISABLED,
    LoopbackOned,
    Refusal,
    answer,
)
from tests.drivers.opennebula.controller.loopback_vm import FILESYSTEM, GPU, PINNED
from vmplan import VM, Action, ActionFailed, InputError, Outcome, VmplanError
from vmplan.drivers.backend import find_driver
from vmplan.drivers.opennebula.backend import OpenNebulaSettings, open_driver
from vmplan.drivers.opennebula.controller import offer_source, sender, spool
from vmplan.drivers.opennebula.controller.mutations import Mutations
from vmplan.drivers.opennebula.controller.resched import ReschedFlags
from vmplan.drivers.opennebula.controller.rpc import Oned
from vmplan.formats.settings_file import read_settings
from vmplan.testing import DriverConformance

pytestmark = pytest.mark.real_time

DEPLOY = attrs.evolve(Action.deploy("0", host="1"), id=1)
MIGRATE = attrs.evolve(Action.migrate("0", source="0", host="1"), id=2)


@pytest.fixture
def oned(tmp_path, monkeypatch):
    monkeypatch.setenv("ONE_LOCATION", str(tmp_path))
    monkeypatch.setattr(sender, "START_TIMEOUT", 600)
    monkeypatch.setattr(sender, "_QUICK_POLLS", (0, 0))
    return LoopbackOned(tmp_path)


@contextlib.asynccontextmanager
async def driving(oned, **more):
    async with (
        oned.serving() as settings,
        open_driver(settings | more, oned.spool.parent) as driver,
    ):
        yield driver


async def finish(driver, action):
    outcome = await driver.apply(action)
    while outcome is Outcome.RUNNING:
        outcome = await driver.probe(action)
    return outcome


class TestConformance(DriverConformance):
    hosts, vm, broken_vm, poll = ("0", "1"), "0", "1", 0.02

    @pytest.fixture(autouse=True)
    def _cloud(self, oned):
        self.oned = oned
        oned.create()
        oned.create(broken=True)
        oned.schedule()

    def open_driver(self):
        return driving(self.oned)


async def test_a_deploy_names_its_datastore_and_networks_and_enforces_capacity(oned):
    oned.datastores = {100: 50, 101: 5000, 102: 9000}
    oned.leases = {4: 1, 5: 0, 6: 1}
    vm = oned.create(disk=100, nics=2, datastores=[100, 101])
    oned.schedule()
    async with driving(oned) as driver:
        assert await finish(driver, DEPLOY) is Outcome.DONE
    assert [call[:4] for call in oned.sent("vm.deploy")] == [(0, 1, True, 101)]
    assert sorted(vm.networks.values()) == [4, 6]


@pytest.mark.parametrize("anew", [False, True])
async def test_the_last_disk_space_is_not_promised_twice(oned, anew):
    oned.datastores = {100: 150}
    oned.create(disk=100)
    oned.create(disk=100)
    oned.schedule()
    request = (oned.spool / "request").read_bytes()
    async with driving(oned) as driver:
        await finish(driver, DEPLOY)
        if anew:  # One that oned wrote before it heard of the deploy.
            (oned.spool / "late").write_bytes(request)
            (oned.spool / "late").replace(oned.spool / "request")
        with pytest.raises(ActionFailed, match=r"system datastore.* 100 MB to spare"):
            await driver.apply(attrs.evolve(DEPLOY, vm="1"))
    assert len(oned.sent("vm.deploy")) == 1


def _edit(oned, vm):
    vm.requirement = "ID = 2"


def _age(oned, vm):
    os.utime(oned.spool / "request", (0, time.time() - spool.MAX_AGE - 1))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda oned, vm: None, "oned does not allow it on host 1; it allows 0, 2"),
        (lambda oned, vm: oned.hosts.update({1: DISABLED}), "host 1 takes no VMs"),
        (lambda oned, vm: oned.hosts.pop(1), r"Error getting host \[1\]"),
        (lambda oned, vm: setattr(vm, "state", "HOLD"), "VM 0 is not pending"),
        (lambda oned, vm: oned.vms.clear(), "VM 0 is not in oned"),
        (_edit, "oned listed no hosts for it"),
        (_age, "oned listed no hosts for it .* write into"),
        (lambda oned, vm: (oned.spool / "request").write_text("?!?!"), "neither base64 nor XML"),
    ],
)
async def test_a_deploy_that_oned_has_not_allowed_is_never_sent(oned, monkeypatch, change, why):
    monkeypatch.setattr(offer_source, "CANDIDATES_TIMEOUT", 0)
    vm = oned.create(allowed=[0, 2] if "allows" in why else None)
    oned.schedule()
    change(oned, vm)
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match=why) as raised:
            await driver.apply(DEPLOY)
    assert oned.sent("vm.deploy") == []
    assert raised.value.blame != "host"


async def test_a_deploy_waits_for_a_list_that_is_yet_to_come(oned):
    oned.create()
    async with driving(oned) as driver:
        deploy = asyncio.create_task(finish(driver, DEPLOY))
        while len(oned.sent("vm.info")) < 2:
            await asyncio.sleep(0.01)
        oned.schedule()
        assert await deploy is Outcome.DONE


async def test_oneds_refusal_is_the_failures_text(oned):
    oned.create(cpu=64)
    oned.schedule()
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="Not enough CPU: 6400/800") as raised:
            await driver.apply(DEPLOY)
    assert raised.value.blame == "nobody"


@pytest.mark.parametrize("action", [DEPLOY, MIGRATE])
@pytest.mark.parametrize(
    ("methods", "refusal", "blame"),
    [
        (["vm.deploy", "vm.migrate"], Refusal("limit of 2 reached for VMS quota", 512), "nobody"),
        (["vm.deploy", "vm.action"], Refusal("oned cluster in election mode", 8192), "nobody"),
        (["vm.info"], Refusal("no leader found", 8192), "nobody"),
        (["host.info"], Refusal("zone disabled", 8192), "nobody"),
        (["vm.deploy", "vm.migrate"], Refusal("No free VNC ports available"), "nobody"),
        (["vm.deploy", "vm.migrate"], Refusal("shareable disks are not supported"), "vm"),
    ],
)
async def test_a_refusal_never_blames_the_host(oned, action, methods, refusal, blame):
    vm = oned.create(on=action.source and 0)
    oned.schedule()
    oned.refusals = dict.fromkeys(methods, refusal)
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match=refusal.text) as raised:
            await driver.apply(action)
    assert (raised.value.blame, vm.resched) == (blame, False)


async def test_a_vm_whose_template_cannot_be_read_can_still_be_terminated(oned):
    oned.create(on=0, cpu="many")
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="cannot be read: CPU must be a number"):
            await driver.apply(MIGRATE)
        assert await finish(driver, Action.terminate("0", host="0")) is Outcome.DONE


async def test_a_refusal_that_an_earlier_send_caused_is_no_failure(oned):
    oned.create()
    oned.schedule()
    host_info = oned._host_info

    def overtake(*arguments):
        oned._vm_deploy(0, 1, True, 100, "")
        return host_info(*arguments)

    oned._host_info = overtake
    async with driving(oned) as driver:
        assert await finish(driver, DEPLOY) is Outcome.DONE
    assert len(oned.sent("vm.deploy")) == len(oned.vms[0].history) == 1


@pytest.mark.parametrize(("fault", "found"), [("lose", Outcome.RUNNING), ("drop", Outcome.UNKNOWN)])
async def test_a_call_without_an_answer_is_neither_failed_nor_absent(oned, fault, found):
    oned.create(held=True)
    oned.schedule()
    oned.faults["vm.deploy"] = [fault]
    async with driving(oned) as driver:
        with pytest.raises(VmplanError, match=r"did not answer vm\.deploy"):
            await driver.apply(DEPLOY)
        assert await driver.probe(DEPLOY) is found


@pytest.mark.parametrize("code", [256, 512])
async def test_not_being_let_in_is_no_verdict_on_an_action(oned, code):
    oned.faults["vm.info"] = [answer(False, "no", code)]
    async with driving(oned) as driver:
        with pytest.raises(VmplanError):
            await driver.probe(DEPLOY)


@pytest.mark.parametrize(
    ("state", "setting", "live"),
    [("RUNNING", True, True), ("RUNNING", False, False), ("POWEROFF", True, False)],
)
async def test_a_migration_asks_oned_for_its_list_first(oned, state, setting, live):
    vm = oned.create(on=0, state=state)
    async with driving(oned, live=setting) as driver:
        assert await finish(driver, MIGRATE) is Outcome.DONE
    assert oned.sent("vm.action") == [("resched", 0)]
    assert oned.sent("vm.migrate") == [(0, 1, live, True, 100, 0)]
    assert (vm.host, vm.state, vm.resched) == (1, state, False)


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        ({"allowed": [0, 2]}, "oned does not allow it on host 1; it allows 2"),
        ({"allowed": [0, 2], "resched": True}, "oned does not allow it on host 1"),
        ({"allowed": [0]}, "No host meets SCHED_REQUIREMENTS"),
        ({"locked": True}, "it is locked in oned"),
        ({"template": PINNED}, "no NUMA-pinned VM live"),
        ({"template": GPU}, "has PCI devices"),
        ({"template": FILESYSTEM}, "FILESYSTEM disk"),
        ({"state": "UNKNOWN"}, "once its host is surely down"),
    ],
)
async def test_a_forbidden_migration_is_not_sent_and_leaves_the_flag_as_it_was(oned, facts, why):
    vm = oned.create(on=0, **facts)
    oned.schedule()
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match=why) as raised:
            await driver.apply(MIGRATE)
    assert (oned.sent("vm.migrate"), vm.resched) == ([], "resched" in facts)
    assert raised.value.blame == "nobody"


async def test_a_resched_that_was_called_off_moves_nothing(oned):
    oned.create(on=0)
    planned = attrs.evolve(MIGRATE, spec=VM("0", {"cpu": 1}, hosts=["1", "2"]))
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="no longer flagged"):
            await driver.apply(planned)
    assert oned.sent("vm.action") == oned.sent("vm.migrate") == []


@pytest.mark.parametrize("flagged", [False, True])
async def test_a_vm_whose_host_falls_silent_meanwhile_is_not_booted_twice(oned, flagged):
    vm = oned.create(on=0, resched=flagged)
    host_info = oned._host_info

    def fall_silent(*arguments):
        oned.kill(0)
        return host_info(*arguments)

    oned._host_info = fall_silent
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="may still run"):
            await driver.apply(MIGRATE)
    assert (oned.sent("vm.migrate"), vm.resched) == ([], False)


async def test_a_stop_while_a_migration_waits_for_its_list_lowers_the_flag(oned):
    vm = oned.create(on=0)
    oned.schedule = lambda: None
    async with driving(oned) as driver:
        migration = asyncio.create_task(driver.apply(MIGRATE))
        while not vm.resched:
            await asyncio.sleep(0.01)
        migration.cancel()
        await asyncio.wait([migration])
    assert not vm.resched


async def test_a_migration_that_returns_to_running_on_its_source_has_failed(oned):
    oned.create(on=0, broken=True)
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="it is back on host 0"):
            await finish(driver, MIGRATE)


async def test_an_accepted_call_that_leaves_no_trace_has_failed(oned, monkeypatch):
    monkeypatch.setattr(sender, "START_TIMEOUT", 0)
    oned.create(on=0, held=True)
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="accepted it, but the VM is as it was"):
            await finish(driver, Action.poweroff("0", host="0"))


@pytest.mark.parametrize("vm", ["web", "-1", "00", "\u0663", "4294967296"])
async def test_a_vm_that_cannot_be_oneds_fails_without_a_call(oned, vm):
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match="is not one of oned's IDs"):
            await driver.apply(Action.terminate(vm, host="0"))
    assert oned.calls == []


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"timeout": 0}, "timeout must be above zero"),
        ({"interval": "soon"}, "interval: must be a number"),
        ({"password": "x"}, "unknown key 'password'"),
        ({"endpoint": "http://me:x@127.0.0.1"}, "endpoint: it must hold no credentials"),
        ({"spool": " "}, "spool must not be empty"),
    ],
)
async def test_bad_settings_are_refused_by_name(oned, settings, why):
    with pytest.raises(InputError, match=why):
        async with driving(oned, **settings):
            pass


def test_the_defaults_come_from_opennebulas_own_variables(monkeypatch):
    monkeypatch.setenv("ONE_AUTH", "secrets/one")
    monkeypatch.setenv("ONE_XMLRPC", "https://front.invalid/RPC2")
    found = OpenNebulaSettings(spool="spool")
    assert (found.auth, found.endpoint) == ("secrets/one", "https://front.invalid/RPC2")


async def test_the_manuals_settings_open_the_driver_and_name_every_key(oned):
    page = (Path(__file__).parents[4] / "docs" / "opennebula-controller.md").read_text("utf-8")
    path = oned.spool.parent / "vmplan.toml"
    path.write_text(page.partition("```toml\n")[2].partition("```")[0])
    driver = read_settings(path).driver
    assert find_driver(driver.name) is open_driver
    oned.create()
    oned.schedule()
    async with driving(oned, **driver.settings) as opened:
        assert await finish(opened, DEPLOY) is Outcome.DONE
    table = page.partition("## Settings")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.M) == list(attrs.fields_dict(OpenNebulaSettings))


async def test_a_flag_that_is_raised_while_it_is_being_lowered_stays_ours(oned):
    vm = oned.create(on=0)
    async with oned.serving() as served:
        flags = ReschedFlags(Mutations(Oned(served["endpoint"], oned.auth, 600)))
        await flags.mark(0)
        await asyncio.gather(flags.clear(0), flags.mark(0))
    assert (vm.resched, flags.ours) == (True, {0})


async def test_a_probe_of_an_open_apply_says_running_and_takes_no_flag_for_its_own(oned):
    vm = oned.create(on=0, resched=True)  # The operator's flag.
    async with driving(oned) as driver:
        migration = asyncio.create_task(driver.apply(MIGRATE))
        while len(oned.sent("vm.info")) < 2:
            await asyncio.sleep(0.01)
        assert await driver.probe(MIGRATE) is Outcome.RUNNING
        assert (driver.flags.ours, driver.busy_since(10**12)) == (set(), {vm.id})
        oned.schedule()
        assert await migration in (Outcome.RUNNING, Outcome.DONE)
