"""An operator's jobs in `vmplan top`, by keys alone."""

import asyncio
import contextlib

import pytest

from tests.console.cloud import able, cloud, stopped_cloud, vmplan
from tests.console.top.keyboard import top
from vmplan import VM, ActionFailed, Controller, Host, Limits

pytestmark = pytest.mark.real_time


@pytest.fixture
def db(tmp_path):
    return tmp_path / "state.db"


@contextlib.asynccontextmanager
async def farm(db, driver=None, **options):
    """`a`, `b` and `c` run on h1, and h2 is empty."""
    async with Controller.open(db, driver or able(), tick=0.01, **options) as controller:
        await controller.add_hosts([Host(name, {"cpu": 8}) for name in ("h1", "h2")])
        await controller.adopt([VM(name, {"cpu": 2}) for name in "abc"], host="h1")
        yield controller


async def test_find_why_a_vm_waits(db):
    async with cloud(db), top(db) as ui:
        await ui.sees("huge .*no host has room; the nearest, h2, lacks 3 cpu")
        await ui.press("3")
        await ui.filter("waiting hu")
        assert "huge" in ui.cursor
        await ui.press("enter")
        await ui.sees("huge is waiting.*size: 10 cpu.*rule: none.*no host has room")
        await ui.press("escape", "escape")
        await ui.sees("VMs 6 ─")


async def test_drain_a_host_and_watch_it_end(db):
    driver = able(None)
    async with farm(db, driver) as controller, top(db) as ui:
        await ui.press("2", "enter")
        await ui.sees("h1 in cluster default is active")
        await ui.press("d")
        await ui.sees(r"Drain h1\?.*h1 would be empty after 3 moves.* a h1 h2 .*y yes")
        await ui.press("n")
        assert controller.host("h1").state == "active"
        await ui.press("d")
        await ui.sees("y yes")
        await ui.press("y")
        for gone, vm in enumerate("abc"):
            await ui.sees(f"{gone} of 3 VMs have left h1; moving.* {vm} running .*applying")
            driver.finish(vm)
        await ui.sees("3 of 3 VMs have left h1; done")
        await ui.press("escape")
        assert "drained" in ui.cursor
        await ui.press("u")
        await ui.sees("h1 is being drained.*y yes")
        await ui.press("y")
        await ui.sees("h1 default active")


async def test_find_a_failed_vm_and_retry_it(db):
    driver = able(failing={"job": ActionFailed("no such image", retry=False)})
    async with farm(db, driver) as controller, top(db) as ui:
        await controller.request([VM("job", {"cpu": 1})])
        await ui.sees("parked job .*no such image")
        driver.failing.clear()
        assert "job" in ui.cursor
        await ui.press("r")
        await ui.sees("4 running.*Waits and trouble none")
        assert controller.explain("job").state == "running"


async def test_propose_a_rebalancing_and_approve_it(db):
    async with farm(db, limits=Limits(manual=["default"])) as controller, top(db) as ui:
        await ui.press("2", "b")
        await ui.sees(r"Rebalance default\?.*h1 -> h2.*y yes")
        await ui.press("y", "1")
        await ui.sees("approve plan 1 it would optimize cluster default in 1 action")
        assert controller.host("h2").vms == []
        await ui.press("home", "a")
        await ui.sees(r"Approve plan 1\?.*migrate \w h1 -> h2.*y yes")
        await ui.press("y")
        await ui.sees("1/1 done")
        assert len(controller.host("h2").vms) == 1


async def test_move_stop_and_start_a_vm(db):
    async with farm(db) as controller, top(db) as ui:
        await ui.press("3", "down", "m", *"h9", "enter")
        await ui.sees("unknown host 'h9'.*esc close")
        await ui.press("y", "m", *"h2", "enter")
        await ui.sees(r"Move b to h2\?.*y yes")
        await ui.press("y")
        await ui.sees(r"b running \w+ h2")
        await ui.press("x")
        await ui.sees(r"Stop b\?.*y yes")
        assert controller.explain("b").state == "running"
        await ui.press("y")
        await ui.sees("b off")
        await ui.press("s")
        await ui.sees("b running")


async def test_abort_an_action_pause_and_cordon(db):
    async with cloud(db) as (controller, driver), top(db) as ui:
        await ui.press("4")
        await ui.filter("state=applying")
        await ui.press("A")
        await ui.sees(r"Abort #2\?.*y yes")
        await ui.press("y")
        await ui.sees("Actions 0 of|#3")
        assert [action.id for action in driver.aborted] == [2]
        await ui.press("p")
        await ui.sees("y yes")
        await ui.press("y")
        await ui.sees("PAUSED.*p resume")
        await ui.press("2", "c")
        await ui.sees("h1 .*cordoned")
        assert controller.status().paused


