import asyncio
import contextlib
import json
import re
from pathlib import Path
from unittest import mock

import attrs
import pytest

from tests.console.cloud import ask
from tests.stores.postgres_rig import Database
from tests.stores.raw_sql import sql
from vmplan import VM, Action, Controller, Executor, Host, Outcome, Plan, Tuning, preview_drain
from vmplan.console import follow
from vmplan.stores.client import DatabaseClient
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time

PINNED = VM("[red]fixed", {"cpu": 1}, pin="h1")


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    monkeypatch.setenv("VMPLAN_DB", str(tmp_path / "state.db"))
    monkeypatch.setattr(follow, "_POLL_INTERVAL", 0.01)
    return tmp_path / "state.db"


@contextlib.asynccontextmanager
async def fleet(db, driver=None, *more, **settings):
    async with Controller.open(db, driver or FakeDriver(), tick=0.02, **settings) as controller:
        await controller.add_hosts([Host(h, {"cpu": 8}) for h in ("h10", "h1", "h2")])
        await controller.adopt([VM("a", {"cpu": 2}), VM("b", {"cpu": 2}), *more], host="h1")
        yield controller


def tell(*arguments):
    return ask(*arguments, "--wait", 100)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_hosts_lists_state_load_and_reason_in_natural_order(db):
    async with fleet(db, FakeDriver(None)) as controller:
        await controller.cordon("h10")
        await controller.submit(Plan([Action.migrate("a", source="h1", host="h2")]))
    assert (await ask("hosts")).stdout.splitlines() == [
        "host  state     VMs  cpu",
        "h1    active    2     50%",
        "h2    active    0+1   25%",
        "h10   cordoned  0      0%",
    ]
    (closed,) = json.loads((await ask("hosts", "--state", "draining", "--json")).stdout)
    assert (closed["host"]["id"], closed["free"]) == ("h10", {"cpu": 8})
    assert (await ask("hosts", "--cluster", "west")).stderr.endswith("no hosts in cluster 'west'\n")


async def test_text_has_a_hosts_true_condition_and_json_has_it_as_draining(db):
    async with fleet(db) as controller:
        await controller.sync(
            map(Host, ["h10", "h1", "h2"], [{"cpu": 8}] * 3), unreachable={"h2": "down"}
        )
        await controller.fence("h10")
    assert re.search(r"h2 +unreachable .*\nh10 +fenced ", (await ask("hosts")).stdout)
    assert "default is unreachable: down\n" in (await ask("hosts", "h2")).stdout
    assert "hosts: 3 (1 fenced, 1 unreachable)" in (await ask("status")).stdout
    listed = json.loads((await ask("hosts", "--state", "draining", "--json")).stdout)
    assert [host["state"] for host in listed] == ["draining"] * 2
    for state, host in {"fenced": "h10", "unreachable": "h2", "active": "h1"}.items():
        (listed,) = json.loads((await ask("hosts", "--state", state, "--json")).stdout)
        assert listed["host"]["id"] == host
    assert json.loads((await ask("status", "--json")).stdout)["counts"]["hosts_draining"] == 2


@pytest.mark.parametrize("line", ["vms", "vms a", "hosts", "hosts h1", "queues", "actions"])
async def test_old_state_is_shown_with_a_word_on_stderr(db, line, monkeypatch):
    async with fleet(db):
        assert "controller" not in (live := await ask(*line.split(), "--json")).stderr
        monkeypatch.setattr("vmplan.console.status_view.SILENCE", -100)
        assert "SILENT" in (await ask(*line.split())).stderr
    dead = await ask(*line.split(), "--json")
    assert dead.stderr.startswith("no controller is running, so this is the state of ")
    assert (dead.exit_code, type(json.loads(dead.stdout))) == (0, type(json.loads(live.stdout)))


async def test_a_drain_whose_vms_all_back_off_is_said_to_wait(db):
    async with fleet(db, FakeDriver(failing={"a": "no"}), clock=lambda: 100) as controller:
        await controller.drain("h1")
        await controller.idle()
    assert "left h1; waiting to try a again\n" in (await ask("hosts", "h1")).stdout
    assert "1 of 2 VMs have left; waiting to try a again\n" in (await ask("hosts")).stdout
    assert "1/2  waiting to try a again; " in (await ask("status")).stdout


