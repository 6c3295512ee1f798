"""`fence_after`: an unreachable host is powered off, and only then do its VMs restart."""

import asyncio
import contextlib
import logging

import attrs
import pytest

from tests.runtime.small_cloud import FailingStore, host, now, previewed, settle, until, vm, where
from vmplan import Action, Controller, Executor, InputError, Limits, Outcome, Plan, StoreError
from vmplan.cluster.outages import most_lost
from vmplan.state.persistence import staleness
from vmplan.testing import FakeDriver

WAIT = 120


class Site:
    """Hosts h1, h2 and so on, with the VMs v1, v2 and so on. An inventory comes every 10 s."""

    def __init__(self, count=3, *, clusters=(), **options):
        self.driver = FakeDriver(operations={*FakeDriver.operations, "fence"}, **options)
        self.store, self.skew = FailingStore(), 10_000
        clusters = clusters or ["default"] * count
        self.hosts = [host(f"h{n}", cluster=name) for n, name in enumerate(clusters, 1)]
        for n in range(1, len(clusters) + 1):
            self.driver.add_guest(vm(f"v{n}"), host=f"h{n}")

    @contextlib.asynccontextmanager
    async def open(self, *, sync=True, fence_after=WAIT, **settings):
        opening = Controller.open(
            self.store,
            self.driver,
            clock=lambda: now() + self.skew,
            fence_after=fence_after,
            **{"tick": 1, **settings},
        )
        async with asyncio.timeout(20_000), opening as self.controller:
            if sync:
                await self.sync()
            yield self.controller

    async def sync(self, **changes):
        await self.controller.sync(**{**self.driver.inventory(self.hosts), **changes})

    async def lose(self, *numbers):
        for n in numbers:
            self.driver.lose_host(f"h{n}")
        await self.sync()

    async def restore(self, *numbers):
        for n in numbers:
            self.driver.restore_host(f"h{n}")
        await self.sync()

    async def run(self, end, **changes):
        while now() < end:
            await until(min(end, now() + 10))
            await self.sync(**changes)
        await settle()

    @property
    def fences(self):
        return [action for action in self.driver.sent if action.is_fence]

    @property
    def switched_off(self):
        return [action.host for action in self.fences]

    @property
    def restarted(self):
        return [action.vm for action in self.driver.sent if action.operation == "deploy"]

    @property
    def alerts(self):
        return self.controller.status().alerts


@pytest.mark.rule(51)
async def test_vms_restart_only_once_their_host_is_confirmed_to_be_off():
    site = Site(slow={"h1": 15})
    async with site.open() as c:
        await site.lose(1)
        await site.run(119)
        assert site.driver.sent == []
        assert "h1 is powered off in 1s unless it answers" in str(c.explain("v1"))
        await site.run(134)
        assert (site.switched_off, site.restarted) == (["h1"], [])
        assert (str(site.fences[0]), site.fences[0].cause) == ("#1 fence h1", "failover")
        assert "once the driver confirms" in str(c.explain("v1"))
        await site.run(137)
        assert (c.host("h1").fenced, site.restarted, site.alerts) == (True, ["v1"], {})
        assert where(c, "v1") == ("running", "h2")
        await site.restore(1)
        await site.run(1000)
        assert (c.host("h1").fenced, len(site.fences)) == (True, 1)
        await c.undrain("h1")
        assert c.host("h1").state == "active"


async def test_it_is_off_by_default_and_configure_turns_it_on_and_off():
    site = Site(6)
    async with site.open(fence_after=None) as c:
        await site.lose(1)
        await site.run(1000)
        assert site.driver.sent == []
        await c.configure(fence_after=WAIT)
        await site.lose(2)
        await site.run(1100)
        await c.configure(fence_after=False)
        await site.run(2000)
        assert site.switched_off == ["h1"]
        assert "powered off" not in str(c.explain("v2"))


@pytest.mark.parametrize("cannot", ["does not declare the operation fence", "has no disks"])
async def test_it_is_refused_with_a_driver_that_cannot_do_it(cannot):
    driver = FakeDriver()
    if "disks" in cannot:
        driver.operations, driver.no_fence = {"deploy", "fence"}, cannot
    with pytest.raises(InputError, match=f"fence_after cannot be used: .*{cannot}"):
        Controller.open(":memory:", driver, fence_after=WAIT)
    async with Controller.open(":memory:", driver) as c:
        with pytest.raises(InputError, match=cannot):
            await c.configure(fence_after=WAIT)


