import re
import sqlite3
from pathlib import Path

import pytest

from tests.console.cloud import ask
from tests.runtime.small_cloud import cloud, host, now, settle, until, vm, where
from tests.tenants.farm import app_state, farm, gang, member, members, memory, states_of, used
from vmplan import Application, Controller, InputError, Queue, Quota
from vmplan.planners.placement import placer
from vmplan.tenants.application import TRANSITIONS
from vmplan.tenants.progress import RETENTION
from vmplan.testing import FakeDriver, MemoryStore


@pytest.mark.case("P16")
async def test_an_application_completes_when_its_only_request_is_cancelled():
    async with farm(FakeDriver(), {}, ["a"]) as c:
        assert c.application("a").state == "new"
        await c.request([member("a.0")])
        assert c.application("a").state == "accepted"
        await c.release(["a.0"])
        assert c.application("a").state == "completing"


@pytest.mark.case("P16")
async def test_an_application_runs_until_its_last_vm_is_confirmed_gone():
    async with farm(FakeDriver(5), {"h1": 4}, ["a"]) as c:
        events = c.events()
        await c.request([member("a.0")])
        await c.idle()
        await c.withdraw(["a.0"])
        await c.release(["a.0"])
        assert (app_state(c, "a"), used(c, user="a")) == (("running", True), 1)
        assert await states_of(events, "a", "completing") == ["accepted", "running", "completing"]
        assert (c.usage(user="a"), c.account(user="a").applications) == ({}, 0)
        assert (await states_of(events, "a", "completed"), now()) == (["completed"], 40)


async def test_a_confirmation_leaves_assumed_alone_and_a_failure_returns_it_once():
    driver = FakeDriver(None)
    async with farm(driver, {"h1": 2, "h2": 2}, ["a"]) as c:

        def split():
            account = c.account(user="a")
            parts = account.pending, account.allocating, account.allocated, account.assumed
            return [part["memory"] for part in parts]

        await c.request(members("a", 2, 2))
        await settle()
        assert split() == [0, 4, 0, 4]
        driver.finish("a.0")
        await settle()
        assert split() == [0, 2, 2, 4]
        driver.finish("a.1", error="no disk")
        await settle()
        await c.report(driver.sent[1].id, "failed")
        assert split() == [2, 0, 2, 2]


async def test_swapping_the_only_placeholder_neither_untracks_nor_completes():
    quotas = [Quota(user="u", applications=1)]
    applications = [gang("g", 1, 2), Application("next", user="u")]
    async with farm(FakeDriver(5), {"h1": 8}, quotas=quotas) as c:
        events = c.events()
        for application in applications:
            await c.add_application(application)
        await c.request([member("g.0"), member("next.0")])
        await until(100)
        assert (app_state(c, "g"), where(c, "next.0")) == (("running", True), ("waiting", None))
        await c.release(["g.0"])
        states = await states_of(events, "g", "completing")
        assert (states, now()) == (["new", "accepted", "running", "completing"], 105)


async def test_an_application_stays_tracked_with_its_group_while_placeholders_outlive_its_vms():
    applications, quotas = [gang("g", 2, 2, timeout=900, groups=["dev"])], [Quota(group="dev")]
    async with farm(FakeDriver(), {"h1": 8}, applications, quotas=quotas) as c:
        await c.request([member("g.0", 2)])
        await c.idle()
        await c.release(["g.0"])
        await c.idle()
        assert (app_state(c, "g"), used(c, group="dev")) == (("completing", True), 2)
        await until(31)
        assert (app_state(c, "g"), c.usage(group="dev")) == (("completed", False), {})


async def test_cancelling_the_last_request_after_the_last_vm_untracks():
    async with farm(FakeDriver(), {"h1": 2}, ["a"]) as c:
        await c.request([member("a.0"), member("a.big", 9)])
        await c.idle()
        await c.release(["a.0"])
        await c.idle()
        assert app_state(c, "a") == ("running", True)
        await c.release(["a.big"])
        assert (app_state(c, "a"), c.account(user="a").applications) == (("completing", False), 0)


async def test_cancelling_the_last_request_does_not_complete_a_gang_that_holds_room():
    driver = FakeDriver()
    async with farm(driver, {"h1": 2}, [gang("g", 1, 2)]) as c:
        await c.pause()
        await c.request([member("g.0")])
        await settle()
        await c.release(["g.0"])
        await until(59)
        assert (app_state(c, "g"), used(c, user="u")) == (("running", True), 2)


