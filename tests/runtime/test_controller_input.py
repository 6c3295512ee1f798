"""A bad call names its place and its cause, and changes nothing."""

import re

import pytest

from tests.runtime.small_cloud import FailingStore, books, cloud, host, settle, vm, where
from vmplan import Action, Closed, Controller, InputError, Plan
from vmplan.testing import FakeDriver

OFF = Action.poweroff("old", host="h1")


async def sleepy(vm, hosts):
    return 0


BAD_CALLS = {
    "hosts must be a list, not Host(": lambda c: c.add_hosts(host("h2")),
    "hosts[1] must be of type Host, not 'h3'": lambda c: c.add_hosts([host("h2"), "h3"]),
    "host h2 is given twice": lambda c: c.add_hosts([host("h2", 1), host("h2", 2)]),
    "vms must be a list, not None": lambda c: c.request(None),
    "vms[1] must be of type VM, not Host(": lambda c: c.request([vm("a"), host("h2")]),
    "VM a is given twice": lambda c: c.request([vm("a", 1), vm("a", 2)]),
    "VM old is known already": lambda c: c.request([vm("a"), vm("old", 2)]),
    "unknown host 'h9'": lambda c: c.adopt([vm("a")], host="h9"),
    "host must be a string, not Host(": lambda c: c.adopt([vm("a")], host=host("h1")),
    "VM old is running on h1, not on spare": lambda c: c.adopt(
        [vm("queued"), vm("old")], host="spare"
    ),
    "vms must be a list, not 'old'": lambda c: c.release("old"),
    "vms[1] must be a string, not VM(": lambda c: c.release(["old", vm("a")]),
    "actions[1] (deploy a on h9): unknown host 'h9'": lambda c: c.submit(
        Plan([OFF, Action.deploy("a", host="h9")])
    ),
    "actions[1] (migrate old h9 -> h1): unknown host 'h9'": lambda c: c.submit(
        Plan([OFF, Action.migrate("old", source="h9", host="h1")])
    ),
    "plan must be of type Plan": lambda c: c.submit([OFF]),
    "vm must be a string, not 7": lambda c: c.wait_for(7),
}


@pytest.mark.parametrize("message", BAD_CALLS)
async def test_a_bad_call_says_why_and_changes_nothing(message):
    hosts, store = {"h1": 8, "spare": 8}, FailingStore()
    async with cloud(FakeDriver(), hosts, running={"h1": [vm("old")]}, store=store) as c:
        await c.pause()
        await c.request([vm("queued")])
        await settle()
        store.commits = 0
        with pytest.raises(InputError, match=re.escape(message)):
            await BAD_CALLS[message](c)
        await settle()
        assert store.commits == 0
        assert (books(c, "h1"), where(c, "queued")) == ((1, 0), ("starting", "spare"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "balance"}, "policy must be spread, pack or a function, not 'balance'"),
        ({"policy": ["pack"]}, "policy must be spread, pack or a function, not ['pack']"),
        ({"policy": sleepy}, "policy must be a plain function, not an async one"),
        ({"filters": [sleepy]}, "filters[0] must be a plain function, not an async one"),
        ({"filters": len}, "filters must be a list"),
        ({"filters": [len, "rack"]}, "filters[1] must be a function, not 'rack'"),
        ({"window": 0}, "window must be of type Window, not 0"),
        ({"limits": {}}, "limits must be of type Limits, not {}"),
        ({"tick": 0}, "tick must be above zero"),
    ],
)
async def test_bad_settings_are_refused_before_the_database_is_made(settings, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        async with Controller.open(tmp_path / "db", FakeDriver(), **settings):
            pass
    assert list(tmp_path.iterdir()) == []


async def test_looking_up_an_unknown_host_is_an_error():
    async with cloud(FakeDriver()) as c:
        with pytest.raises(InputError, match="unknown host 'h9'"):
            c.host("h9")


async def test_calls_after_the_block_raise_closed():
    async with cloud(FakeDriver()) as c:
        pass
    for call in c.add_hosts([]), c.adopt([], host="h1"), c.request([]), c.release([]), c.idle():
        with pytest.raises(Closed):
            await call
