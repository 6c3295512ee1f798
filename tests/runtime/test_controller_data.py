"""What a VM and an action carry to the driver, and what the back end's facts do."""

import json
import logging
from unittest import mock

import pytest

from tests.console.cloud import ask
from tests.runtime.small_cloud import (
    FailingStore,
    books,
    cloud,
    homes,
    host,
    kinds,
    now,
    previewed,
    sent,
    settle,
    until,
    vm,
    where,
)
from vmplan import (
    VM,
    Action,
    ActionFailed,
    Application,
    Controller,
    Executor,
    Facts,
    Gang,
    InputError,
    Limits,
    Outcome,
    Plan,
    Reason,
    Unmanaged,
)
from vmplan.console.output import print_json
from vmplan.state.persistence.tables import VM_DATA
from vmplan.state.queries.recount import mismatches
from vmplan.testing import FakeDriver, MemoryStore

TWO = {"h1": 8, "h2": 8}
THREE = {**TWO, "h3": 8}


class Recorder(FakeDriver):
    def __init__(self, seconds=0):
        super().__init__(seconds)
        self.probed = []

    async def probe(self, action):
        self.probed.append(action)
        return await super().probe(action)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def circular():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize("data", [{"a": [1.5, None, "\udcff\0é"]}, 0, "", False, {}, nested(64)])
async def test_a_probe_after_a_restart_gets_the_description_the_data_and_the_facts(data):
    driver, store, web = Recorder(None), MemoryStore(), vm("web", data=data)
    async with cloud(driver, TWO, running={"h1": [web]}, store=store) as c:
        await c.record_facts({"web": Facts(data=data), "unknown": Facts()})
        await c.submit(Plan([Action.poweroff("web", host="h1", data=data)]))
    async with cloud(driver, store=store) as c:
        await settle()
        for action in driver.sent[0], driver.probed[0]:
            assert (action.spec, action.facts) == (web, Facts(data=data))
            assert repr([action.data, action.spec.data, action.facts.data]) == repr([data] * 3)


async def test_an_executors_driver_gets_the_actions_data_and_no_description():
    async with Executor.open(":memory:", driver := FakeDriver()) as executor:
        receipt = await executor.submit(Plan([Action.deploy("a", host="h1", data={"x": (1, 2)})]))
        [record] = await executor.wait(receipt)
    assert (driver.sent[0].data, driver.sent[0].spec) == ({"x": [1, 2]}, None)
    assert (record.action, record.action.data) == (receipt.accepted[0], None)


async def test_neither_the_caller_nor_the_driver_can_change_the_stored_data():
    class Greedy:
        async def apply(self, action):
            action.spec.data.pop("key")
            return Outcome.DONE

    given = {"key": 1}
    async with cloud(Greedy(), TWO) as c:
        await c.request([vm("a", data=given)])
        given["key"] = 2
        await c.idle()
        assert (where(c, "a")[0], c.vm("a").data) == ("running", {"key": 1})


async def test_data_is_written_when_it_changes_and_goes_with_its_vm():
    class Store(FailingStore):
        async def commit(self, changes, now):
            written.extend(json.loads(row[1]) for row in changes.put.get(VM_DATA, ()))
            await super().commit(changes, now)

    written, store = [], Store()
    async with cloud(FakeDriver(), TWO, store=store) as c:
        await c.request([vm("a", data=1), vm("plain")])
        assert written == [1]
        await c.idle()
        await c.drain(homes(c)["a"])
        await c.update([vm("a", data=2)])
        await c.idle()
    async with cloud(FakeDriver(), store=store) as c:
        assert c.vm("a").data == 2
        await c.release(["a"])
        await c.idle()
    assert (written, (await store.load())[VM_DATA]) == ([1, 2], [])


