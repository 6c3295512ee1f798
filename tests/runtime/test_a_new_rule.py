"""A rule that is added to the one list is obeyed everywhere, with no other change."""

import importlib
import inspect
import pkgutil

import pytest

from tests.runtime.small_cloud import cloud, homes, host, kinds, sent, settle, vm
from vmplan import Action, Application, Gang, Plan, Reason
from vmplan.cluster import rules
from vmplan.cluster.rules import ruleset
from vmplan.cluster.rules.rule import EasedBy, Rule
from vmplan.testing import FakeDriver, MemoryStore


class Taint(Rule):
    """The hard case: it binds VMs that have no rule of their own."""

    kind = "taint"
    eased_by = EasedBy.DESCRIPTION

    def applies(self, context, record):
        return context.hosts.labelled("taint").any()

    def checks(self, context, record, moment):
        yield self.check(~context.hosts.labelled("taint"), "it does not tolerate the taint")


def tainted(name, size=8):
    return host(name, size, labels={"taint": "yes"})


@pytest.fixture
def taints(monkeypatch):
    monkeypatch.setattr(ruleset, "RULES", ruleset.Registry(Taint(), *ruleset.RULES.all))


def test_every_rule_in_the_package_is_in_the_list():
    names = (f"{rules.__name__}.{found.name}" for found in pkgutil.iter_modules(rules.__path__))
    defined = {
        kind
        for module in map(importlib.import_module, names)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, Rule) and not inspect.isabstract(kind)
    }
    assert defined == {type(rule) for rule in ruleset.RULES.all}


@pytest.mark.parametrize("policy", ["spread", "pack"])
async def test_placement_obeys_it_and_explain_names_it(taints, policy):
    async with cloud(FakeDriver(), {"h2": 2}, policy=policy) as c:
        await c.add_hosts([tainted("h1")])
        await c.request([vm("a"), vm("b"), vm("c")])
        await c.idle()
        assert homes(c) == {"a": "h2", "b": "h2", "c": None}
        assert "taint" in kinds(c, "c")
        assert "1 of 2 hosts: it does not tolerate the taint" in str(c.explain("c"))


async def test_a_gang_obeys_it(taints):
    async with cloud(FakeDriver(), {"h2": 2}) as c:
        await c.add_hosts([tainted("h1")])
        await c.add_application(Application("g", gang=Gang(count=2, resources={"memory": 1})))
        await c.idle()
        assert [c.host(name).claimed["memory"] for name in ("h1", "h2")] == [0, 2]


async def test_a_drain_obeys_it(taints):
    async with cloud(FakeDriver(), {"h2": 2, "h3": 1}, running={"h2": [vm("a"), vm("b")]}) as c:
        await c.add_hosts([tainted("h1")])
        await c.drain("h2")
        await c.idle()
        assert homes(c) == {"a": "h3", "b": "h2"}
        assert c.drain_status("h2").progress == "blocked"


async def test_rebalancing_obeys_it(taints):
    running = {"h2": [vm(name) for name in "abcdef"]}
    async with cloud(FakeDriver(), {"h2": 8, "h3": 8}, running=running) as c:
        await c.add_hosts([tainted("h1")])
        preview = (await c.rebalance(dry_run=True)).preview
        assert [move.host for move in preview.moves] == ["h3"] * 3


async def test_submit_obeys_it(taints):
    async with cloud(FakeDriver(), {"h2": 8}, running={"h2": [vm("a")]}) as c:
        await c.add_hosts([tainted("h1")])
        [refusal] = (await c.submit(Plan([Action.migrate("a", source="h2", host="h1")]))).refused
        assert (refusal.reason, refusal.message) == (Reason.RULE, "it does not tolerate the taint")


async def test_the_check_before_sending_obeys_it(taints):
    async with cloud(driver := FakeDriver(), {"h1": 8}) as c:
        await c.pause()
        await c.request([vm("a")])
        await settle()
        await c.add_hosts([tainted("h1")])
        await c.resume()
        await c.idle()
        assert sent(driver) == []
        assert (await c.history())[0].detail == "stale: it does not tolerate the taint"


@pytest.mark.parametrize("restart", [False, True])
async def test_a_vm_that_comes_to_break_it_is_moved(taints, restart):
    store, driver = MemoryStore(), FakeDriver()
    async with cloud(driver, {"h1": 8, "h2": 8}, running={"h1": [vm("a")]}, store=store) as c:
        await c.add_hosts([tainted("h1")])
        if not restart:
            await c.idle()
        assert homes(c) == {"a": "h1" if restart else "h2"}
    async with cloud(driver, store=store) as c:
        await c.idle()
        assert sent(driver) == ["migrate a h2"]
