"""An executor on the test's clock, with drivers and stores that misbehave on demand."""

import asyncio

from vmplan import Action, Executor, Limits, Outcome, Plan, StoreError
from vmplan.testing import MemoryStore


def executor_on(driver, database=":memory:", *, tick=1.0, **limits):
    clock = asyncio.get_running_loop().time
    return Executor.open(database, driver, limits=Limits(**limits), tick=tick, clock=clock)


def deploy(vm, host, **options):
    return Action.deploy(vm, host=host, **options)


def migrate(vm, source, host, **options):
    return Action.migrate(vm, source=source, host=host, **options)


def deploys(**hosts):
    return Plan([deploy(vm, host) for vm, host in hosts.items()])


def vms(items):
    """The VMs of actions, records or refusals."""
    return [getattr(item, "action", item).vm for item in items]


def now():
    return asyncio.get_running_loop().time()


async def settle():
    """Let all that can run do so: the virtual clock moves only when nothing is runnable."""
    await asyncio.sleep(0.001)


async def finish(driver, *names, error=None):
    await settle()
    for vm in names:
        driver.finish(vm, error=error)
    await settle()


def action_state(explanation):
    """The state of a VM's open action, or else of its last; "unknown" if its outcome is."""
    if explanation.outcome_unknown:
        return "unknown"
    record = next(iter(explanation.actions), explanation.last)
    return record and record.state


def plan_status(executor, plan_id):
    (plan,) = (plan for plan in executor.status().plans if plan.id == plan_id)
    return plan


async def endings(executor):
    """How each VM's latest action ended."""
    return {record.action.vm: record.state for record in reversed(await executor.history())}


class Accepting:
    """A driver without a probe. It accepts each action, and leaves the result to `report`."""

    def __init__(self):
        self.sent = []

    async def apply(self, action):
        self.sent.append(action)
        return Outcome.RUNNING


class Scripted(Accepting):
    """Answers with `applies` and `probes`: a value, an exception or an async function."""

    def __init__(self, applies=Outcome.RUNNING, probes=Outcome.RUNNING):
        super().__init__()
        self.applies, self.probes = applies, probes
        self.probed = []

    async def apply(self, action):
        self.sent.append(action)
        return await _play(self.applies, action)

    async def probe(self, action):
        self.probed.append(action)
        return await _play(self.probes, action)


async def _play(script, action):
    if isinstance(script, BaseException):
        raise script
    return await script(action) if callable(script) else script


async def hang(action):
    await asyncio.Event().wait()


class Disk(MemoryStore):
    """A store whose commits take time, and can fail before or after they land."""

    def __init__(self, seconds=0):
        super().__init__()
        self.seconds = seconds
        self.full = False
        self.unreadable = False
        self.lose_next_answer = False
        self.commits = 0

    async def commit(self, changes, now):
        if self.seconds:
            await asyncio.sleep(self.seconds)
        if self.full:
            raise StoreError("the disk is full")
        await super().commit(changes, now)
        self.commits += 1
        if self.lose_next_answer:
            self.lose_next_answer = False
            raise StoreError("the connection was lost")

    async def load(self):
        if self.unreadable:
            raise StoreError("the disk cannot be read")
        return await super().load()
