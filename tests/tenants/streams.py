"""Endless streams of small, short VMs against each kind of bound, and large requests among them.

Everything is judged from the driver's calls and the public queries, and held to what the manual
promises under the default tuning.
"""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

import attrs

from tests.runtime.small_cloud import now
from vmplan import VM, Application, Controller, Gang, Group, Host, InputError, Queue, Quota, Tuning
from vmplan.testing import FakeDriver

PERIOD, SHARE = Tuning().reserve_for, Tuning().reserve_share
CPUS, BOOT, STEP = 16, 3, 10
MOST_EVICTIONS = 5
BOUNDS = "host", "reservation", "queue", "parent", "quota", "group", "gang", "gang in a queue"
BOUNDS += "guarantee", "opposite guarantees", "ring", "ring in a queue"
BOUNDS += "queue as large as the hosts", "together in a queue"
_WITHOUT_TENANTS = "host", "reservation", "ring"


def longest_wait(lifetime, tenants):
    """What the manual promises the request that is first in line, with a minute for the calls."""
    return 60 + (2 * lifetime if lifetime < PERIOD and not tenants else 4 * lifetime + 2 * PERIOD)


class Streams:
    def __init__(self, bound, seed, tuning=None):
        self.tuning = tuning
        self.bound, self.rng = bound, random.Random(f"{bound} {seed}")
        rng = self.rng
        self.hosts = [f"h{n}" for n in range(rng.randint(2, 5))]
        self.lifetime = rng.choice([60, 200, 200, 700])
        self.ttls = rng.choice([0, 0.5, 1])
        """The share of the small VMs that say when they end."""
        self.limit = rng.choice([CPUS, CPUS * len(self.hosts) - 4])
        self.policy = rng.choice(["spread", "pack"])
        self.driver = FakeDriver(BOOT)
        self.numbers = itertools.count()
        self.lives, self.ends, self.asked, self.waits = {}, {}, {}, {}
        self.longest_wait = longest_wait(self.lifetime, bound not in _WITHOUT_TENANTS)
        if bound == "opposite guarantees":
            # One queue is always short, so the manual promises the other no time.
            self.longest_wait *= 2
        self.faults = []
        self.most_idle = 0

    def settings(self):
        most = {"cpu": self.limit}
        half = CPUS * len(self.hosts) / 2
        queues = {
            "queue": [Queue("p.a", maximum=most), Queue("p.b")],
            "gang in a queue": [Queue("p.a", maximum=most), Queue("p.b")],
            "ring in a queue": [Queue("p.a", maximum=most), Queue("p.b")],
            "together in a queue": [Queue("p.a", maximum=most), Queue("p.b")],
            "queue as large as the hosts": [Queue("p.a", maximum={"cpu": 2 * half}), Queue("p.b")],
            "parent": [Queue("p", maximum=most), Queue("p.a"), Queue("p.b")],
            "guarantee": [
                Queue("p", preempt=True),
                *(Queue(name, guarantee={"cpu": half, "memory": half}) for name in ("p.a", "p.b")),
            ],
            "opposite guarantees": [
                Queue("p", preempt=True),
                Queue("p.a", guarantee={"cpu": half, "memory": 1}),
                Queue("p.b", guarantee={"cpu": 1, "memory": half}),
            ],
        }
        quotas = {
            "quota": [Quota(user="ann", resources=most)],
            "group": [Quota(group="dev", resources=most)],
        }
        return {
            "queues": queues.get(self.bound, [Queue("p.a"), Queue("p.b")]),
            "quotas": quotas.get(self.bound, []),
            "policy": self.policy,
            "tuning": self.tuning,
        }

    async def run(self, requests=3):
        async with Controller.open(":memory:", self.driver, clock=now, **self.settings()) as c:
            self.cloud = c
            await c.add_hosts(Host(name, {"cpu": CPUS, "memory": CPUS}) for name in self.hosts)
            self.owners = [None]
            if self.bound not in _WITHOUT_TENANTS:
                rivals = "guarantee" in self.bound or "as large" in self.bound
                self.owners = ["old", "other"][: self.rng.randint(1 + rivals, 2)]
            if self.bound == "reservation":
                await self.hopeless_requests()
            await self.flow(self.rng.uniform(0.5, 2) * self.lifetime)
            for _ in range(requests):
                await self.large_request()
            self.check_evictions()
            await self.check_rest()
        return self.faults

    async def hopeless_requests(self):
        """Older requests of different sizes, for hosts where a VM never ends."""
        await self.cloud.add_hosts(Host(f"x{n}", {"cpu": CPUS, "memory": CPUS}) for n in range(4))
        for n in range(4):
            await self.cloud.adopt([VM(f"fixture{n}", {"cpu": 1})], host=f"x{n}")
        await asyncio.sleep(2 * PERIOD)
        among = [f"x{n}" for n in range(4)]
        await self.cloud.request(
            VM(f"hopeless{n}", {"cpu": CPUS, "memory": 1 + n}, hosts=among) for n in range(6)
        )

    async def large_request(self):
        rng, name = self.rng, f"large{next(self.numbers)}"
        count, gang, owner = 1, None, None
        cpus = rng.choice([CPUS // 2, CPUS - 2, CPUS])
        if self.bound.startswith("gang"):
            count = rng.randint(2, len(self.hosts))
            if self.bound == "gang in a queue":
                cpus = min(cpus, self.limit // count)
            gang = Gang(count=count, resources={"cpu": cpus}, hard=True, timeout=86_400)
        if self.owners != [None]:
            owner = name
            await self.cloud.add_application(
                Application(name, user="ann", groups=["dev"], queue="p.a", gang=gang)
            )
        vms = [VM(f"{name}.{n}", {"cpu": cpus}, application=owner) for n in range(count)]
        if self.bound.startswith("ring"):
            vms = [
                VM(f"{name}.{n}", {"cpu": cpus / 2}, application=owner, beside=[f"{name}.{1 - n}"])
                for n in range(2)
            ]
        if self.bound.startswith("together"):
            fields = {"application": owner, "groups": [Group.together(name)]}
            vms = [VM(f"{name}.{n}", {"cpu": cpus / 2}, **fields) for n in range(2)]
        await self.request(vms, 30)
        deadline = now() + self.longest_wait
        while not all(vm.id in self.waits for vm in vms) and now() < deadline:
            await self.flow(STEP)
        if late := [vm.id for vm in vms if vm.id not in self.waits]:
            self.faults.append(f"after {self.longest_wait} s: {self.cloud.explain(late[0])}")
        await self.flow(self.lifetime)

    async def request(self, vms, life):
        await self.cloud.request(vms)
        for vm in vms:
            self.asked[vm.id], self.lives[vm.id] = now(), life

    async def flow(self, seconds):
        """Each stream always has VMs waiting, and each VM ends within `lifetime`."""
        until = now() + seconds
        while now() < until:
            waiting = Counter()
            for found in self.cloud.find():
                name = found.vm.id
                if found.state == "waiting" and name.startswith("small"):
                    waiting[found.vm.application] += 1
                    if now() - found.since > self.longest_wait:
                        self.faults.append(f"a small VM starves: {self.cloud.explain(name)}")
                if found.state == "running" and name in self.asked and name not in self.waits:
                    self.waits[name] = found.since - self.asked[name]
                    if found.vm.ttl is None:
                        self.ends[name] = found.since + self.lives[name] - STEP
            if over := [name for name, end in self.ends.items() if end <= now()]:
                await self.cloud.release(over)
                self.ends = {name: end for name, end in self.ends.items() if name not in over}
            for owner in self.owners:
                for _ in range(4 - waiting[owner]):
                    await self.small_request(owner)
            await asyncio.sleep(STEP)
            self.check_idle_room()

    async def small_request(self, owner):
        rng = self.rng
        if owner is not None:
            user, queue = ("ann", "p.a") if owner == "old" else ("bob", "p.b")
            await self.cloud.add_application(
                Application(owner, user=user, groups=["dev"], queue=queue)
            )
        life = rng.uniform(0.3, 1) * self.lifetime
        size = {"cpu": rng.choice([2, 3, 4]), "memory": rng.choice([1, 2, 4])}
        ttl = life if rng.random() < self.ttls else None
        await self.request(
            [VM(f"small{next(self.numbers)}", size, ttl=ttl, application=owner)], life
        )

    def check_idle_room(self):
        hosts, idle = self.cloud.hosts(), 0
        for host in hosts:
            wanted = [self.cloud.vm(name) for name in host.reserved_for if " " not in name]
            idle += min(max(host.free["cpu"], 0), sum(vm.resources["cpu"] for vm in wanted))
        self.most_idle = max(self.most_idle, idle)
        if idle > max(CPUS, SHARE * CPUS * len(hosts)):
            self.faults.append(f"at {now()} s, reservations hold {idle} cpus idle")

    async def check_rest(self):
        """Once nothing is requested and nothing ends, no VM is evicted twice."""
        for vm in (found.vm for found in self.cloud.find() if found.vm.ttl):
            with contextlib.suppress(InputError):  # It is being released.
                await self.cloud.update([attrs.evolve(vm, ttl=None)])
        sent = len(self.driver.sent)
        await asyncio.sleep(12 * PERIOD)
        later = self.driver.sent[sent:]
        moved = Counter(a.vm for a in later if a.operation in ("poweroff", "migrate"))
        self.faults += [f"{vm} was evicted {n} times at rest" for vm, n in moved.items() if n > 1]

    def check_evictions(self):
        stops = Counter(action.vm for action in self.driver.sent if action.operation == "poweroff")
        self.evictions = stops.total()
        ended = {a.id: a.vm for a in self.driver.sent if a.operation == "terminate"}
        deploys = (a for a in self.driver.sent if a.operation == "deploy")
        pairs = Counter((ended[i], a.vm) for a in deploys for i in a.after if i in ended)
        self.faults += [
            f"{vm} was evicted twice for {by}" for (vm, by), n in pairs.items() if n > 1
        ]
        self.faults += [
            f"{vm} was evicted {n} times" for vm, n in stops.items() if n > MOST_EVICTIONS
        ]
