"""Finding VMs, and what the calls say that they have changed."""

import asyncio
import contextlib
import itertools
import typing

import pytest

from tests.runtime.small_cloud import cloud, host, now, settle, vm
from vmplan import (
    VM,
    Action,
    ActionState,
    ActionStateName,
    Application,
    Facts,
    Gang,
    InputError,
    Limits,
    Plan,
    TaskGroup,
    Tuning,
    VMState,
    VMStateName,
)
from vmplan.testing import FakeDriver

EVERY_KIND = {
    "booting": ("starting", "h2", "ci"),
    "broken": ("parked", None, None),
    "huge": ("waiting", None, "ci"),
    "moving": ("running", "h1", None),
    "off": ("off", "h1", "ci"),
    "web": ("running", "h2", None),
}


def ids(found):
    return [each.vm.id for each in found]


@contextlib.asynccontextmanager
async def mixed_cloud():
    driver = FakeDriver(slow={"booting": None, "moving": None}, failing={"broken": "no disk"})
    settings = {"limits": Limits(per_host=9), "tuning": Tuning(attempts=1)}
    async with cloud(driver, {"h1": 8, "h2": 8}, **settings) as c:
        await c.add_application(Application("ci"))
        await c.adopt([vm("off", application="ci"), vm("moving")], host="h1")
        await c.adopt([vm("web")], host="h2")
        await asyncio.sleep(5)
        await c.request([vm("booting", pin="h2", application="ci"), vm("broken")])
        await c.request([vm("huge", 99, application="ci")])
        move = Action.migrate("moving", source="h1", host="h2")
        await c.submit(Plan([Action.poweroff("off", host="h1"), move]))
        await settle()
        yield c


async def test_find_gives_the_vms_that_match_every_filter_in_the_order_of_their_ids():
    filters = [None, *VMState], [None, "h1", "h2", "unknown"], [None, "ci", "unknown"]
    async with mixed_cloud() as c:
        assert {f.vm.id: (f.state, f.host, f.vm.application) for f in c.find()} == EVERY_KIND
        for wanted in itertools.product(*filters):
            state, on, application = wanted
            assert ids(c.find(state=state, host=on, application=application)) == [
                name
                for name, traits in EVERY_KIND.items()
                if all(want in (None, has) for want, has in zip(wanted, traits, strict=True))
            ]
        assert c.find(state="off") == c.find(state=VMState.OFF) == [c.vm_status("off")]


async def test_a_vms_status_says_since_when_how_large_and_what_went_wrong():
    async with mixed_cloud() as c:
        assert [c.vm_status(name).since for name in ("web", "off", "broken")] == [0, 5, 5]
        assert "no disk" in c.vm_status("broken").detail
        await c.record_facts({"web": Facts(resources={"memory": 2.5})})
        web = c.vm_status("web")
        assert (web.resources, web.vm.resources) == ({"memory": 2.5}, {"memory": 1})
        await c.release(["moving"])
        assert ids(each for each in c.find() if each.released) == ["moving"]
        await c.request([vm("hasty", 99, deadline=7)])
        assert (c.vm_status("hasty").expires_at, web.expires_at) == (now() + 7, None)


async def test_a_misspelt_state_is_an_error():
    async with cloud(FakeDriver()) as c:
        with pytest.raises(InputError, match=r"state must be one of waiting, .*not 'runing'"):
            c.find(state="runing")


def test_the_states_that_type_checkers_know_are_the_real_ones():
    assert typing.get_args(VMStateName) == tuple(VMState)
    assert typing.get_args(ActionStateName) == tuple(ActionState)


async def test_changing_what_a_query_returns_changes_nothing():
    def described():
        return VM("a", {"memory": 1}, requires={"rack": "r1"}, data={"disks": [{"gb": 1}]})

    def gang():
        return Application("app", gang=Gang(task_groups=[TaskGroup("w", 1, {"memory": 1})]))

    async with cloud(FakeDriver()) as c:
        await c.add_hosts([host("h1", labels={"rack": "r1"})])
        await c.adopt([described()], host="h1")
        await c.record_facts({"a": Facts(data=[1], resources={"memory": 1})})
        await c.add_application(gang())
        for copy in c.vm("a"), c.vm_status("a").vm, c.find()[0].vm:
            assert copy == described()
            copy.resources["memory"], copy.requires["rack"], copy.data["disks"][0]["gb"] = 9, (), 9
        for usage in c.host("h1"), *c.hosts():
            usage.host.labels.clear()
            usage.host.resources.clear()
        c.facts("a").data.clear()
        c.facts("a").resources.clear()
        c.application("app").application.gang.task_groups[0].resources.clear()
        assert (c.vm("a"), c.application("app").application) == (described(), gang())
        assert c.host("h1").host == host("h1", labels={"rack": "r1"})
        assert c.facts("a") == Facts(data=[1], resources={"memory": 1})


CALLS = {
    "request": (lambda c: c.request([vm("z", 99), vm("web"), vm("y", 99), vm("z", 99)]), "z y"),
    "adopt": (lambda c: c.adopt([vm("web"), vm("broken"), vm("new")], host="h2"), "broken new"),
    "release": (lambda c: c.release(["moving", "unknown", "huge"]), "moving huge"),
    "withdraw": (lambda c: c.withdraw(["web", "booting", "huge", "unknown"]), "huge"),
    "retry": (lambda c: c.retry(["web", "broken", "huge", "unknown"]), "broken"),
    "update": (lambda c: c.update([vm("web", priority=1), vm("broken"), vm("unknown")]), "web"),
    "record_facts": (lambda c: c.record_facts({"web": Facts(), "unknown": Facts()}), "web"),
    "add_hosts": (lambda c: c.add_hosts([host("h1"), host("h2", 9), host("h3")]), "h2 h3"),
    "fence": (lambda c: c.fence("h2"), "web"),
    "remove_application": (lambda c: c.remove_application("ci"), "booting huge off"),
    "add_application": (lambda c: c.add_application(Application("new")), True),
    "cordon": (lambda c: c.cordon("h1"), True),
    "drain": (lambda c: c.drain("h1"), True),
    "undrain": (lambda c: c.undrain("spare"), True),
    "decommission": (lambda c: c.decommission("spare"), True),
    "occupy": (lambda c: c.occupy("h1", {"memory": 1}), True),
    "alert": (lambda c: c.alert("storage", "it is slow"), True),
    "pause": (lambda c: c.pause("east"), True),
    "resume": (lambda c: c.resume(), True),
}


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_returns_what_it_changed_and_a_repeat_returns_nothing(name):
    call, changed = CALLS[name]
    async with mixed_cloud() as c:
        await c.add_hosts([host("spare")])
        await c.cordon("spare")
        await c.pause()
        expected = [True, False] if changed is True else [changed.split(), []]
        assert [await call(c), await call(c)] == expected