async def test_data_reaches_no_log_event_error_or_json(caplog, capsys):
    secret = {"key": "hunter2"}
    caplog.set_level(logging.DEBUG)
    async with cloud(FakeDriver(None), TWO, running={"h1": [vm("a", data=secret)]}) as c:
        stream = c.events()
        await c.record_facts({"a": Facts(data=secret)})
        plan = Plan([Action.poweroff("a", host="h1", data=secret)])
        receipts = [await c.submit(plan), await c.submit(plan)]
        with pytest.raises(InputError, match="known already, with other data") as refusal:
            await c.request([vm("a", data={"key": "hunter22"})])
        await until(400)
        shown = [c.status(), c.explain("a"), await c.history(), receipts, c.vm("a"), c.facts("a")]
        stream.close()
        events = [event async for event in stream]
    print_json(shown)
    assert {event.action.data for event in events if event.action} == {None}
    assert "hunter2" not in f"{shown} {events} {refusal.value} {caplog.text} {capsys.readouterr()}"


@pytest.mark.real_time
async def test_data_reaches_no_debug_log_of_the_databases_library(caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    async with Controller.open(tmp_path / "db", FakeDriver()) as c:
        await c.request([vm("a", data="hunter2")])
        with pytest.raises(InputError, match="must be of type VM") as refusal:
            await c.request([{"id": "a", "data": "hunter2"}])
    queued = await ask("request", "b", "--cpu", 1, "--data", '"hunter2"', "--db", tmp_path / "db")
    assert (queued.exit_code, "aiosqlite" in caplog.text) == (0, True)
    assert "hunter2" not in f"{caplog.text} {refusal.value}"


@pytest.mark.parametrize(
    ("data", "why"),
    [
        ({"a": [0, {"b": b"hunter2"}]}, r"data\['a'\]\[1\]\['b'\] must be JSON data, not a bytes"),
        ({1: "a"}, "data has a key that is not a string: 1"),
        ([float("nan")], "data has a number that JSON cannot hold"),
        (["x" * 2**20], "data is too large"),
        ("é" * 2**19, "data is too large"),
        ([[[0] * 1000] * 1000] * 1000, "data is too large"),
        (nested(65), "data is nested more than 64 deep"),
        (circular(), "data is nested more than 64 deep"),
    ],
    ids=range(8),
)
def test_data_that_is_no_json_or_is_too_large_is_refused_with_its_place(data, why):
    with pytest.raises(InputError, match=f"^VM a: {why}"):
        vm("a", data=data)


def test_data_may_fill_a_whole_mebibyte():
    assert len(Action.deploy("a", host="h1", data="x" * (2**20 - 2)).data) == 2**20 - 2


async def test_the_real_size_is_booked_even_in_mid_deploy_and_the_request_can_be_repeated():
    driver, store = FakeDriver(10), MemoryStore()
    member = vm("a", 2, application="app")
    async with cloud(driver, {"h1": 8}, store=store) as c:
        gang = Gang(count=1, resources={"memory": 4})
        await c.add_application(Application("app", user="ann", gang=gang))
        await c.request([member])
        await until(5)
        await c.record_facts({"a": Facts(resources={"memory": 6})})
        assert (books(c, "h1"), mismatches(c._writer.state)) == ((0, 6), [])
    async with cloud(driver, store=store) as c:
        await c.request([member, vm("b", 4)])
        await until(100)
        assert (books(c, "h1"), c.usage(user="ann"), kinds(c, "b")[0]) == (
            (6, 0),
            {"memory": 6},
            "room",
        )


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        (Facts(immovable="it has snapshots"), "it has snapshots"),
        (Facts(hosts=["h1"], reason="its disk is on h1"), "no host can take it: its disk is on h1"),
    ],
)
async def test_a_vm_that_cannot_take_its_state_along_is_moved_by_nobody(facts, why):
    driver = FakeDriver()
    async with cloud(driver, TWO, running={"h1": [vm("a", 3), vm("b", 3)]}) as c:
        await c.pause()
        await c.submit(Plan([Action.migrate("b", source="h1", host="h2")]))
        await c.record_facts({"a": facts, "b": facts})
        await c.resume()
        refused = await c.submit(Plan([Action.migrate("a", source="h1", host="h2")]))
        await c.rebalance()
        preview = await previewed(c, "h1")
        await c.drain("h1")
        await until(200)
        assert (driver.sent, refused.refused[0].reason) == ([], Reason.RULE)
        for blockers in preview.blockers, c.drain_status("h1").blockers:
            assert [(b.vm, b.reason) for b in blockers] == [("a", why), ("b", why)]
        await c.record_facts({"a": Facts()})
        await settle()
        assert sent(driver) == ["migrate a h2"]