async def test_a_controller_refuses_a_callers_fence_and_an_executor_passes_it_on():
    site, plan = Site(), Plan([Action.fence("h1")])
    async with site.open() as c:
        (refusal,) = (await c.submit(plan)).refused
        assert ("fence_after" in refusal.message, site.fences) == (True, [])
    async with Executor.open(":memory:", site.driver) as executor:
        await executor.submit(plan)
        await executor.idle()
    assert site.switched_off == ["h1"]
    with pytest.raises(InputError, match="a fence has no VM"):
        Action("fence", "web", "h1")


async def test_a_fence_needs_none_of_the_slots_that_stuck_actions_hold():
    site = Site(slow={"v1": None, "v2": None})
    async with site.open(limits=Limits(per_cluster=2)) as c:
        await c.reboot(["v1", "v2", "v3"])
        await site.lose(1)
        await site.run(121)
        assert c.host("h1").fenced


@pytest.mark.rule(51)
async def test_a_failed_fence_restarts_nothing_alerts_and_is_retried_ever_more_slowly():
    site = Site(failing={"h1": "the BMC does not answer"})
    async with site.open() as c:
        await site.lose(1)
        counts = []
        for time in 125, 135, 145, 155, 185, 195:
            await site.run(time)
            counts.append(len(site.fences))
        assert (counts, site.restarted) == ([1, 2, 2, 3, 3, 4], [])
        assert "fence h1 ended in error: the BMC does not answer" in site.alerts["fencing"]
        assert "the BMC does not answer" in str(c.explain("v1"))
        site.driver.failing.clear()
        await site.run(280)
        assert (site.restarted, site.alerts) == (["v1"], {})


class Silent(Site):
    """Its fences are accepted, and nothing more is heard of them unless a test reports it."""

    def __init__(self):
        super().__init__()
        apply, probe = self.driver.apply, self.driver.probe

        async def accept(action):
            if not action.is_fence:
                return await apply(action)
            self.driver.sent.append(action)
            raise ConnectionError("the reply was lost")

        async def shrug(action):
            return Outcome.UNKNOWN if action.is_fence else await probe(action)

        self.driver.apply, self.driver.probe = accept, shrug


async def test_an_unknown_outcome_restarts_nothing_and_few_such_fences_stay_open():
    site = Silent()
    async with site.open(limits=Limits(timeouts={"fence": 20})) as c:
        await site.lose(1)
        await until(123)
        assert "the outcome of #1 fence h1 is unknown" in site.alerts["fencing"]
        await site.run(1000)
        assert (len(site.fences), site.restarted) == (7, [])
        assert c.status().counts["unknown"] == 4
        await c.report(site.fences[-2].id, Outcome.DONE)
        await settle()
        assert (site.restarted, site.alerts, c.status().counts["unknown"]) == (["v1"], {}, 0)


@pytest.mark.parametrize("lost_again", [False, True])
async def test_a_late_done_proves_nothing_if_the_host_has_answered_since(lost_again):
    site = Silent()
    async with site.open(limits=Limits(timeouts={"fence": 20})) as c:
        await site.lose(1)
        await site.run(145)
        await site.restore(1)
        assert c.host("h1").reason == "being powered off"
        if lost_again:
            await site.lose(1)
        await c.report(site.fences[0].id, Outcome.DONE)
        await settle()
        assert (c.host("h1").fenced, site.restarted) == (False, [])
        assert c.host("h1").state == ("draining" if lost_again else "active")


@pytest.mark.parametrize("fenced_by_hand", [False, True])
async def test_a_late_done_leaves_a_host_alone_that_is_back_in_service(fenced_by_hand):
    site = Silent()
    async with site.open(limits=Limits(timeouts={"fence": 20})) as c:
        await site.lose(1)
        await site.run(125 if fenced_by_hand else 145)
        if fenced_by_hand:
            assert await c.fence("h1") == ["v1"]
        await site.restore(1)
        assert await c.undrain("h1")
        await c.request([vm("new", pin="h1")])
        await c.idle()
        assert not await c.report(site.fences[0].id, Outcome.DONE)
        await site.run(1000)
        assert (where(c, "new"), site.alerts) == (("running", "h1"), {})


