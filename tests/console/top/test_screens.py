"""What `vmplan top` shows: at any size, for any name, and in a real terminal."""

import asyncio
import contextlib
import os
import pty
import select
import sqlite3
import subprocess
import sys

import pytest
from rich.cells import cell_len

from tests.console.cloud import able, cloud
from tests.console.top.keyboard import top
from tests.stores import format_1
from vmplan import VM, Action, Application, Controller, Executor, Gang, Host, Plan, Queue
from vmplan.console.top.worker import in_a_process
from vmplan.stores.client import DatabaseClient

pytestmark = pytest.mark.real_time


@pytest.fixture
def db(tmp_path):
    return tmp_path / "state.db"


async def test_the_first_screen_fits_80_by_24_with_whole_causes_and_its_keys(db):
    async with cloud(db), top(db) as ui:
        for words in (
            "2 placement applying", "open actions 3", "throughput", "wait to start", "Hosts",
            "h1 25%●", "approve plan 1", "disk is [bold]corrupt", "no result by its deadline",
            "h1 is busy with slow", "lacks 3 cpu", "a approve", "q quit",
        ):  # fmt: skip
            assert words in ui.text


async def test_every_screen_is_drawn_at_any_size(db):
    async with cloud(db), top(db) as ui:
        for width, height in (200, 50), (131, 33), (40, 10), (5, 3), (1, 1):
            await ui.pilot.resize_terminal(width, height)
            for keys in ["1"], ["2", "enter"], ["3", "end"], ["4"], ["5", "enter"], ["6", "?"]:
                await ui.press(*keys)
                await ui.app.look()
                assert len(ui.lines) == height
                assert max(map(cell_len, ui.lines)) <= width
                assert height < 10 or "q quit" in ui.lines[-1]


async def test_names_that_hold_markup_or_escape_codes_stay_text(db):
    vm, host = "[bold red]vm[/]", "[link=x]$h:smile:[/link]"
    driver = able(failing={vm: "\x1b[2J\x1b]0;title\x07 [/nothing]"})
    async with Controller.open(db, driver, tick=0.01) as controller, top(db, (200, 50)) as ui:
        await controller.add_hosts([Host(host, {"cpu": 4}, labels={"[i]": "[/b]"})])
        await controller.request([VM(vm, {"cpu": 1})])
        await controller.alert("[red]", "\x1b[31mred")
        await ui.sees("nothing")
        screens = []
        for keys in ["1"], ["2"], ["enter"], ["d"], ["n", "3"], ["enter"], ["m"], ["escape", "6"]:
            await ui.press(*keys)
            await ui.sees("^(?!.*working on it)")
            screens.append(ui.text)
    assert all(vm in screen or host in screen for screen in screens)
    assert "?[2J?]0;title? [/nothing]" in screens[0]
    assert all(screen.isprintable() for screen in screens)


async def test_lists_filter_and_sort(db):
    async with Controller.open(db, able()) as controller, top(db) as ui:
        await controller.add_hosts([Host(name, {"cpu": 64}) for name in ("h1", "h10")])
        await controller.adopt([VM("vm10", {"cpu": 4}), VM("Vm9", {"cpu": 16})], host="h1")
        await controller.adopt([VM("vm2", {"cpu": 8})], host="h10")
        await ui.press("3")
        await ui.sees("vm2")

        def shown():
            return [line[1:].split()[0] for line in ui.lines[4:-2] if line]

        assert shown() == ["Vm9", "vm2", "vm10"]
        await ui.press("<", "<")
        assert ("cpu▼" in ui.text, shown()) == (True, ["Vm9", "vm2", "vm10"])
        await ui.press("I")
        assert shown() == ["vm10", "vm2", "Vm9"]
        for words, found in ("host=h1", "2 of 3"), ("VM9", "1 of 3"), ("!h10 cpu=4", "1 of 3"):
            await ui.filter(words)
            assert found in ui.text
            await ui.press("escape")
        await ui.press("/", "z", "escape")
        assert len(shown()) == 3


