"""Under `spread`, no VM waits beside a free slot that it could use.

Whenever the controller is at rest, no unsent deploy has a legal host with room, its image and a
free slot in a cluster that has one too. At rest means that the event loop has nothing left to run
at this instant. No tick and no `idle()` forces a cycle, so a lost wake-up shows.

A host that has failed the VM, or that keeps failing, is no host that it could use.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from random import Random

import attrs
import pytest
from hypothesis import settings

from tests.runtime.small_cloud import now
from tests.state import rule_checker
from vmplan import VM, Controller, Group, Host, Limits, Operation, Outcome, Tuning
from vmplan.planners import planner
from vmplan.simulation.clock import run_virtual, until_idle
from vmplan.state import unsent_deploys
from vmplan.state.persistence.tables import VMS
from vmplan.testing import MemoryStore

SEEDS = range(settings().max_examples // 4)
"""`--hypothesis-profile thorough` runs many more."""
NEVER = 1e6
SIZES = [{"cpu": 1, "memory": 2}, {"cpu": 2, "memory": 2}, {"cpu": 4, "memory": 6}]
DOWNLOADS = {"small": 8, "large": 25, "huge": 70}
STEPS = ["release", "pause", "add_host", "announce", "reopen"] * 2
STEPS += ["cordon", "relabel", "update", "sync", "fence", "restart"]


class Farm:
    """The driver, and the truth about hosts. It reports each result to the current controller."""

    def __init__(self, random):
        self.operations = ["deploy", "terminate", "prefetch"][: random.choice([2, 3, 3])]
        self.hosts, self.images, self.homes, self.jobs = {}, {}, {}, {}
        self.failed_on = defaultdict(set)
        self.failures_in_a_row = Counter()
        self.results = asyncio.Queue()
        self._random = random

    def add(self, host):
        self.hosts[host.id], self.images[host.id] = host, set(host.images)

    def lose(self, host):
        self.homes = {vm: home for vm, home in self.homes.items() if home != host}
        for job in [job for job in self.jobs.values() if job.host == host]:
            self.end(job, Outcome.FAILED)

    async def apply(self, action):
        self.jobs[action.id] = action
        self.images[action.host].difference_update(action.evict)
        seconds = self._random.choice([1, 5, 5, 5, 60]) * self._random.uniform(0.8, 1.2)
        if (image := self._image(action)) and image not in self.images[action.host]:
            seconds += DOWNLOADS[image]
        asyncio.get_running_loop().call_later(seconds, self.results.put_nowait, action)
        return Outcome.RUNNING

    async def probe(self, action):
        return Outcome.RUNNING if action.id in self.jobs else Outcome.ABSENT

    def end(self, action, outcome):
        del self.jobs[action.id]
        if outcome is Outcome.DONE and (image := self._image(action)):
            self.images[action.host].add(image)
        match action.operation, outcome:
            case Operation.DEPLOY, Outcome.DONE:
                self.homes[action.vm] = action.host
                self.failed_on[action.vm].clear()
                self.failures_in_a_row[action.host] = 0
            case Operation.DEPLOY, Outcome.FAILED:
                self.failed_on[action.vm].add(action.host)
                self.failures_in_a_row[action.host] += 1
            case Operation.TERMINATE, Outcome.DONE:
                del self.homes[action.vm]

    def distrusted(self, vm, host):
        return host in self.failed_on[vm] or self.failures_in_a_row[host] >= Tuning().strikes

    def _image(self, action):
        return action.spec.image if action.operation is Operation.DEPLOY else action.image


class WatchedStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.committed = asyncio.Event()

    async def commit(self, changes, now):
        await super().commit(changes, now)
        self.committed.set()

    async def planned(self):
        """The host of each VM that is starting."""
        rows = (dict(zip(VMS.columns, row, strict=True)) for row in (await self.load())[VMS])
        return {row["id"]: row["host"] for row in rows if row["state"] == "starting"}


class World:
    def __init__(self, seed, steps=None):
        self.random = random = Random(seed)
        # Few kinds of step at a time, since the wake-up of one hides a lost one of another.
        steps = steps or random.sample(STEPS, random.choice([2, 4, len(STEPS)]))
        self.steps = [*steps, *["request"] * (len(steps) // 2 + 1)]
        self.farm, self.store = Farm(random), WatchedStore()
        self.clusters = ["east", "west"][: random.choice([1, 1, 2])]
        self.limits = Limits(
            per_host=random.choice([1, 1, 2]),
            per_cluster=random.choice([2, 4, 30]),
            hosts=random.choice([{}, {"h0": 3}]),
            operations=random.choice([{}, {}, {"terminate": 1}]),
            timeout=NEVER,
        )
        self.images = random.choice([[None], [None, "large"], list(DOWNLOADS), list(DOWNLOADS)])
        self.failure_rate = random.choice([0, 0, 0.1])
        self.rule_chance = random.choice([0, 0.3, 0.7])
        self.vms, self.wanted, self.bound_to = {}, [], {}
        self.closed, self.unreachable, self.paused = set(), set(), set()
        self.owner = contextlib.AsyncExitStack()
        self.trace = []
        self.waits = 0
        """How often an unsent deploy was checked."""

    async def run(self):
        """The first breach of the promise, with what led to it. None if there is none."""
        async with self.owner:
            await self.restart()
            for _ in range(self.random.randint(2, 5)):
                await self.add_host()
            tasks = [asyncio.create_task(job()) for job in (self.watch, self.use, self.report)]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            return done.pop().result()

    async def watch(self):
        while True:
            await self.store.committed.wait()
            await until_idle()
            self.store.committed.clear()
            for breach in self.breaches(await self.store.planned()):
                return "\n".join([str(self.limits), *self.trace, f"{now():.3f} {breach}"])

    async def report(self):
        while True:
            if (action := await self.farm.results.get()).id in self.farm.jobs:
                fails = self.random.random() < self.failure_rate
                self.farm.end(action, outcome := Outcome.FAILED if fails else Outcome.DONE)
                self.log(f"{action}: {outcome}")
                await self.controller.report(action.id, outcome)

    async def use(self):
        for step in self.random.choices(self.steps, k=20):
            await getattr(self, step)()
            await asyncio.sleep(self.random.choice([0.1, 2, 15]) * self.random.uniform(0.5, 1))
        await asyncio.sleep(DOWNLOADS["large"])

    def log(self, text):
        self.trace.append(f"{now():.3f} {text}")

    async def call(self, method, *arguments, **options):
        self.log(f"{method} {arguments} {options or ''}")
        await getattr(self.controller, method)(*arguments, **options)

    # What users and operators do.

    async def restart(self):
        self.log("restart")
        await self.owner.aclose()
        opening = Controller.open(self.store, self.farm, limits=self.limits, tick=NEVER, clock=now)
        self.controller = await self.owner.enter_async_context(opening)

    async def add_host(self):
        random, number = self.random, len(self.farm.hosts)
        host = Host(
            f"h{number}",
            {"cpu": random.choice([4, 8, 16]), "memory": random.choice([8, 24])},
            labels={"rack": f"r{number % 3}"},
            cluster=self.clusters[number % len(self.clusters)],
            images=[image for image in DOWNLOADS if random.random() < 0.3],
        )
        self.farm.add(host)
        await self.call("add_hosts", [host])

    async def relabel(self):
        """Put a host in another rack, and have it find an image in its cache."""
        name = self.random.choice(list(self.farm.hosts))
        images = sorted({*self.farm.images[name], self.random.choice(list(DOWNLOADS))})
        labels = self.random.choice([self.farm.hosts[name].labels, {"rack": "r0"}])
        self.farm.add(host := attrs.evolve(self.farm.hosts[name], labels=labels, images=images))
        await self.call("add_hosts", [host])

    def rules(self):
        random, hosts = self.random, list(self.farm.hosts)
        rules = [
            {"pin": random.choice(hosts)},
            {"hosts": random.sample(hosts, 2)},
            {"requires": {"rack": random.sample(["r0", "r1", "r2"], 2)}},
            {"cluster": random.choice(self.clusters)},
            {"conflicts": [f"v*{random.randrange(10)}"]},
            {"groups": [Group.apart("hosts", limit=2)]},
            {"groups": [Group.apart("racks", by="rack", limit=2)]},
            {"groups": [Group.together("rack", by="rack")]},
            *({"beside": [leader]} for leader in list(self.vms)[-1:]),
        ]
        return random.choice(rules) if random.random() < self.rule_chance else {}

    async def request(self):
        random, vms = self.random, []
        for _ in range(random.choice([1, 1, 3, 6])):
            name, size = f"v{len(self.vms)}", random.choice(SIZES)
            image, priority = random.choice(self.images), random.choice([0, 0, 0, 5])
            self.vms[name] = VM(name, size, image=image, priority=priority, **self.rules())
            self.wanted.append(name)
            vms.append(self.vms[name])
        await self.call("request", vms)

    async def update(self):
        """Take all rules off a VM."""
        if self.wanted:
            old = self.vms[name := self.random.choice(self.wanted)]
            self.vms[name] = VM(name, old.resources, image=old.image, priority=old.priority)
            await self.call("update", [self.vms[name]])

    async def release(self):
        names = self.random.sample(self.wanted, min(len(self.wanted), self.random.randint(1, 4)))
        self.wanted = [name for name in self.wanted if name not in names]
        await self.call("release", names)

    async def announce(self):
        hosts = sorted(self.farm.hosts.keys() - self.closed)
        if hosts and "prefetch" in self.farm.operations:
            image = self.random.choice(list(DOWNLOADS))
            await self.call("prefetch", image, [self.random.choice(hosts)])

    async def cordon(self):
        if (host := self.random.choice(list(self.farm.hosts))) not in self.closed:
            self.closed.add(host)
            await self.call("cordon", host)

    async def fence(self):
        self.closed.add(host := self.random.choice(list(self.farm.hosts)))
        lost = [vm for vm, home in self.farm.homes.items() if home == host]
        self.bound_to |= dict.fromkeys(lost, self.farm.hosts[host].cluster)
        self.farm.lose(host)
        await self.call("fence", host)

    async def reopen(self):
        if self.closed:
            self.closed.remove(host := self.random.choice(sorted(self.closed)))
            await self.call("undrain", host)

    async def sync(self):
        farm = self.farm
        self.unreachable = {host for host in farm.hosts if self.random.random() < 0.2}
        hosts = [attrs.evolve(h, images=sorted(farm.images[h.id])) for h in farm.hosts.values()]
        await self.call("sync", hosts, unreachable=dict.fromkeys(sorted(self.unreachable), ""))

    async def pause(self):
        if self.paused:
            self.paused.clear()
            await self.call("resume")
        else:
            self.paused.add(cluster := self.random.choice([None, *self.clusters * 3]))
            await self.call("pause", cluster)

    # The oracle. Of the controller it asks only where each VM is to start, and what is reserved.

    def breaches(self, planned):
        farm = self.farm
        starting = {job.vm: job.host for job in farm.jobs.values() if job.operation == "deploy"}
        places = farm.homes | starting
        unsent = {vm: host for vm, host in planned.items() if vm not in places}
        places |= unsent
        self.waits += len(unsent)
        for host in filter(self.has_free_slot, farm.hosts.values()) if unsent else ():
            for name in unsent:
                if self.could_start(self.vms[name], host, places):
                    why = self.controller.explain(name)
                    yield f"{name} waits for {unsent[name]}, but could start on {host.id}: {why}"

    def has_free_slot(self, host):
        farm, limits = self.farm, self.limits
        own_slots = {Operation.PREFETCH, *limits.operations}
        busy = Counter(job.host for job in farm.jobs.values() if job.operation not in own_slots)
        reachable = busy.keys() - self.unreachable
        in_cluster = sum(busy[h] for h in reachable if farm.hosts[h].cluster == host.cluster)
        return (
            self.paused.isdisjoint({None, host.cluster})
            and busy[host.id] < limits.hosts.get(host.id, limits.per_host)
            and in_cluster < limits.per_cluster
        )

    def could_start(self, vm, host, places):
        usage = self.controller.host(host.id)
        there = {vm.id, *usage.reserved_for, *(name for name in places if places[name] == host.id)}
        present, world = {name: [at] for name, at in places.items()}, (self.vms, self.farm.hosts)
        after = places | {vm.id: host.id}
        return (
            host.id not in self.closed | self.unreachable
            and not usage.reason.startswith("set aside")
            and not self.farm.distrusted(vm.id, host.id)
            and vm.image in (None, *self.farm.images[host.id])
            and self.bound_to.get(vm.id, host.cluster) == host.cluster
            and all(
                sum(self.vms[name].resources[resource] for name in there) <= capacity
                for resource, capacity in host.resources.items()
            )
            and not rule_checker.unsuited(vm, host)
            and not rule_checker.rivals(vm, host, *world, present)
            and all(leader in self.farm.homes for leader in vm.beside)
            and not rule_checker.lonely(vm, *world, after)
            and rule_checker.united(*world, places) <= rule_checker.united(*world, after)
        )


def test_no_unsent_deploy_waits_beside_a_free_slot_that_it_could_use():
    waits = 0
    for seed in SEEDS:
        breach = run_virtual((world := World(seed)).run())
        assert breach is None, f"seed {seed}: {breach}"
        waits += world.waits
    assert waits > 20 * len(SEEDS)


def never(*arguments):
    return ()


def blind_to_room(state, now, *, news, watch=unsent_deploys.watch):
    watch(state, now, news=False)


@pytest.mark.parametrize(
    ("module", "name", "replacement", "step"),
    [
        (planner, "relocations", never, "release"),
        (unsent_deploys, "has_free_slot", never, "release"),
        (unsent_deploys, "watch", blind_to_room, "add_host"),
    ],
)
def test_the_promise_is_broken_without_relocation_or_one_of_its_wake_ups(
    monkeypatch, module, name, replacement, step
):
    monkeypatch.setattr(module, name, replacement)
    assert any(run_virtual(World(seed, [step]).run()) for seed in range(200))