async def test_a_host_that_flaps_is_timed_anew_after_each_answer():
    site = Site()
    async with site.open():
        for start in 0, 110, 220:
            await site.lose(1)
            await site.run(start + 110)
            await site.restore(1)
        await site.run(1000)
        assert site.driver.sent == []


@pytest.mark.parametrize("news", ["back", "outage", "no inventory", "off", "none"])
async def test_a_pause_holds_a_fence_which_is_dropped_if_its_reason_goes(news):
    site = Site()
    async with site.open() as c:
        await c.pause()
        await site.lose(1)
        await site.run(130)
        assert [wait.action.operation for wait in c.status().waits] == ["fence"]
        if news == "back":
            await site.restore(1)
        elif news == "outage":
            await site.lose(2)
        elif news == "no inventory":
            await until(400)
        elif news == "off":
            await c.configure(fence_after=False)
        await c.resume()
        await settle()
        assert site.switched_off == (["h1"] if news == "none" else [])


async def test_a_fence_that_an_operator_cancels_comes_again_only_after_a_whole_wait():
    site = Site()
    async with site.open() as c:
        await c.pause()
        await site.lose(1)
        await site.run(130)
        assert await c.cancel(1) == [1]
        await c.resume()
        await site.run(249)
        assert site.fences == []
        await site.run(251)
        assert site.switched_off == ["h1"]


async def test_the_abort_of_a_fence_reaches_the_driver_although_its_host_is_unreachable():
    site = Site(slow={"h1": None}, can_abort=True)
    async with site.open() as c:
        await site.lose(1)
        await site.run(130)
        await c.abort(1)
        await site.run(249)
        assert (site.driver.aborted, site.restarted, site.alerts) == (site.fences, [], {})
        await site.run(251)
        assert len(site.fences) == 2


async def test_an_action_that_follows_a_fence_is_explained():
    driver = FakeDriver(None, operations={"deploy", "fence"})
    actions = [Action.fence("h1", name="off"), Action.deploy("db", host="h2", after=["off"])]
    async with Executor.open(":memory:", driver) as executor:
        await executor.submit(Plan(actions))
        assert "follows #1 fence h1" in str(executor.explain("db"))


@pytest.mark.parametrize("error", [None, "no power switch"])
async def test_nothing_starts_on_a_host_that_answers_while_its_fence_is_in_flight(error):
    site = Site(slow={"h1": None})
    async with site.open() as c:
        await site.lose(1)
        await site.run(125)
        await site.restore(1)
        await c.request([vm("new", pin="h1")])
        await c.reboot(["v1"])
        await c.undrain("h1")
    async with site.open() as c:
        await site.run(200)
        assert site.driver.sent == site.fences
        assert "h1 is being powered off" in str(c.explain("v1"))
        site.driver.finish("h1", error=error)
        await until(203)
        assert (c.host("h1").fenced, site.restarted) == (not error, ["new" if error else "v1"])
        assert site.alerts == {}


async def test_a_host_that_is_decommissioned_meanwhile_takes_its_fence_along():
    site = Site(slow={"h1": None})
    async with site.open() as c:
        await site.lose(1)
        await site.run(125)
        await c.decommission("h1", fenced=True)
        await site.run(1000, readmit=False)
        assert (len(site.fences), site.restarted, site.alerts) == (1, ["v1"], {})


async def test_a_host_that_is_missing_disabled_or_has_nothing_to_restart_is_left_on():
    site = Site(16)
    async with site.open() as c:
        await c.stop(["v3"])
        await c.release(["v4"])
        await c.idle()
        del site.hosts[0]
        await site.lose(3, 4)
        await site.run(1000, disabled={"h2": "it is in maintenance"})
        assert (site.fences, site.alerts) == ([], {})
        assert "no VM to restart" in str(c.explain("v3"))
        site.hosts.append(host("h1"))
        await site.lose(1)
        await site.run(1119)
        assert site.fences == []


