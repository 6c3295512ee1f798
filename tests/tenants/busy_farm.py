"""A random farm with a deep backlog, and a trace of all that its cycles decide."""

import asyncio
import contextlib
import random
from unittest import mock

import attrs

from vmplan import VM, Application, Controller, Gang, Host, Outcome, Queue, Quota, Tuning
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import GangHosts, GaveUp, Proposal, Revisit, Unplaced
from vmplan.stores.memory import MemoryStore
from vmplan.testing import run_virtual

APPLICATIONS = {"a1": "a", "a2": "a", "a3": "a", "b1": "b.x", "b2": "b.x", "c1": "b.y"}
RARE = {"priority": 1}, {"ttl": 9}, {"pin": "h0"}, {"deadline": 20}, {"conflicts": ["1.*"]}


class Instant:
    async def apply(self, action):
        return Outcome.DONE


def _queue(dice, name, preempts):
    return Queue(
        name,
        guarantee={"cpu": 6},
        maximum=dice.choice([{}, {}, {"cpu": 12}]),
        order=dice.choice(["fifo", "fifo", "fair"]),
        by_priority=dice.random() < 0.7,
        preempt=dice.choice([None, True, True]) if preempts else None,
        preempt_after=5,
    )


class Farm:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        preempts, users = dice.random() < 0.5, dice.sample(list(APPLICATIONS), dice.randint(0, 3))
        self.settings = {
            "queues": [_queue(dice, name, preempts) for name in ("a", "b.x", "b.y")],
            "quotas": [Quota(user=user, resources={"cpu": dice.choice([4, 9])}) for user in users],
            "tuning": Tuning(reserve_for=dice.choice([0, 4, 4, 12, 300])),
            "headroom": int(dice.random() < 0.1),
        }
        owners = dice.choice([[None], [*APPLICATIONS], ["a1", "a2", "b1"], ["a1", "a2", None]])
        self.kinds = [
            {
                "resources": {"cpu": dice.choice([1, 2, 2, 3, 6])},
                "application": dice.choice(owners),
                **dice.choice([{}] * 6 + [{"priority": 1}, {"ttl": 9}]),
            }
            for _ in range(dice.randint(2, 7))
        ]

    async def run(self):
        store, clock = MemoryStore(), asyncio.get_running_loop().time
        for steps in range(9), range(9, 13):  # With a restart between them.
            async with Controller.open(store, Instant(), clock=clock, **self.settings) as c:
                await c.add_hosts(Host(f"h{i}", {"cpu": 8}) for i in range(4))
                for step in steps:
                    await self._step(c, step)

    async def _step(self, c, step):
        dice = self.dice
        for name, queue in APPLICATIONS.items():
            await c.add_application(Application(name, user=name, queue=queue))
        # The first kinds fill the hosts, so that the others have something to preempt.
        kinds, count = (self.kinds, dice.choice([2, 12, 25])) if step else (self.kinds[:2], 50)
        await c.request(self._vm(f"{step}.{i}", kinds) for i in range(count))
        await asyncio.sleep(dice.choice([0.5, 3, 8]))
        await c.release(vm.id for vm in self._some(c, "running", dice.choice([0.05, 0.2, 0.5])))
        await c.idle()
        match dice.randrange(12):
            case 0:
                await c.release(vm.id for vm in self._some(c, "waiting", 0.2))
            case 1:
                await c.update(attrs.evolve(vm, priority=1) for vm in self._some(c, "waiting", 0.1))
            case 2:
                await c.fence(host := f"h{dice.randrange(4)}")
                await asyncio.sleep(1)
                await c.undrain(host)
            case 3:
                await c.configure(tuning=Tuning(reserve_after=dice.choice([0, 20]), reserve_for=4))
            case 4 if self.settings["queues"][0].order == "fifo":
                gang = Gang(count=2, resources={"cpu": 4})
                await c.add_application(Application(name := f"g{step}", queue="a", gang=gang))
                await c.request(VM(f"{name}.{i}", {"cpu": 4}, application=name) for i in range(2))

    def _vm(self, name, kinds):
        rare = self.dice.choice(RARE) if self.dice.random() < 0.04 else {}
        return VM(name, **self.dice.choice(kinds) | rare)

    def _some(self, c, state, share):
        vms = sorted((found.vm for found in c.find(state=state)), key=lambda vm: vm.id)
        return [vm for vm in vms if self.dice.random() < share]


@contextlib.contextmanager
def _traced(trace):
    decide = Planner.decide

    def tracing(planner, snapshot, now):
        trace.append(now)
        for decision in decide(planner, snapshot, now):
            if isinstance(decision, Proposal | Unplaced | GangHosts | GaveUp | Revisit):
                trace.append(decision)
            yield decision

    with mock.patch.object(Planner, "decide", tracing):
        yield


def trace_of(seed):
    """When each cycle ran, and what it started, reserved and preempted."""
    with _traced(trace := []):
        run_virtual(Farm(seed).run())
    return trace
