"""How the dumps of format 2 were made. `python -m tests.stores.format_2` writes the missing ones.

A dump stands for users' databases, so it is never written again. To cover something new, add a
function to `FILLERS`. This file has no use once there is a format 3.
"""

import asyncio
import contextlib
import json
import os
import re
import sqlite3
import tempfile
import time
from pathlib import Path

from tests.console.cloud import ask
from vmplan import (
    VM,
    Action,
    ActionFailed,
    Application,
    Controller,
    Executor,
    Facts,
    Gang,
    Host,
    Limits,
    Operation,
    Plan,
    Queue,
    Quota,
    Rebalancing,
    TaskGroup,
    Tuning,
    Unmanaged,
    Window,
)
from vmplan.state.commands.operations import Perform
from vmplan.stores import schema
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver

DB = "state.db"
CELLS = [{"cpu": 8, "memory": 8192}] * 2


class Driver(FakeDriver):
    """It reports progress and ignores aborts. For the VM `stubborn` it ignores cancellation."""

    def __init__(self, **options):
        super().__init__(operations=[*Operation, "snapshot"], **options)
        self.closed = asyncio.Event()

    async def apply(self, action):
        while action.vm == "stubborn" and not self.closed.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await self.closed.wait()
        return await super().apply(action)

    async def abort(self, action):
        pass

    async def progress(self, action):
        return "40% copied"


@contextlib.asynccontextmanager
async def controller(driver, **settings):
    """Yields a controller, and a function that lets some seconds pass on its clock."""
    now = time.time() // 1

    async def after(seconds=0):
        nonlocal now
        now += seconds
        for _ in range(10):
            await c.tick()
            await asyncio.sleep(0.02)

    try:
        async with Controller.open(DB, driver, tick=None, clock=lambda: now, **settings) as c:
            yield c, after
    finally:
        driver.closed.set()


async def console(line):
    result = await ask(*line.split(), "--db", DB)
    assert result.exit_code == 0, (line, result.output)


def vm(name, cpu=1, **options):
    return VM(name, {"cpu": cpu}, **options)


async def busy():
    """Hardware, images, data and facts, and actions that are in flight, aborted or abandoned."""
    driver = Driver()
    driver.abortable = ["deploy", "migrate"]
    settings = {
        "limits": Limits(
            per_host=8, operations={"prefetch": 2}, manual=["default"], probe_timeout=0.2
        ),
        "tuning": Tuning(strikes=1, rest=600),
    }
    async with controller(driver, **settings) as (c, after):
        size = {"cpu": 16, "memory": 16384, "gpu": 2, "nic": 2}
        await c.add_hosts(Host(n, size, cells=CELLS, devices=["gpu", "nic"]) for n in ("g1", "g2"))
        await c.add_hosts([Host("cache", {"cpu": 4}, images=["old"], max_images=1)])
        await c.add_hosts(Host(name, {"cpu": 16}) for name in ("h1", "h2", "broken", "retired"))
        await c.decommission("retired")
        await c.occupy("h2", {"cpu": 1})
        names = "saved", "grown", "growing", "stopped", "undecided", "mover", "stubborn", "ill"
        await c.adopt([*map(vm, names), vm("brief", ttl=20)], host="h1")
        await c.adopt([VM("found", {"cpu": 2, "gpu": 1})], host="g1")
        await c.adopt([VM("known", {"cpu": 1, "gpu": 1})], host="g2")
        facts = Facts(
            data={"xml": "<domain name='it''s 雲'/>"},
            resources={"cpu": 2},
            hosts=["g1", "g2"],
            reason="its disk is on their pool",
            immovable="it has a GPU",
            rebalance=False,
            allocation={"gpu": [1]},
        )
        await c.record_facts({"known": facts})

        driver.slow = dict.fromkeys(["bound", "aborted", "homing"])
        driver.failing = {
            "mended": ActionFailed("no such image", retry=False),
            "refused": ActionFailed("an election is under way", blame="nobody"),
            "undecided": "it ignores ACPI",
        }
        bound = {"cells": 1, "image": "debian", "data": {"template": [1, None]}, "pin": "g1"}
        await c.request([VM("bound", {"cpu": 4, "memory": 4096, "gpu": 0.5}, **bound)])
        await c.request([vm("homing", prefers=["broken", "h2"]), vm("mended", pin="h2")])
        await c.request([vm("aborted", pin="h2")])
        await c.prefetch("new", ["cache"])
        await c.resize("grown", {"cpu": 2})
        await c.submit(Plan([Action.poweroff("stopped", host="h1", name="night")]))
        await c.stop(["undecided"])
        await after()
        await c.abort(driver.running["aborted"].id)
        await c.release(["aborted"])
        await c.start(["undecided"])
        await after(5)
        del driver.failing["mended"], driver.slow["aborted"], driver.slow["homing"]
        driver.finish("homing", error="no space left")
        driver.finish("aborted", error="it was stopped")
        driver.finish("bound")
        await c.move("ill", "h2")
        await after()
        await after(5)

        driver.seconds = None
        await c.observe("ill", "paused", detail="its disk is full")
        await c.request([vm("refused", pin="h2"), vm("late", 99, deadline=3000)])
        await c.request([VM("arriving", {"cpu": 2, "gpu": 1}, pin="g2")])
        await c.retry(["mended"])
        await c.prefetch("alpine", ["h2"])
        await c.perform("saved", "snapshot", {"name": "monday"})
        await c.resize("growing", {"cpu": 3})
        await c.reboot(["stubborn"])
        move = Action.migrate("mover", source="h1", host="h2", name="make-room")
        await c.approve((await c.submit(Plan([move], optimizes="default"))).plan)
        await after(15)
        await c.abort(driver.running["mover"].id)
        await c.drain("g2")
        await c.alert("storage", "the pool is nearly full")
        await c.pause("west")
        await after(15)
        driver.finish("refused")
        await after()