@pytest.mark.parametrize(("back_at", "fenced_at"), [(50, 120), (110, 140), (5000, 5030)])
async def test_a_new_owner_keeps_the_timer_but_watches_for_a_while_itself(back_at, fenced_at):
    site = Site()
    async with site.open():
        await site.lose(1)
    await until(back_at)
    async with site.open():
        await site.run(fenced_at - 1)
        assert site.fences == []
        await site.run(fenced_at + 1)
        assert site.restarted == ["v1"]


async def test_a_new_owner_needs_an_inventory_that_began_after_its_start():
    site = Site()
    async with site.open():
        await site.lose(1)
        await site.run(100)
    await until(110)
    async with site.open(sync=False):
        await site.sync(age=5)
        await until(1000)
        assert site.fences == []
        assert "no recent inventory covers h1" in site.alerts["failover"]
        await site.run(1050)
        assert (site.restarted, site.alerts) == (["v1"], {})


async def test_no_alert_says_that_a_host_is_left_on_while_its_fence_is_in_flight():
    site = Site(slow={"h1": 60})
    async with site.open():
        await site.lose(1)
        await site.run(130)
    async with site.open(sync=False):
        await until(140)
        assert (len(site.fences), site.alerts) == (1, {})


@pytest.mark.parametrize("step", [3600, -3600])
async def test_a_stepped_clock_neither_fences_at_once_nor_puts_the_fence_off_for_long(step):
    site = Site()
    async with site.open():
        await site.lose(1)
        site.skew += step
        await site.run(35)
        assert site.fences == []
        await site.run(135)
        assert site.restarted == ["v1"]


@pytest.mark.parametrize(("down_until", "fences"), [(140, 1), (5000, 2)])
async def test_a_new_owner_believes_a_recent_done_and_fences_again_after_an_old_one(
    down_until, fences
):
    site = Site(slow={"h1": 10})
    async with site.open():
        await site.lose(1)
        await site.run(125)
    await until(down_until)
    async with site.open():
        await site.run(down_until + 50)
        assert (len(site.fences), site.restarted) == (fences, ["v1"])


async def test_a_done_that_arrives_as_the_owner_closes_still_fences_the_host():
    site = Site(slow={"h1": None})
    async with site.open():
        await site.lose(1)
        await site.run(125)
        site.driver.finish("h1")
    async with site.open(sync=False) as c:
        await c.idle()
        assert (len(site.fences), site.restarted) == (1, ["v1"])


async def test_a_done_outlasts_a_commit_that_fails():
    site = Site(slow={"h1": None})
    async with site.open() as c:
        await site.lose(1)
        await site.run(125)
        site.store.broken = True
        site.driver.finish("h1")
        with pytest.raises(StoreError):
            await c.cordon("h3")
        site.store.broken = False
        await until(130)
        assert (len(site.fences), site.restarted) == (1, ["v1"])


@pytest.mark.parametrize("paused", [False, True], ids=["in flight", "unsent"])
async def test_no_fence_of_a_restored_database_is_sent_or_believed(paused):
    site = Site(slow={"h1": 10})
    async with site.open() as c:
        if paused:
            await c.pause()
        await site.lose(1)
        await site.run(125)
    await until(140)
    await site.store.acquire(now())
    await site.store.commit(staleness.restored(await site.store.load(), [], 0), now())
    await site.store.release()
    async with site.open(sync=False) as c:
        await c.resume()
        await until(1000)
        assert (len(site.fences), c.host("h1").fenced) == (0 if paused else 1, False)


async def test_a_preview_copes_with_a_fence_in_flight():
    site = Site(slow={"h1": None})
    async with site.open() as c:
        await site.lose(1)
        await site.run(125)
        assert (await previewed(c, "h2")).ok


def test_how_many_hosts_may_be_lost():
    counts = 1, 2, 3, 5, 6, 10, 100, 5000
    assert [most_lost(count) for count in counts] == [0, 1, 1, 1, 2, 3, 10, 70]


@pytest.mark.rule(52)
@pytest.mark.parametrize(
    ("clusters", "lost", "fenced"),
    [
        ("a", [1], []),
        ("aa", [1], [1]),
        ("aa", [1, 2], []),
        ("aaa", [1, 2], []),
        ("a" * 10, [1, 2, 3], [1, 2, 3]),
        ("a" * 10, [1, 2, 3, 4], []),
        ("aaabbb", [1, 2, 3, 4], [4]),
        ("aaab", [1, 2, 3, 4], []),
        ("aabbcc", [1, 3], [1, 3]),
        ("aabbcc", [1, 3, 5], []),
    ],
)
async def test_when_many_hosts_vanish_at_once_none_of_them_is_fenced(clusters, lost, fenced):
    site = Site(clusters=clusters)
    async with site.open(tick=10):
        await site.lose(*lost)
        assert ("failover" in site.alerts) == (fenced != lost)
        await site.run(1000)
        assert sorted(site.switched_off) == [f"h{n}" for n in fenced]