async def test_a_yes_that_is_typed_before_the_preview_shows_does_nothing(db):
    async with farm(db) as controller, top(db) as ui:
        async with ui.app._commands._operators.previews._lock:
            await ui.press("3", "x", "y")
        await ui.sees(r"Stop a\?.*y yes")
        assert controller.status().plans == []


async def test_the_cursor_stays_on_its_vm_while_others_come(db):
    async with farm(db) as controller, top(db) as ui:
        await ui.press("3", "down")
        await controller.adopt([VM("aa", {"cpu": 1})], host="h2")
        await ui.sees("aa running")
        assert ui.cursor.split()[0] == "▌b"


async def test_a_word_that_is_typed_by_habit_changes_nothing(db):
    async with farm(db) as controller, top(db) as ui:
        await ui.press("2", *":svc", "enter", "d")
        await ui.sees("y yes")
        await ui.press(*"ey", *":vm", "enter")
        await ui.sees("VMs 3")
        assert controller.host("h1").state == "active"


async def test_a_key_is_refused_once_if_another_row_has_come_under_the_cursor(db):
    async with farm(db) as controller, top(db) as ui:
        await ui.press("2")
        await ui.filter("active")
        await ui.press("c")
        await ui.sees("1 of 2")
        await ui.press("c")
        assert "another row has come under the cursor" in ui.text
        assert controller.host("h2").state == "active"
        await ui.press("c")
        await ui.sees("0 of 2")


async def test_a_question_is_withdrawn_if_its_host_comes_back(db):
    async with farm(db) as controller, top(db) as ui:
        hosts = [usage.host for usage in controller.hosts()]
        await controller.sync(hosts, unreachable={"h1": "no answer"})
        await ui.sees("unreachable h1")
        await ui.press("F")
        await ui.sees(r"Fence h1\?.*y yes")
        await controller.sync(hosts)
        await ui.sees("is withdrawn: it is active now")
        await ui.press("y")
        assert not controller.host("h1").fenced


async def test_a_move_goes_to_the_host_that_its_preview_named(db):
    async with farm(db) as controller, top(db) as ui:
        await ui.press("3", "m", "enter")
        await ui.sees("from h1 to h2.*y yes")
        await controller.add_hosts([Host("h0", {"cpu": 64})])
        await ui.press("y")
        await ui.sees(r"a running \w+ h2")


async def test_read_only_offers_no_key_that_acts(db):
    async with farm(db) as controller, top(db, read_only=True) as ui:
        await ui.press("2", "c", "d", "y", "p", "y", "3", "x", "y", "s")
        assert "read-only" in ui.text
        assert ui.lines[-1].split() == [
            "enter",
            "open",
            "/",
            "filter",
            "<",
            ">",
            "sort",
            "?",
            "help",
            "q",
            "quit",
        ]
        assert (controller.host("h1").state, controller.status().plans) == ("active", [])


def test_a_dead_controllers_database_is_shown_and_every_command_asks_first(db):
    async def look():
        async with top(db) as ui:
            await ui.sees("NOT RUNNING.*failed bad .*disk is")
            await ui.press("2", "c")
            await ui.sees("queued for its start.*y yes")
            await ui.press("y", "1")
            await ui.sees("queued for the next start: cordon h1")

    stopped_cloud(db)
    asyncio.run(look())


async def test_an_outage_of_the_database_is_told_and_outlasted(db):
    async with farm(db):
        pass
    async with top(db) as ui:
        away = db.rename(db.with_suffix(".away"))
        await ui.sees("out of date, and trying again: no such database")
        away.rename(db)
        await ui.sees("NOT RUNNING")


def test_it_needs_a_terminal(db):
    result = vmplan("top", "--db", stopped_cloud(db))
    assert (result.exit_code, "needs a terminal" in result.stderr) == (2, True)


async def test_a_key_that_cannot_act_says_why(db):
    async with farm(db):
        async with top(db, (60, 24), read_only=True) as ui:
            await ui.press("3", "x")
            assert ui.text.startswith("read-only vmplan")
            assert "x (stop) is off, since top was started with --read-only" in ui.text
        async with top(db) as ui:
            await ui.press("2", "x")
            assert "x (stop) needs a VM under the cursor" in ui.text


async def test_the_overview_and_the_hosts_agree_on_a_drain_that_waits_or_is_blocked(db):
    driver = able(failing={"a": "no"})
    async with farm(db, driver, clock=lambda: 100) as controller, top(db, (120, 24)) as ui:
        await controller.drain("h1")
        await ui.sees("2/3 waiting to try a again")
        await ui.press("2")
        await ui.sees("2 of 3 VMs have left; waiting to try a again")
        await controller.drain("h2")
        await ui.sees("0 of 2 VMs have left; blocked")