async def lost():
    """Inventories, strays, hosts in each stage of a failover, and trimmed events."""
    driver = Driver(slow={"hanging": None, "on-fenced": None}, failing={"jammed": "no answer"})
    troubled = ["fenced", "hanging", "jammed", "back", "disabled"]
    hosts = [Host(name, {"cpu": 8}) for name in [*troubled, *(f"h{i}" for i in range(1, 7))]]
    driver.fenceable = [host.id for host in hosts]
    settings = {"fence_after": 30, "limits": Limits(events=40, max_duration=600)}
    async with controller(driver, **settings) as (c, after):
        running = {host.id: [] for host in hosts}
        running |= {name: [vm(f"on-{name}")] for name in troubled}
        running["h1"] = [vm("missing", data={"disk": 1}), vm("twice")]

        async def sync(*unreachable, **more):
            listed = {host: vms for host, vms in running.items() if host not in unreachable}
            down = dict.fromkeys(unreachable, "no route to host")
            off = {host: [] for host in listed}
            await c.sync(hosts, running=listed, off=off, unreachable=down, age=0, **more)
            await after()

        await sync()
        many = [vm(f"v{i}", 0.01) for i in range(257)]  # One more than are remembered by name.
        await c.adopt(many, host="h2")
        for each in many:
            await c.observe(each.id, "gone")
        await after(2)
        await sync("fenced", "hanging", "jammed")
        await after(31)
        await sync("fenced", "hanging", "jammed")
        await after(2)
        running["fenced"] = []
        await sync("hanging", "jammed", "back")
        await after(2)
        del running["back"], running["h1"][0]
        running |= {"h2": [vm("twice")], "unknown": [vm("astray")]}
        await sync(
            "hanging",
            "jammed",
            disabled={"disabled": "its disk is failing"},
            unmanaged={"h3": [Unmanaged("router", {"cpu": 1}, reason="it is not ours")]},
        )