async def test_an_outage_shows_in_the_status_the_events_the_log_and_explain(caplog):
    site = Site()
    async with site.open() as c:
        events = c.events()
        await site.lose(1, 2)
        assert "2 of 3 hosts in cluster default are out of reach" in site.alerts["failover"]
        assert "too many hosts are out of reach" in str(c.explain("v1"))
        found = [await anext(events) for _ in range(4)]
        assert [e.host for e in found if (e.change, e.reason) == ("failover", "outage")] == [
            "h1",
            "h2",
        ]
    assert any(r.levelno == logging.WARNING and "(outage)" in r.message for r in caplog.records)
    async with site.open(sync=False):
        assert "2 of 3 hosts" in site.alerts["failover"]


@pytest.mark.rule(52)
@pytest.mark.parametrize(("wait", "fenced"), [(WAIT, 0), (1, 3)])
async def test_an_outage_does_not_pass_one_host_at_a_time(wait, fenced):
    site = Site(10)
    async with site.open(fence_after=wait):
        for n in range(1, 7):
            await site.lose(n)
            await site.run(10 * n)
        await site.run(1500)
        assert len(site.fences) == fenced
        assert "6 of 10 hosts" in site.alerts["failover"]


async def test_missing_hosts_count_towards_an_outage():
    site = Site()
    async with site.open():
        del site.hosts[2]
        await site.lose(1)
        await site.run(500)
        assert site.fences == []


async def test_failures_far_apart_and_hosts_that_were_put_away_make_no_outage():
    site = Site(4)
    async with site.open(tick=10) as c:
        await site.lose(1)
        await site.run(800)
        await c.drain("h4")
        await c.idle()
        await site.lose(2, 4)
        await site.run(1000)
        assert (site.switched_off, site.alerts) == (["h1", "h2"], {})


@pytest.mark.rule(52)
async def test_the_stragglers_of_an_outage_get_a_whole_wait_anew():
    site = Site(10)
    async with site.open():
        await site.lose(*range(1, 11))
        await site.run(500)
        await site.restore(*range(3, 11))
        assert site.alerts == {}
        await site.run(560)
        await site.restore(2)
        await site.run(619)
        assert site.fences == []
        await site.run(621)
        assert site.switched_off == ["h1"]


@pytest.mark.parametrize("found", ["gone", "off", "crashed"])
@pytest.mark.parametrize("fence_after", [WAIT, None])
async def test_vms_that_went_down_with_a_host_restart_when_it_answers_again(found, fence_after):
    site = Site()
    async with site.open(fence_after=fence_after):
        await site.lose(1)
    if found == "gone":
        del site.driver.guests["v1"]
    else:
        site.driver.guests["v1"] = attrs.evolve(site.driver.guests["v1"], state=found)
    async with site.open(fence_after=fence_after) as c:
        site.driver.restore_host("h1")
        await site.sync(running={}, off={}, crashed={})  # It answers, but lists nothing yet.
    async with site.open(fence_after=fence_after) as c:
        await site.run(500)
        restart = ["deploy" if found == "gone" else "resume"] if fence_after else []
        assert [action.operation for action in site.driver.sent] == restart
        assert (c.vm("v1") is None) == (found == "gone" and not fence_after)


async def test_a_vm_that_outlived_the_loss_of_its_host_is_not_restarted_later():
    site = Site()
    async with site.open() as c:
        await site.lose(1)
        await site.restore(1)
        del site.driver.guests["v1"]
        await site.run(100)
        assert (c.vm("v1"), site.driver.sent) == (None, [])


async def test_a_vm_that_vanished_with_its_host_waits_while_it_may_be_on_another():
    site = Site()
    async with site.open() as c:
        await site.lose(1, 2)
        await site.run(10)
        del site.driver.guests["v1"]
        await site.restore(1)
    async with site.open() as c:
        await site.run(50)
        assert ((await c.wait_for("v1")).state, site.driver.sent) == ("parked", [])
        await site.restore(2)
        await site.run(60)
        assert site.restarted == ["v1"]