async def test_queues_open_with_their_applications(db):
    async with Controller.open(db, able(), queues=[Queue("ci", maximum={"cpu": 4})]) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 8})])
        await controller.add_application(Application("build", user="ann", queue="ci"))
        await controller.adopt([VM("job", {"cpu": 2}, application="build")], host="h1")
        async with top(db) as ui:
            await ui.press("5")
            await ui.filter("ci")
            assert "50%" in ui.cursor
            await ui.press("enter")
            await ui.sees("Applications.*build ann")


async def test_a_gang_that_lacks_room_is_among_the_waits(db):
    async with Controller.open(db, able()) as controller, top(db) as ui:
        await controller.add_hosts([Host("h1", {"cpu": 8})])
        gang = Gang(count=3, resources={"cpu": 4})
        await controller.add_application(Application("train", gang=gang))
        await ui.sees("waiting gang train gang lacks room for its 3")


async def test_a_host_over_its_capacity_is_trouble_and_one_that_is_just_full_is_not(db):
    async with Controller.open(db, able()) as controller, top(db) as ui:
        await controller.add_hosts([Host(name, {"cpu": 4}) for name in ("h1", "h2")])
        await controller.adopt([VM("fits", {"cpu": 4})], host="h1")
        await controller.adopt([VM("large", {"cpu": 6})], host="h2")
        await ui.sees("1 overfull.*overfull h2 over its capacity by 2 cpu")
        assert "d drain" in ui.text
        await controller.add_hosts([Host("h2", {"cpu": 8})])
        await ui.sees("^(?!.*overfull)")


async def test_a_call_that_is_cancelled_ends_its_process_and_holds_up_no_other():
    with in_a_process(asyncio.Event) as worker:
        endless = asyncio.create_task(worker.call(asyncio.Event.wait))
        await asyncio.sleep(0.01)
        endless.cancel()
        with pytest.raises(RuntimeError, match="TypeError"):
            await worker.call(asyncio.Event.wait, "one argument too many")


async def test_it_follows_events_and_loads_the_state_only_once(db, monkeypatch):
    async with Controller.open(db, able()) as controller, top(db) as ui:
        monkeypatch.delattr(DatabaseClient, "snapshot")
        await controller.add_hosts([Host("h1", {"cpu": 8})])
        await controller.request([VM("web", {"cpu": 1})])
        await ui.sees("1 running.*throughput 1.0 a minute")
        await ui.press("3")
        await controller.release(["web"])
        await ui.sees("VMs none")
        await ui.press("6")
        await ui.sees("vm web gone")


async def test_an_executors_database_and_one_of_format_1_are_shown(db, tmp_path):
    async with Executor.open(db, able(None)) as executor, top(db) as ui:
        await executor.submit(Plan([Action.deploy(vm, host="h1") for vm in "ab"]))
        await ui.sees("waiting b .*h1 is busy with a")
        await ui.press("enter")
        await ui.sees("VM b")
    with contextlib.closing(sqlite3.connect(old := tmp_path / "old.db")) as raw:
        raw.executescript(format_1.TEXT.read_text(encoding="utf-8"))
    async with top(old) as ui:
        await ui.press("3")
        await ui.sees("db running")


@pytest.mark.parametrize("command", [["demo", "--top"], ["status", "--watch"]])
async def test_q_ends_it_in_a_real_terminal(db, command):
    def run():
        ours, theirs = pty.openpty()
        terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        env = {**os.environ, "VMPLAN_DB": str(db), "COLUMNS": "100", "LINES": "30"}
        with subprocess.Popen([sys.executable, "-m", "vmplan", *command], env=env, **terminal) as p:
            shown, asked = b"", False
            while p.poll() is None:
                if select.select([ours], [], [], 0.05)[0]:
                    shown += os.read(ours, 1 << 16)
                if not asked and (asked := b"no host has room" in shown):
                    os.write(ours, b"q")
        os.close(ours)
        os.close(theirs)
        return p.returncode, asked, b"Traceback" in shown

    async with cloud(db):
        assert await asyncio.to_thread(run) == (0, True, False)