async def test_the_list_of_hosts_shows_a_blocked_drain_without_a_search(db):
    async with fleet(db, None, PINNED):
        await tell("drain", "h1", "--follow")
        await asyncio.sleep(0.1)
    with mock.patch("vmplan.state.state.State.snapshot", side_effect=AssertionError):
        assert "2 of 3 VMs have left; blocked\n" in (await ask("hosts")).stdout
        assert json.loads((await ask("hosts", "--json")).stdout)[0]["note"].endswith("; blocked")


async def test_a_hosts_condition_is_not_said_twice(db):
    async with fleet(db) as controller:
        await controller.drain("h10")
        await controller.cordon("h2")
        hosts = map(Host, ["h10", "h1", "h2"], [{"cpu": 8}] * 3)
        await controller.sync(hosts, unreachable={"h1": "h1: no route", "h2": "down"})
    notes = [host["note"] for host in json.loads((await ask("hosts", "--json")).stdout)]
    assert notes == ["no route", "down; it is also cordoned", ""]
    assert (await ask("hosts", "h10")).stdout.startswith("h10 in cluster default is drained\n")


async def test_the_json_of_vms_has_the_tables_note(db):
    async with fleet(db) as controller:
        await controller.sync([Host("h1", {"cpu": 8})], unreachable={"h1": "down"})
    notes = [vm["note"] for vm in json.loads((await ask("vms", "--json")).stdout)]
    assert notes == ["h1 is unreachable: down"] * 2


async def test_the_json_of_actions_says_why_each_is_open(db):
    async with fleet(db) as controller:
        await controller.pause()
        await controller.stop(["a"])
    (action,) = json.loads((await ask("actions", "--json")).stdout)
    assert "paused" in action["note"]


async def test_several_hosts_are_cordoned_and_undrained_together_or_not_at_all(db):
    async with fleet(db) as controller:
        assert (await tell("cordon", "h1", "h9")).exit_code == 2
        assert controller.host("h1").state == "active"
        assert (await tell("cordon", "h1", "h2")).stdout.count("is cordoned") == 2
        assert (await tell("undrain", "h1", "h9")).exit_code == 2
        assert controller.host("h1").state == "draining"
        assert (await tell("undrain", "h1", "h2")).stdout == "h1 is active\nh2 is active\n"


async def test_one_host_shows_its_accounts_and_what_happens_to_each_vm(db):
    driver = FakeDriver(None)
    async with fleet(db, driver, PINNED) as controller:
        await controller.drain("h1")
        await until(lambda: driver.sent)
    text = " ".join((await ask("hosts", "h1")).stdout.split())
    assert text.startswith("h1 in cluster default is draining 0 of 3 VMs have left")
    assert "░ 8 0 5 0 3 " in text
    assert "[red]fixed running 1 cpu stays: no host can take it: it is pinned" in text
    assert "a running 2 cpu migrate #1 applying, h1 -> h" in text


@pytest.mark.parametrize(
    "command", ["hosts", "cordon", "drain", "drain --dry-run", "undrain", "fence", "decommission"]
)
async def test_an_unknown_host_is_bad_input(db, command):
    async with fleet(db):
        result = await (ask if command == "hosts" else tell)(*command.split(), "h9")
    assert (result.exit_code, "unknown host 'h9'" in result.stderr) == (2, True)


async def test_a_host_goes_out_of_service_and_comes_back(db):
    async with fleet(db) as controller:
        assert (await tell("cordon", "h1")).stdout == "h1 is cordoned; VMs on it: 2\n"
        assert (await tell("undrain", "h1")).stdout == "h1 is active\n"
        refused = await tell("decommission", "h1")
        assert (refused.exit_code, "h1 still has a, b" in refused.stderr) == (2, True)
        fenced = await tell("fence", "h1")
        assert fenced.stdout == "h1 is fenced; VMs that lost their host: a, b\n"
        await controller.idle()
        home = controller.explain("a").host
        assert (await tell("decommission", home, "--fenced")).exit_code == 0
        await controller.idle()
        assert controller.explain("a").host not in (None, "h1", home)


