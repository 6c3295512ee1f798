"""A small cloud with one of everything that an operator must be able to see."""

import asyncio
import contextlib
import time

from click.testing import CliRunner

from vmplan import VM, Action, Controller, Host, Limits, Operation, Plan
from vmplan.console.main import cli
from vmplan.testing import FakeDriver


def vmplan(*arguments):
    return CliRunner().invoke(cli, [str(a) for a in arguments], catch_exceptions=False)


async def ask(*arguments):
    """Run a command as another process would, while the controller goes on."""
    return await asyncio.to_thread(vmplan, *arguments)


def able(*arguments, **options):
    """A driver that can prefetch and abort."""
    return FakeDriver(*arguments, operations=list(Operation), can_abort=True, **options)


@contextlib.asynccontextmanager
async def cloud(database, tick=0.02):
    """#1 awaits approval in plan 1. In plan 2, #2 holds h1, #3 waits, #4 failed, #5 timed out.

    The clock starts 90 s behind and then catches up. That jump passes #5's deadline and no other,
    so the order of events does not hang on how long a commit takes.
    """
    driver = able(None, slow={"bad": 0}, failing={"bad": "disk is [bold]corrupt"})
    limits = Limits(manual=["west"], timeouts={"poweroff": 80}, max_duration=80)
    loop = asyncio.get_running_loop()
    origin = time.time() - loop.time() - 90
    async with Controller.open(
        database, driver, limits=limits, tick=tick, clock=lambda: origin + loop.time()
    ) as controller:
        await controller.add_hosts([Host(name, {"cpu": 8}) for name in ("h1", "h2", "h3")])
        await controller.add_hosts([Host(n, {"cpu": 8}, cluster="west") for n in ("w1", "w2")])
        places = {"db": "w1", "slow": "h1", "next": "h1", "bad": "h2", "lost": "h3"}
        for vm, host in places.items():
            await controller.adopt([VM(vm, {"cpu": 1})], host=host)
        await controller.request([VM("huge", {"cpu": 10})])
        await controller.submit(
            Plan([Action.migrate("db", source="w1", host="w2")], optimizes="west")
        )
        actions = [Action.terminate(vm, host=places[vm]) for vm in ("slow", "next", "bad")]
        await controller.submit(Plan([*actions, Action.poweroff("lost", host="h3")]))
        await controller.wait_for("bad")
        origin += 90
        await controller.tick()
        yield controller, driver


def stopped_cloud(database):
    """Leave the cloud in a database, with no controller running."""

    async def run():
        async with cloud(database):
            pass

    asyncio.run(run())
    return database