async def tenants():
    """Gangs in every stage, and reservations on hosts and under limits."""
    driver = Driver()
    queues = [Queue("open"), *(Queue(name, maximum={"cpu": 4}) for name in ("small", "tight"))]
    quotas = [Quota(group="dev", resources={"cpu": 100})]
    settings = {"queues": queues, "quotas": quotas, "tuning": Tuning(reserve_for=100)}

    def members(application, count, cpu=1, **options):
        names = (f"{application}.{i}" for i in range(count))
        return [vm(name, cpu, application=application, **options) for name in names]

    async with controller(driver, limits=Limits(per_host=4), **settings) as (c, after):

        async def add(name, queue="open", gang=None):
            application = Application(name, user="ann", groups=["dev"], queue=queue, gang=gang)
            await c.add_application(application)

        def gang(count, cpu, cluster, timeout=900, hard=False):
            group = TaskGroup("w", count, {"cpu": cpu}, cluster=cluster)
            return Gang(task_groups=[group], timeout=timeout, hard=hard)

        await c.add_hosts([Host("h1", {"cpu": 32})])
        await c.add_hosts([Host(name, {"cpu": 4}, cluster=name) for name in ("full", "doomed")])
        await c.add_hosts([Host("numa", {"cpu": 16, "memory": 16384}, cells=CELLS, cluster="numa")])
        await c.adopt([vm("filler", 3)], host="full")
        for name, queue in ("a", "small"), ("b", "tight"), ("leaving", "open"):
            await add(name, queue)
            await c.adopt(members(name, 3 if queue != "open" else 1), host="h1")
        await add("split", gang=gang(2, 1, "doomed"))
        await c.request(members("split", 2, task_group="w", cluster="doomed"))
        await add("hopeless", gang=gang(2, 3, "doomed", timeout=10, hard=True))
        await add("idle", gang=Gang(count=2, resources={"cpu": 2, "memory": 1024}, cells=1))
        await add("large", "small")
        await c.request(members("large", 1, 3, cluster="default"))
        await add("crowd", "tight", gang(2, 2, "default"))
        await c.request(members("crowd", 2, 2, task_group="w"))
        await c.request([vm("big", 4, pin="full")])
        await after()
        await after(3)
        await c.release(["a.0", "b.0"])
        await after(50)
        await after(55)
        await c.fence("doomed")
        driver.seconds = None
        await c.remove_application("leaving")
        await after(1)


async def queued():
    """A stopped controller with no default setting, and each kind of command queued for it."""
    driver = Driver(seconds=None)
    limits = Limits(
        per_host=2,
        per_cluster=20,
        hosts={"h1": 4},
        clusters={"west": None},
        migrations_in=1,
        migrations_out=1,
        timeout=200,
        timeouts={"migrate": 900},
        patience=30,
        manual=["default", "west"],
        approval_timeout=7200,
        probe_interval=1,
        probe_timeout=10,
        history=1000,
        backlog=1000,
    )
    tuning = Tuning(
        attempts=4,
        reserve_after=5,
        reserve_share=0.2,
        tolerance=0.2,
        stuck_after=20,
        warm_queue=6,
    )
    rebalancing = Rebalancing(
        mode="recommend",
        interval=900,
        goal="spread",
        tolerance=0.2,
        load="usage",
        weights={"cpu": 1},
        budget=5,
        cooldown=60,
    )
    settings = {"limits": limits, "tuning": tuning, "rebalancing": rebalancing, "headroom": 1}
    settings |= {"window": Window(count=7, age=1, retry=30), "policy": "pack"}
    async with controller(driver, filters=[lambda vm, hosts: hosts.vms >= 0], **settings) as found:
        c, after = found
        await c.add_hosts(Host(f"h{i}", {"cpu": 16}) for i in range(1, 8))
        await c.add_hosts(Host(name, {"cpu": 16}, cluster="west") for name in ("w1", "w2"))
        await c.decommission("h7")
        await c.add_application(Application("old"))
        names = "abcdefghijk"
        await c.adopt(map(vm, names), host="h1")
        await c.adopt([vm("w")], host="w1")
        await c.stop(["a", "b"])  # Actions 1 and 2.
        await c.submit(Plan([Action.migrate("c", source="h1", host="h2")], optimizes="default"))
        await c.submit(Plan([Action.migrate("w", source="w1", host="w2")], optimizes="west"))
        await c.start(["a"])  # Action 5.
        await c.request([vm("flying", pin="h2")])  # Action 6.
        await after(2)
    Path("plan.json").write_text('{"actions": [{"operation": "reboot", "vm": "k", "host": "h1"}]}')
    Path("tenants.toml").write_text('[[queues]]\nname = "ci"\n[[quotas]]\nuser = "*"\n')
    for line in [
        "release k",
        "cancel --queued",
        "pause west",
        "resume west",
        "approve 2",
        "cancel --plan 3",
        "cancel 5",
        "abort 6",
        "resolve 2 done",
        "add-hosts h8 --cpu 16 --memory 16G --cells 2 --max-images 3 --label rack=r1",
        "add-hosts h7",
        "cordon h3 h4",
        "undrain h4",
        "drain h5",
        "fence h6",
        "decommission h6",
        "configure tenants.toml",
        "remove-application old",
        "add-application job --user ann --queue ci --gang 1 --member cpu=1",
        'request job.0 --cpu 1 --application job --on-lost restart --data {"x":1}',
        "adopt found --cpu 1 --host h2",
        "release d",
        "stop e",
        "start b",
        "reboot f",
        "move g --to h2",
        "resize h --cpu 2",
        "set i --priority 5",
        "retry j",
        "prefetch debian --host h2",
        "apply plan.json",
        "rebalance west",
    ]:
        await console(line)
    # No command line sends this one yet.
    perform = Perform(["j"], "snapshot", {"name": "monday"})
    await client_at(DB).enqueue(perform.kind, json.dumps(perform.to_arguments()), time.time())