async def test_a_revived_application_waits_for_a_place_under_the_cap():
    async with farm(FakeDriver(), {"h1": 8}, "ab", queues=[Queue("root", applications=1)]) as c:
        await c.request([member("a.0"), member("b.0")])
        await c.idle()
        await c.release(["a.0"])
        await c.idle()
        await c.request([member("a.1")])
        await c.idle()
        assert "queue root runs 1 of its limit of 1 applications" in str(c.explain("a.1"))


async def test_a_gang_that_is_removed_before_it_runs_frees_every_ancestors_place():
    queues = [Queue("root", applications=1), Queue("p", applications=1), Queue("p.b")]
    async with farm(FakeDriver(), {"h1": 4}, "b", running={"h1": [vm("x")]}, queues=queues) as c:
        await c.add_application(gang("g", 2, 2, queue="p.b"))
        await c.idle()
        await c.request([member("b.0")])
        await c.idle()
        assert (app_state(c, "g"), where(c, "b.0")[0]) == (("accepted", True), "waiting")
        await c.remove_application("g")
        await settle()
        assert (where(c, "b.0")[0], c.account(queue="root").applications) == ("running", 1)


async def test_adding_an_application_again_leaves_time_for_the_request_that_follows():
    async with farm(FakeDriver(), {"h1": 4}, "a", running={"h1": [member("a.0")]}) as c:
        await c.release(["a.0"])
        await until(29.9)
        await c.add_application(Application("a", user="a"))
        await until(31)
        await c.request([member("a.1")])
        assert c.application("a").state == "running"


async def test_a_finished_application_refuses_vms_and_expires_across_a_restart():
    store = MemoryStore()
    async with farm(
        FakeDriver(), {"h1": 4}, "a", running={"h1": [member("a.0")]}, store=store
    ) as c:
        await c.release(["a.0"])
        await until(31)
        with pytest.raises(InputError, match=r"VM a\.1: application a is completed; add it again"):
            await c.request([vm("fine"), member("a.1")])
        assert c.vms() == []
    await until(RETENTION)
    async with farm(FakeDriver(), store=store) as c:
        assert c.application("a").state == "completed"
        await until(RETENTION + 31)
        with pytest.raises(InputError, match="unknown application 'a'"):
            c.application("a")


async def test_a_failed_application_whose_vm_turns_up_is_not_replaced_under_it():
    async with farm(FakeDriver(), {"h1": 1}, [gang("g", 2, 1, hard=True)]) as c:
        await c.request([member("g.0")])
        await until(61)
        await c.sync([host("h1", 1)], running={"h1": [member("g.0")]})
        with pytest.raises(InputError, match=r"failed, but has VMs on hosts; .* would terminate"):
            await c.add_application(gang("g", 1, 1))
        await c.remove_application("g")
        await c.idle()
        await c.add_application(gang("g", 1, 1))
        assert c.vms() == []


async def test_someone_without_tenants_meets_none_of_it(monkeypatch):
    monkeypatch.delattr(placer, "TenantScheduler")
    driver = FakeDriver(1)
    async with cloud(driver, {"h1": 4}) as c:
        events = c.events()
        await c.request([vm(name, 2) for name in "abc"])
        await c.idle()
        assert not re.search("queue|application|quota|gang|limit", str(c.explain("c")))
        assert [action.vm for action in driver.sent] == ["a", "b"]
        assert c._writer.state.tenants.accounts.open == {}
    assert "application" not in {event.kind async for event in events}


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (
            "progress = json_set(progress, '$.tracked', json('false'))",
            "application g holds resources, but does not count as running",
        ),
        (
            """placeholders = '[[0, ["members", "h1", "g.7", [["memory", 1000]], true]]]'""",
            "user u has 1 MiB memory assumed, but the sum is 2 MiB memory",
        ),
    ],
)
async def test_check_names_a_mismatch(tmp_path, edit, finding):
    path = tmp_path / "state.db"
    async with Controller.open(path, FakeDriver()) as c:
        await c.add_hosts([host("h1")])
        await c.add_application(gang("g", 1, 2, timeout=9000))
        await c.idle()
        assert c.usage(user="u") == memory(2)
    assert (await ask("check", "--db", path)).exit_code == 0
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute(f"UPDATE applications SET {edit}")
    connection.close()
    result = await ask("check", "--db", path)
    assert (result.exit_code, finding in result.output) == (1, True), result.output


def test_the_manuals_table_of_states_is_the_codes():
    page = (Path(__file__).parents[2] / "docs" / "tenants.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([a-z]+) \| ([a-z]+) \| (.*) \|$", page, re.M)
    assert {(old, new): why for old, new, why in rows} == TRANSITIONS