async def test_a_dry_run_shows_moves_blockers_and_the_end_and_changes_nothing(db):
    async with fleet(db, None, PINNED):
        pass
    await ask("cordon", "h10")
    before = [sql(db, f"SELECT * FROM {table}") for table in ("hosts", "actions", "commands")]
    result = await ask("drain", "h1", "--dry-run", "--migration-time", 100)
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "starts  ends    vm  from  to",
        "+0s     +100s   a   h1    h2",
        "+100s   +3m20s  b   h1    h2",
        "[red]fixed stays: no host can take it: it is pinned to h1",
        "dry run: 1 VM would stay on h1 after 2 moves, in about 3m20s",
        "  a migration takes 100s: as given",
    ]
    assert before == [sql(db, f"SELECT * FROM {t}") for t in ("hosts", "actions", "commands")]


async def test_several_hosts_are_previewed_drained_and_followed_together(db):
    async with fleet(db) as controller:
        await controller.adopt([VM("c", {"cpu": 1})], host="h2")
        assert (await tell("drain", "h1", "h9")).exit_code == 2
        assert controller.host("h1").state == "active"
        preview = await ask("drain", "h1", "h2", "--dry-run", "--migration-time", 10)
        assert "dry run: h1, h2 would be empty after 3 moves, in about 30s" in preview.stdout
        assert (preview.exit_code, "makes way" in preview.stdout) == (0, False)
        result = await tell("drain", "h1", "h2", "--follow")
        assert controller.host("h10").vms == ["a", "b", "c"]
        again = await tell("drain", "h1", "h2")
    done = {line for line in result.stdout.splitlines() if line.endswith("done")}
    assert done == {"2 of 2 VMs have left h1; done", "1 of 1 VMs have left h2; done"}
    assert (result.exit_code, again.stdout.count("is drained; VMs on it: 0\n")) == (0, 2)


async def test_one_blocked_host_among_several_is_named_and_the_others_are_followed_on(db):
    async with fleet(db, None, PINNED) as controller:
        await controller.adopt([VM("c", {"cpu": 1})], host="h2")
        preview = await ask("drain", "h2", "h1", "--dry-run")
        result = await tell("drain", "h1", "h2", "--follow", "--json")
    assert (preview.exit_code, "1 VM would stay on h1 after 3 moves" in preview.stdout) == (1, True)
    last = {d["host"]: d["progress"] for d in map(json.loads, result.stdout.splitlines())}
    assert (result.exit_code, last) == (1, {"h1": "blocked", "h2": "done"})


async def test_an_executor_has_no_drain_to_preview(db):
    async with Executor.open(db, FakeDriver()):
        result = await ask("drain", "h1", "--dry-run")
    assert (result.exit_code, "needs a Controller" in result.stderr) == (2, True)


async def test_following_ends_with_0_once_the_host_is_empty(db):
    async with fleet(db) as controller:
        result = await tell("drain", "h1", "--follow")
        assert controller.host("h1").vms == []
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1] == "2 of 2 VMs have left h1; done"


async def test_following_prints_a_moves_progress_when_it_changes(db, monkeypatch):
    driver, seen, look = FakeDriver(slow={"a": None}), [], follow.drain_status
    monkeypatch.setattr(
        follow, "drain_status", lambda *a, **k: seen.append(look(*a, **k)) or seen[-1]
    )
    async with fleet(db, driver) as controller:
        following = asyncio.create_task(tell("drain", "h1", "--follow"))
        await until(lambda: "a" in driver.running)
        for text in "10%", "60%":
            await controller.report(driver.running["a"].id, Outcome.RUNNING, text)
            await until(lambda text=text: any(r.progress == text for d in seen for r in d.applying))
        driver.finish("a")
        assert re.findall(r"moving a to h\d+ \((\d+)%\)", (await following).stdout) == ["10", "60"]