@pytest.mark.parametrize("error", [None, "no power switch"])
async def test_a_host_that_is_back_empty_keeps_its_vms_until_its_fence_ends(error, caplog):
    caplog.set_level(logging.INFO, "vmplan")
    site = Site(slow={"h1": None})
    async with site.open() as c:
        await site.lose(1)
        await site.run(125)
        del site.driver.guests["v1"]
        await site.restore(1)
        await site.run(150)
        assert (where(c, "v1"), site.restarted) == (("running", "h1"), [])
        site.driver.finish("h1", error=error)
        await site.run(170)
        assert site.restarted == ["v1"]
    assert ("host h1: active (fencing)" in caplog.text) == bool(error)


async def test_a_fenced_host_that_answers_again_hints_at_undrain():
    site = Site()
    async with site.open() as c:
        await site.lose(1)
        await site.run(125)
        assert "undrain" not in c.host("h1").reason
        await site.restore(1)
        assert "it answers again, so `vmplan undrain`" in c.status().draining[0].reason


async def test_a_host_without_an_agent_is_named_beforehand_and_gets_no_fence():
    site = Site()
    site.driver.fenceable = {"h2", "h3"}
    async with site.open() as c:
        assert "none is set for h1," in site.alerts["fence agents"]
        await site.lose(1)
        assert "h1: it has no fence agent" in str(c.explain("v1"))
        await site.run(500)
        assert site.fences == []
        await c.configure(fence_after=False)
        assert site.alerts == {}


async def test_explain_names_a_second_copy_as_what_would_keep_a_fenced_hosts_vm_down():
    site = Site()
    running = {"h1": [vm("v1")], "h2": [vm("v2"), vm("v1")], "h3": [vm("v3")]}
    async with site.open() as c:
        await site.sync(running=running)
        await site.sync(running=running, unreachable={"h1": "timeout"})
        assert "once h1 is fenced, v1 stays down while a second copy" in str(c.explain("v1"))
        await c.fence("h1")
        await settle()
        assert site.restarted == []


@pytest.mark.parametrize(
    ("rules", "outcome"),
    [
        ({"pin": "h1"}, "v1 waits, since no other host could take it"),
        ({"conflicts": ["v2", "v3"]}, "v1 waits, since no other host could take it"),
        ({"on_lost": "forget"}, "v1 is forgotten"),
    ],
)
@pytest.mark.parametrize("besides", [None, "a VM", "a release"])
async def test_no_host_is_powered_off_for_a_vm_that_would_not_restart(rules, outcome, besides):
    site = Site()
    site.driver.guests.pop("v1")
    site.driver.add_guest(vm("v1", **rules), host="h1")
    if besides == "a VM":
        site.driver.add_guest(vm("other"), host="h1")
    async with site.open() as c:
        await site.lose(1)
        assert f"once h1 is fenced, {outcome}" in str(c.explain("v1"))
        if besides == "a release":
            await c.release(["v1"])
        await site.run(200)
        assert site.switched_off == (["h1"] if besides else [])


@pytest.mark.parametrize("again", [False, True])
async def test_a_vm_that_is_observed_as_gone_restarts_although_its_host_is_lost(again):
    site = Site()
    async with site.open() as c:
        if again:
            await c.sync(site.hosts, unreachable={"h1": "down"})
            await c.sync(site.hosts)
        await c.sync(site.hosts, unreachable={"h1": "down"})
        await c.observe("v1", "gone")
        await settle()
        assert site.restarted == ["v1"]


async def test_a_stopped_copy_elsewhere_stays_known_while_a_vms_host_is_powered_off():
    site = Site(slow={"h1": None})
    async with site.open() as c:
        await site.lose(1)
        await site.run(WAIT + 10)
        listed = {"h1": [], "h2": [vm("v2")], "h3": [vm("v3")]}
        await c.sync(site.hosts, running=listed, off={"h1": [], "h2": [vm("v1")], "h3": []}, age=0)
        assert (site.switched_off, list(c.host("h2").unmanaged)) == (["h1"], ["v1"])