@pytest.mark.parametrize("policy", ["spread", "pack"])
async def test_a_vm_restarts_only_where_its_state_is(policy):
    driver = FakeDriver()
    running = {"h1": [vm("local"), vm("shared")]}
    async with cloud(driver, THREE, running=running, policy=policy) as c:
        local = Facts(hosts=["h1"], reason="its disk is on h1", immovable="no")
        await c.record_facts({"local": local, "shared": Facts(hosts=["h1", "h3"], data="<xml>")})
        await until(100)
        await c.fence("h1")
        await c.idle()
        [wait] = c.status().waits
        assert round(wait.since) == 100
        assert wait.reason == "no host can take it: its disk is on h1; h1 is fenced"
        assert (sent(driver), driver.sent[0].facts.data) == (["deploy shared h3"], "<xml>")
        await c.undrain("h1")
        await c.idle()
        assert (homes(c)["local"], c.facts("local")) == ("h1", local)


async def test_a_rebalancing_moves_no_vm_that_is_off_or_blocked_and_none_that_must_go_with_one():
    off = [vm("off"), vm("follower", beside=["leader"])]
    running = [vm("leader"), vm("blocked"), vm("free")]
    async with cloud(driver := FakeDriver()) as c:
        blocked = {"blocked": Facts(rebalance=False)}
        await c.sync(map(host, TWO), running={"h1": running}, off={"h1": off}, facts=blocked)
        await c.wait((await c.rebalance()).receipt)
        assert sent(driver) == ["migrate free h2"]
        await c.drain("h1")
        await c.idle()
        assert set(homes(c).values()) == {"h2"}


@pytest.mark.parametrize("policy", ["spread", "pack"])
async def test_a_vm_that_loses_its_host_waits_in_its_cluster_unless_it_is_given_another(policy):
    driver, store = FakeDriver(), MemoryStore()
    east = [host("e1", cluster="east"), host("e2", 1, cluster="east")]
    async with cloud(driver, store=store, policy=policy) as c:
        await c.add_hosts([*east, host("w1", cluster="west")])
        await c.adopt([vm("a"), vm("b")], host="e1")
        await c.pause()
        await c.decommission("e1", fenced=True)
    async with cloud(driver, store=store, policy=policy) as c:
        await c.resume()
        await c.request([vm("new")])
        await c.idle()
        assert homes(c) == {"a": "e2", "b": None, "new": "w1"}
        assert "it stays in cluster east, where it ran" in str(c.explain("b"))
        assert (await c.submit(Plan([Action.deploy("b", host="w1")]))).refused
        await c.update([vm("b", cluster="west")])
        await c.idle()
        assert homes(c)["b"] == "w1"


@pytest.mark.parametrize(
    ("blame", "state", "failing"),
    [("host", "parked", {"h1"}), ("vm", "parked", set()), ("nobody", "waiting", set())],
)
@pytest.mark.parametrize("by", ["apply", "probe", "report"])
async def test_a_failure_counts_only_against_those_whom_the_driver_blames(
    blame, state, failing, by
):
    class Driver:
        async def apply(self, action):
            sends.append(action)
            if by == "report":
                await c.report(action.id, Outcome.FAILED, "no", blame=blame)
            return await self.probe(action) if by == "apply" else Outcome.RUNNING

        async def probe(self, action):
            raise ActionFailed("no", blame=blame)

    sends = []
    async with cloud(Driver(), {"h1": 8}, limits=Limits(probe_interval=1)) as c:
        await c.request([vm("a")])
        await until(400)
        assert (where(c, "a")[0], c._writer.state.inventory.failing) == (state, failing)
        assert len(sends) == 8 if state == "parked" else 8 < len(sends) < 16


