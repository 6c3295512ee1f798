import asyncio

import pytest

from tests.runtime.small_cloud import cloud, homes, host, vm
from tests.state.console_table import tell
from vmplan import Conflict, Group
from vmplan.state.commands.amendments import Amend
from vmplan.testing import FakeDriver, MemoryStore

HOSTS = {"h1": 8, "h2": 8, "tiny": 1}


async def test_only_the_named_fields_change_and_the_answer_never_shows_data():
    rules = {"groups": [Group.apart("g")], "data": {"key": "s3cret"}, "ttl": 900}
    before = vm("a", requires={"rack": "1", "os": "x"}, pin="h1", soft=["pin", "requires"], **rules)
    async with cloud(FakeDriver(), HOSTS, running={"h1": [before]}) as c:
        changes = {"priority": 3, "requires": {"zone": "n"}}
        answer = await tell(c, Amend(["a"], changes, ["pin", "requires.rack"]))
        labels = {"os": "x", "zone": "n"}
        assert c.vm("a") == vm("a", priority=3, requires=labels, soft=["requires"], **rules)
        assert "priority 3 (before: priority 0); removed: pinned to h1 (soft)" in answer
        assert "s3cret" not in answer + await tell(c, Amend(["a"], {"data": "s3cret too"}))
        assert c.vm("a").data == "s3cret too"


@pytest.mark.parametrize(
    ("changes", "said", "ends"),
    [
        ({"pin": "h1"}, "it stays on h1", ("h1", "h1")),
        ({"pin": "h2"}, "expected: a moves to h2", ("h2", "h1")),
        ({"pin": "tiny"}, "it cannot move for now: no host has room", ("h1", "h1")),
        ({"conflicts": ["b"]}, "expected: b moves to h2", ("h1", "h2")),
        ({"prefers": ["h2"]}, "it stays on h1 until a rebalancing", ("h1", "h1")),
        ({"priority": 0}, "a: no change", ("h1", "h1")),
    ],
)
async def test_the_answer_says_what_then_happens(changes, said, ends):
    async with cloud(FakeDriver(), HOSTS, running={"h1": [vm("a", 2), vm("b", 2)]}) as c:
        assert said in await tell(c, Amend(["a"], changes))
        await c.idle()
        assert tuple(homes(c).values()) == ends


async def test_a_vm_that_waits_for_a_rule_starts_once_that_is_unset():
    async with cloud(FakeDriver(), HOSTS) as c:
        await c.request([vm("a", 2, pin="tiny")])
        await c.idle()
        await tell(c, Amend(["a"], {}, ["pin"]))
        assert (await c.wait_for("a")).state == "running"


@pytest.mark.parametrize(
    ("vms", "changes", "why"),
    [
        (["a", "x"], {"pin": "h2"}, "unknown VM 'x'"),
        (["a"], {"pin": "h9"}, "unknown host 'h9'"),
        (["a"], {"prefers": ["h2", "h9"]}, "unknown host 'h9'"),
        (["a"], {"beside": ["x"]}, "unknown VM 'x'"),
        (["a"], {"cluster": "x"}, "unknown cluster 'x'"),
        (["a", "b"], {"beside": ["b"]}, "beside names the VM itself"),
        (["a"], {"ttl": 60}, "a would end at once: its ttl counts from 100s ago"),
        (["huge"], {"deadline": 60}, "huge would end at once: its deadline"),
        (["a"], {"cells": 1}, "cannot change its cells while it is on a host"),
        (["a"], {"soft": 7}, "soft must be a list"),
    ],
)
async def test_a_mistake_changes_no_vm(vms, changes, why):
    async with cloud(FakeDriver(), HOSTS, running={"h1": [vm("a"), vm("b")]}) as c:
        await c.request([vm("huge", 99)])
        await asyncio.sleep(100)
        assert why in await tell(c, Amend(vms, changes))
        assert [each.vm for each in c.find()] == [vm("a"), vm("b"), vm("huge", 99)]


async def test_a_rule_outlasts_a_restart_an_inventory_and_a_repeat_of_the_old_description():
    store = MemoryStore()
    async with cloud(FakeDriver(), HOSTS, running={"h1": [vm("a")]}, store=store) as c:
        await tell(c, Amend(["a"], {"pin": "h1"}))
    async with cloud(FakeDriver(), store=store) as c:
        await asyncio.sleep(1)
        await c.sync([host("h1"), host("h2")], running={"h1": [vm("a")], "h2": []})
        for repeat in c.request([vm("a")]), c.adopt([vm("a")], host="h1"):
            with pytest.raises(Conflict, match=r"known already, as .*pin='h1'.*`vmplan set`"):
                await repeat
        assert c.vm("a").pin == "h1"


async def test_it_is_refused_where_the_back_end_would_undo_it():
    driver = FakeDriver()
    driver.no_set = "the cloud decides"
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}) as c:
        assert "cannot be set here: the cloud decides" in await tell(c, Amend(["a"], {"pin": "h1"}))


@pytest.mark.parametrize(
    ("unset", "said", "ends"),
    [("pin", "expected: a moves to h2", "h2"), ("ttl", "it cannot move for now", "h1")],
)
async def test_a_vm_on_a_drained_host_is_not_said_to_stay(unset, said, ends):
    async with cloud(FakeDriver(), HOSTS, running={"h1": [vm("a", 2, pin="h1")]}) as c:
        await c.drain("h1")
        await c.idle()
        answer = await tell(c, Amend(["a"], {}, [unset]))
        assert f"h1 is being drained, so it is to be moved off\n  {said}" in answer
        await c.idle()
        assert homes(c) == {"a": ends}


async def test_a_vm_that_is_freed_to_make_way_for_a_drain_is_not_said_to_stay():
    running = {"h1": [vm("a", 8)], "h2": [vm("b", 1, pin="h2")]}
    async with cloud(FakeDriver(), HOSTS, running=running) as c:
        await c.drain("h1")
        await c.idle()
        answer = await tell(c, Amend(["b"], {}, ["pin"]))
        assert "make way for a drain\n  expected: b moves to tiny" in answer
        await c.idle()
        assert homes(c) == {"a": "h2", "b": "tiny"}