async def restored():
    """A backup of an executor's database, which had itself been restored from a backup."""
    driver = FakeDriver(None)
    driver.no_fence = driver.no_early_resize = driver.no_set = "the cloud decides that"
    async with Executor.open("first.db", driver) as executor:
        await executor.submit(Plan([Action.deploy(name, host="h1") for name in ("sent", "unsent")]))
    assert (await ask("backup", "second.db", "--db", "first.db")).exit_code == 0
    async with Executor.open("second.db", driver) as executor:
        await executor.submit(Plan([Action.deploy("later", host="h2")]))
    assert (await ask("backup", DB, "--db", "second.db")).exit_code == 0


async def unconfirmed():
    """A restored controller that is still paused, with a VM that its backup had as released."""
    async with Controller.open("first.db", FakeDriver()) as c:
        await c.add_hosts([Host("h1", {"cpu": 4})])
        await c.adopt([VM("old", {"cpu": 1})], host="h1")
        await c.pause()
        await c.release(["old"])
    assert (await ask("backup", DB, "--db", "first.db")).exit_code == 0
    async with Controller.open(DB, FakeDriver()):
        pass


async def retired():
    """The source of a copy."""
    async with Executor.open(DB, FakeDriver(None)) as executor:
        await executor.submit(Plan([Action.deploy("sent", host="h1")]))
    assert (await ask("copy", DB, "copy.db")).exit_code == 0


FILLERS = [busy, lost, tenants, queued, restored, unconfirmed, retired]


def dump(fill):
    """What `fill` leaves in `DB` as SQL, with stand-ins for this machine's names."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        asyncio.run(fill())
        with contextlib.closing(sqlite3.connect(DB, isolation_level=None)) as db:
            db.execute("UPDATE owner SET process = 'pid 100 on controller'")
            lines = [
                f"PRAGMA application_id = {schema.APPLICATION_ID};",
                "PRAGMA user_version = 2;",
            ]
            text = "\n".join([*lines, *db.iterdump(), ""]).replace(os.getcwd(), "/var/lib/vmplan")
    return re.sub(r'"uptime [^"]*"', '"uptime of-another-boot"', text)


if __name__ == "__main__":
    assert len(schema.MIGRATIONS) == 2, "this version cannot write format 2"
    for fill in FILLERS:
        if not (path := Path(__file__).with_name(f"format_2_{fill.__name__}.sql")).exists():
            path.write_text(dump(fill), encoding="utf-8")
