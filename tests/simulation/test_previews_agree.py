"""The drain preview, the rebalancing preview and the real controller must tell one story."""

import asyncio
from random import Random

import pytest

from tests.runtime.small_cloud import cloud, host, now, previewed, settle, until, vm
from vmplan import Action, Cause, Group, Limits, Plan, Tuning
from vmplan.planners.rebalance.preview import Move, duration
from vmplan.testing import FakeDriver

SECONDS = 60
"""What both previews allow for an operation that has no history."""


def random_limits(rng):
    return Limits(
        per_host=rng.choice((1, 2, 3)),
        per_cluster=rng.choice((2, 3, 30)),
        migrations_in=rng.choice((None, 1)),
        patience=rng.choice((0, 60, 1000)),
        timeout=(timeout := rng.choice((25, 300, 300))),
        max_duration=timeout,
    )


def random_vm(rng, name):
    rule = rng.choice(
        [{}] * 8
        + [{"pin": "h0"}, {"movable": False}, {"hosts": ["h0", "h1"]}]
        + [{"groups": [Group.apart("a")]}, {"groups": [Group.together("t")]}] * 2
    )
    return vm(name, rng.randint(1, 4), **rule)


async def test_the_previews_verdict_is_the_real_drains():
    seen = set()
    for seed in range(25):
        rng = Random(seed)
        hosts = {f"h{n}": rng.choice((8, 10)) for n in range(rng.randint(2, 4))}
        running = {h: [vm(f"{h}.{n}", 4) for n in range(2)] for h in hosts}
        running["h0"] = [random_vm(rng, f"h0.{n}") for n in range(2)]
        driver = FakeDriver(SECONDS)
        async with cloud(driver, hosts, running=running, limits=random_limits(rng), tick=5) as c:
            await c.release(rng.sample([v.id for v in running["h1"]], rng.randint(0, 2)))
            preview = await previewed(c, "h0")
            await c.drain("h0")
            await asyncio.sleep(5)
            early = c.drain_status("h0")
            await asyncio.sleep(10 * SECONDS)
            final = c.drain_status("h0")
        assert final.progress == ("done" if preview.ok else "blocked"), seed
        assert final.blockers == preview.blockers, seed
        assert early.progress != "blocked" or early == final, seed
        seen.add((early.progress, bool(early.blockers), final.progress))
    assert seen >= {
        ("moving", False, "done"),
        ("moving", True, "done"),
        ("moving", True, "blocked"),
        ("blocked", True, "blocked"),
    }


async def test_a_drain_is_not_blocked_by_a_backoff_but_names_the_failure():
    driver = FakeDriver(1, failing={"a": "no route"})
    async with cloud(driver, {"h0": 8, "h1": 8}, running={"h0": [vm("a")]}) as c:
        await c.drain("h0")
        while not (status := c.drain_status("h0")).blockers:
            await asyncio.sleep(0.25)
        assert (status.progress, (await previewed(c, "h0")).ok) == ("moving", True)
        assert "no route" in status.blockers[0].reason
        await until(1000)
        assert (c.drain_status("h0").progress, (await previewed(c, "h0")).ok) == ("blocked", False)


@pytest.mark.parametrize(("size", "progress"), [(4, "moving"), (9, "blocked")])
async def test_a_drain_waits_for_a_host_that_is_set_aside_only_if_that_has_room(size, progress):
    driver, running = FakeDriver(failing={"x": "broken"}), {"h0": [vm("a", size)]}
    async with cloud(driver, {"h0": 10, "h1": 8}, running=running, tuning=Tuning(strikes=1)) as c:
        await c.request([vm("x")])
        while not driver.sent:
            await asyncio.sleep(0.1)
        driver.failing.clear()
        await c.add_hosts([host("h2", 1)])
        await until(30)
        await c.drain("h0")
        await settle()
        assert "set aside" in c.host("h1").reason
        assert c.drain_status("h0").progress == progress
        assert (await previewed(c, "h0")).ok == (progress == "moving")


async def test_a_drain_is_not_blocked_while_a_vm_beyond_the_named_blockers_can_move():
    vms = [vm(f"a{n}", movable=False) for n in range(101)] + [vm("z")]
    async with cloud(FakeDriver(), {"h0": 200, "h1": 8}, running={"h0": vms}) as c:
        await c.drain("h0")
        status = c.drain_status("h0")
        assert (status.progress, len(status.blockers)) == ("moving", 100)
        assert len((await previewed(c, "h0")).blockers) == 101


async def test_both_previews_give_a_drains_moves_the_same_time():
    for seed in range(20):
        rng = Random(seed)
        hosts = {f"h{n}": 20 for n in range(rng.randint(2, 4))}
        running = {"h0": [vm(f"v{n}") for n in range(rng.randint(2, 7))]}
        limits = random_limits(rng)
        async with cloud(FakeDriver(None), hosts, running=running, limits=limits) as c:
            preview = await previewed(c, "h0")
            await c.drain("h0")
            await settle()
            planned = c.drain_status("h0").moves
        moves = [Move(vm=a.vm, source=a.source, host=a.host, reason="") for a in planned]
        assert len(moves) == len(preview.moves)
        seconds = duration("default", moves, limits, SECONDS, Cause.DRAIN)
        assert seconds == pytest.approx(preview.seconds), seed


async def test_the_rebalancing_preview_gives_any_moves_the_time_that_they_then_take():
    for seed in range(30):
        rng = Random(seed)
        hosts = {f"h{n}": 20 for n in range(5)}
        routes = {f"v{n}": rng.sample(list(hosts), 2) for n in range(10)}
        moves = [Move(vm=name, source=a, host=b, reason="") for name, (a, b) in routes.items()]
        running = {h: [vm(move.vm) for move in moves if move.source == h] for h in hosts}
        limits = random_limits(rng)
        async with cloud(FakeDriver(SECONDS), hosts, running=running, limits=limits, tick=5) as c:
            began = now()
            plan = Plan([Action.migrate(m.vm, source=m.source, host=m.host) for m in moves])
            await c.submit(plan)
            while any(c.explain(move.vm).actions for move in moves):
                await asyncio.sleep(5.0001)
            took = max(c.explain(move.vm).last.changed_at for move in moves) - began
        seconds = duration("default", moves, limits, SECONDS, Cause.SUBMIT)
        assert seconds == pytest.approx(took), seed


async def test_both_previews_allow_a_migration_the_same_time_without_a_history():
    running = {"h0": [vm("a", 4), vm("b", 4)]}
    async with cloud(FakeDriver(), {"h0": 8, "h1": 8}, running=running) as c:
        rebalancing = (await c.rebalance(dry_run=True)).preview
        first = (await previewed(c, "h0")).moves[0]
    assert (len(rebalancing.moves), rebalancing.seconds) == (1, first.end - first.start)