async def test_vms_that_a_blameless_host_refuses_go_elsewhere_and_do_not_set_it_aside():
    class Driver:
        async def apply(self, action):
            if action.host == "h1":
                raise ActionFailed("no", blame="host" if action.vm == "a" else "nobody")
            return Outcome.DONE

    async with cloud(Driver(), {"h1": 64, "h2": 8}, running={"h2": [vm("old", 3)]}) as c:
        await c.request(vm(name) for name in "abcde")
        await until(10)
        assert (set(homes(c).values()), c.host("h1").state) == ({"h2"}, "active")


async def test_a_passing_refusal_delays_the_move_of_an_old_vm_by_a_second():
    class Driver:
        async def apply(self, action):
            times.append(round(now()))
            if len(times) < 3:
                raise ActionFailed("no leader", blame="nobody")
            return Outcome.DONE

    times = []
    async with cloud(Driver(), TWO, running={"h1": [vm("a")]}) as c:
        await until(1000)
        await c.drain("h1")
        await until(1100)
    assert times == [1000, 1001, 1003]


async def test_a_vm_that_is_refused_for_a_quota_holds_no_room_against_others():
    class Driver:
        async def apply(self, action):
            if action.vm == "over":
                raise ActionFailed("quota", blame="nobody")
            return Outcome.DONE

    async with cloud(Driver(), {"h1": 8}) as c:
        await c.request([vm("over", 8)])
        for moment, name in (10, "first"), (100, "second"):
            await until(moment)
            await c.request([vm(name)])
            await settle()
            assert where(c, name) == ("running", "h1")
        await until(3700)
        assert c.host("h1").reserved_for == ["over"]


async def test_a_mock_for_a_driver_can_be_fenced():
    driver = mock.AsyncMock(**{"apply.return_value": Outcome.DONE})
    async with cloud(driver, TWO, running={"h1": [vm("a")]}) as c:
        await c.fence("h1")
        await c.idle()
        assert homes(c) == {"a": "h2"}


async def test_a_fence_that_is_refused_does_not_decommission_a_host_with_only_a_stray():
    driver = FakeDriver()
    driver.no_fence = "the cloud recovers them itself"
    async with cloud(driver, TWO) as c:
        await c.sync(map(host, TWO), unmanaged={"h1": [Unmanaged("unreadable", {})]})
        with pytest.raises(InputError, match="h1 cannot be fenced"):
            await c.decommission("h1", fenced=True)
        assert list(c.host("h1").unmanaged) == ["unreadable"]


async def test_a_fence_is_refused_whole_where_the_driver_cannot_restart_vms():
    driver = FakeDriver()
    driver.no_fence = "the cloud recovers them itself"
    async with cloud(driver, TWO, running={"h1": [vm("a")]}) as c:
        for call in c.fence("h1"), c.decommission("h1", fenced=True):
            with pytest.raises(InputError, match="h1 cannot be fenced: the cloud recovers them"):
                await call
        with pytest.raises(InputError, match=r"still has a; drain it\. It cannot be fenced"):
            await c.decommission("h1")
        assert (homes(c), c.host("h1").state) == ({"a": "h1"}, "active")


@pytest.mark.parametrize("odd", ["\udcff", "\0", "\x1b]0;x\x07", "\u202e"], ids=ascii)
async def test_no_character_of_a_requirement_stops_the_writer_or_reaches_a_terminal(odd):
    soft = VM("soft", {"memory": 1}, requirement=f'TIER = "x{odd}"', soft=["requirement"])
    hard = VM("hard", {"memory": 1}, requirement=soft.requirement)
    store = FailingStore()
    async with cloud(FakeDriver(), TWO, store=store) as c:
        await c.request([soft, hard])
        await until(10)
        shown = [
            c.status().breaches[0].reason,
            *c.explain("soft").causes,
            c.explain("hard").summary,
        ]
    cells = [cell for rows in (await store.load()).values() for row in rows for cell in row]
    assert all('it requires TIER = "x?' in text for text in shown)
    assert all(text.isprintable() for text in [*shown, *cells] if isinstance(text, str))
    async with cloud(FakeDriver(), store=store) as c:
        assert c.vm("soft") == soft