async def test_following_ends_with_1_and_names_the_blockers_once_only_they_are_left(db):
    async with fleet(db, None, PINNED):
        result = await tell("drain", "h1", "--follow", "--json")
    last = json.loads(result.stdout.splitlines()[-1])
    assert (result.exit_code, last["progress"], last["left"]) == (1, "blocked", 1)
    assert [blocker["vm"] for blocker in last["blockers"]] == [PINNED.id]


async def test_following_waits_for_room_that_is_about_to_come_free(db, monkeypatch):
    driver, looks, live = FakeDriver(slow={"old": None}), [], follow._catch_up
    monkeypatch.setattr(follow, "_catch_up", lambda *a: looks.append(a) or live(*a))
    async with fleet(db, driver) as controller:
        await controller.cordon("h10")
        await controller.adopt([VM("old", {"cpu": 8})], host="h2")
        await controller.release(["old"])
        following = asyncio.create_task(tell("drain", "h1", "--follow"))
        await until(lambda: len(looks) > 2 or following.done())
        driver.finish("old")
        assert (await following).exit_code == 0


async def test_following_loads_the_state_only_at_its_start_and_to_confirm_its_end(db, monkeypatch):
    driver, polls, loads = FakeDriver(slow={"a": None}), [], []
    status, load = follow.drain_status, DatabaseClient.snapshot
    monkeypatch.setattr(follow, "drain_status", lambda *a, **k: polls.append(a) or status(*a, **k))
    monkeypatch.setattr(
        DatabaseClient, "snapshot", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    async with fleet(db, driver):
        following = asyncio.create_task(tell("drain", "h1", "--follow"))
        await until(lambda: len(polls) > 3 and "a" in driver.running)
        driver.finish("a")
        assert ((await following).exit_code, len(loads)) == (0, 2)


async def test_following_ends_when_only_the_embedders_filter_keeps_a_vm(db):
    async with Controller.open(db, FakeDriver(), tick=0.02, filters=[lambda *_: False]) as c:
        await c.add_hosts([Host("h1", {"cpu": 8}), Host("h2", {"cpu": 8})])
        await c.adopt([VM("a", {"cpu": 1})], host="h1")
        result = await tell("drain", "h1", "--follow")
    assert (result.exit_code, "a stays: the filter" in result.stdout) == (1, True)


@pytest.mark.parametrize(("wrong", "vms", "code"), [("blocked", [], 0), ("done", [PINNED], 1)])
async def test_following_reads_again_before_it_ends(db, monkeypatch, wrong, vms, code):
    early, status = iter([wrong]), follow.drain_status

    def misleading(*arguments, **options):
        found = status(*arguments, **options)
        return attrs.evolve(found, progress=next(early, found.progress))

    monkeypatch.setattr(follow, "drain_status", misleading)
    async with fleet(db, None, *vms):
        assert (await tell("drain", "h1", "--follow")).exit_code == code


@pytest.mark.parametrize("end", ["called off", "no controller is running"])
async def test_following_ends_with_1_when_nobody_drains_any_more(db, end, monkeypatch):
    driver, live = FakeDriver(None), follow._catch_up
    monkeypatch.setattr(follow, "_catch_up", lambda tail, wait: live(tail, 0.01))
    async with fleet(db, driver) as controller:
        following = asyncio.create_task(tell("drain", "h1", "--follow"))
        await until(lambda: driver.sent)
        if end == "called off":
            await controller.undrain("h1")
            await following
    result = await following
    assert (result.exit_code, end in result.stderr) == (1, True)


async def test_a_drain_that_is_only_queued_is_not_taken_for_complete(db):
    async with fleet(db):
        pass
    result = await ask("drain", "h2", "--follow")
    assert (result.exit_code, "queued for its next start" in result.stdout) == (1, True)


async def test_every_json_field_is_documented(db):
    async with fleet(db, None, PINNED):
        pass
    fields = set()
    for command in ["hosts", "h1"], ["drain", "h1", "--dry-run"]:
        json.loads((await ask(*command, "--json")).stdout, object_hook=fields.update)
    page = (Path(__file__).parents[2] / "docs" / "console.md").read_text("utf-8")
    assert fields - set(re.findall(r"`(\w+)`", page.partition("## JSON")[2])) == {"cpu"}


@pytest.mark.postgres
async def test_hosts_and_previews_know_their_shard(monkeypatch):
    monkeypatch.setenv("VMPLAN_DB", url := Database.empty().url)
    async with (
        Controller.open(url, FakeDriver(), lease=1000) as plain,
        Controller.open(url, FakeDriver(), lease=1000, shard="west") as west,
    ):
        for controller, name in (plain, "p"), (west, "w"):
            await controller.add_hosts([Host(name + i, {"cpu": 1}, cluster=name) for i in "12"])
            await controller.adopt([VM("a", {"cpu": 1})], host=f"{name}1")
            assert (await preview_drain(controller, f"{name}1")).moves[0].host == f"{name}2"
        listed = json.loads((await ask("hosts", "--json")).stdout)
        assert [host["shard"] for host in listed] == ["default", "default", "west", "west"]
        assert json.loads((await ask("hosts", "w2", "--json")).stdout)["shard"] == "west"
        assert "shard west\nqueue" in (await ask("queues")).stdout
        assert (await ask("drain", "w1", "--dry-run")).exit_code == 2
        assert (await tell("drain", "w1", "--follow", "--shard", "west")).exit_code == 0


async def test_following_names_each_failure_once_as_the_status_and_the_host_do(db):
    driver = FakeDriver(slow={"a": None})
    async with Controller.open(db, driver, tick=0.02, tuning=Tuning(attempts=2)) as controller:
        await controller.add_hosts([Host(h, {"cpu": 8}) for h in ("h1", "h2")])
        await controller.adopt([VM("a", {"cpu": 2})], host="h1")
        await controller.drain("h1")
        await until(lambda: driver.running)
        driver.finish("a", error="[red]disk is local")
        await controller.wait(1)
        await controller.retry(["a"])  # It cuts the backoff short, and gives two more tries.
        await until(lambda: driver.running)
        first = r"#1 migrate a h1 -> h2 failed \d+s ago: \[red\]disk is local; it is being tried"
        for command in ["status"], ["hosts", "h1"]:
            assert re.search(first, (await ask(*command)).stdout)
        looks = follow._poll_drains

        def failing(*arguments):
            for look in looks(*arguments):
                yield look
                loop.call_soon_threadsafe(lambda: driver.running and driver.finish("a", error="no"))

        loop = asyncio.get_running_loop()
        with mock.patch.object(follow, "_poll_drains", failing):
            result = await tell("drain", "h1", "--follow")
    assert re.findall(r"#(\d) migrate a h1 -> h2 failed", result.stdout) == ["1", "2", "3"]
    assert re.search(first, result.stdout)
    assert (result.exit_code, "no more tries until `vmplan retry a`" in result.stdout) == (1, True)


async def test_the_console_calls_a_paused_guest_paused_and_says_why(db):
    async with fleet(db) as controller:
        await controller.observe("a", "paused", detail="[red]disk full")
    assert "a paused 2 cpu [red]disk full" in " ".join((await ask("hosts", "h1")).stdout.split())
    assert "VMs: 1 running, 1 paused" in (await ask("status")).stdout
    assert json.loads((await ask("explain", "a", "--json")).stdout)["state"] == "paused"


async def test_fence_says_why_it_takes_one_host(db):
    result = await ask("fence", "h1", "h2")
    assert (result.exit_code, "fence takes one host" in result.stderr) == (2, True)


async def test_after_a_restore_a_host_that_seems_up_is_fenced_only_by_force(db):
    async def refused(*arguments):
        return (await ask("fence", *arguments, "--dry-run")).exit_code != 0

    async with fleet(db):
        assert not await refused("h1")
    await ask("restore")
    assert "nothing reports h1 as down" in (await ask("fence", "h1", "--yes")).stderr
    assert not await refused("h1", "--force")
    assert not await refused("h10")  # It has no VMs.
    await ask("resume")
    assert not await refused("h1")


async def test_after_a_restore_an_unreachable_host_is_fenced_without_force(db):
    async with fleet(db) as controller:
        await controller.sync([Host("h1", {"cpu": 8})], unreachable={"h1": "down"})
    await ask("restore")
    assert "lost their host: a" in (await ask("fence", "h1", "--dry-run")).stdout
