"""Write two databases with some of everything as SQL. Run `python -m tests.stores.format_1`.

Once format 1 is released the texts never change, since they stand for the users' databases.
"""

import asyncio
import contextlib
import sqlite3
import tempfile
from pathlib import Path

from tests.console.cloud import ask, cloud, vmplan
from vmplan import VM, Application, Controller, Gang, Group, Host, Queue, Quota, TaskGroup
from vmplan.stores import schema
from vmplan.testing import FakeDriver

TEXT = Path(__file__).with_suffix(".sql")
RULED_TEXT = TEXT.with_name("format_1_ruled.sql")

HOSTS = [
    Host(
        name,
        {"cpu": 4},
        labels={"rack": name},
        overcommit={"cpu": 2},
        occupied={"cpu": 0.5},
        images=["os"],
    )
    for name in ("h1", "h2", "h3")
]
PINNED = VM(
    "pinned",
    {"cpu": 4},
    pin="h1",
    hosts=["h1", "h2"],
    requires={"rack": ["h9"]},
    requirement="MAX_CPU > 1",
    rank="- RUNNING_VMS",
    conflicts=["x.*"],
    replaces=["y.*"],
    groups=[Group.apart("g", by="rack", domain="a"), Group.together("t", hard=False)],
    soft=["requires"],
    image="os",
    movable=False,
    preemptible=False,
)
APPLICATION = Application(
    "ci",
    user="u1",
    groups=["dev"],
    queue="teams.a",
    gang=Gang(task_groups=[TaskGroup("w", 2, {"cpu": 2}, per_host=1)], timeout=600, hard=True),
)
QUEUES = [Queue("teams.a", guarantee={"cpu": 2}, maximum={"cpu": 6}, preempt=True)]
QUOTAS = [Quota(user="*", applications=2), Quota(group="dev", resources={"cpu": 5})]


def populated(path):
    """Hosts, VMs, plans, open and ended actions, and commands both answered and queued."""

    async def run():
        async with cloud(path):
            assert (await ask("pause", "west", "--db", path, "--wait", 100)).exit_code == 0

    asyncio.run(run())
    assert vmplan("cancel", 3, "--db", path).exit_code == 0
    return path


def ruled(path):
    """Rules, a breach, a blocked drain, a reservation, tenants, and a gang in mid-swap."""

    async def run():
        settings = {"queues": QUEUES, "quotas": QUOTAS, "clock": lambda: 1000}
        async with Controller.open(path, FakeDriver(None), **settings) as c:
            await c.add_hosts(HOSTS)
            await c.adopt([PINNED], host="h1")
            await c.drain("h1")
            await c.add_application(APPLICATION)
            await c.idle()
            await c.request([VM("big", {"cpu": 7}, pin="h2")])
            await c.idle()
            await c.request([VM("ci.0", {"cpu": 1}, application="ci", task_group="w")])
            while not c.status().counts["actions_applying"]:
                await c.tick()

    asyncio.run(run())
    return path


def main():
    assert len(schema.MIGRATIONS) == 1, "this version cannot write format 1"
    marks = [f"PRAGMA application_id = {schema.APPLICATION_ID};", "PRAGMA user_version = 1;"]
    for text, fill in (TEXT, populated), (RULED_TEXT, ruled):
        with tempfile.TemporaryDirectory() as folder:
            path = fill(Path(folder, "state.db"))
            with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
                db.execute("UPDATE owner SET process = 'pid 100 on controller'")
                text.write_text("\n".join([*marks, *db.iterdump(), ""]), encoding="utf-8")


if __name__ == "__main__":
    main()
