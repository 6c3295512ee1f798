"""Random hosts, settings and VMs, small and tight so that VMs contend for room, slots and quota."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from random import Random
from typing import Any

import attrs

from vmplan.cluster.facts import Facts
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.plan.action import BASIC_OPERATIONS, Operation
from vmplan.plan.limits import Limits
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.simulation.checker import Checker, Resources
from vmplan.tenants.application import Application, Gang
from vmplan.tenants.queues import Queue, Quota

TIMEOUT = 12.0
OUTSIDE = "step"
"""The prefix of the names of submitted plans' actions. Only those actions have data."""
OWN_OPERATION = "snapshot"
_SIZES: list[dict[str, float]] = [
    {"cpu": cpu, "memory": 1024 * gib} for cpu, gib in ((1, 1), (2, 2), (2, 4), (4, 3))
]
_USERS = "ann", "bob"
_POOLS: list[dict[str, int]] = [{}, {}, {"prefetch": 2}, {"terminate": 2}, {"migrate": 1}]
_POOLS += [{"resize": 2, OWN_OPERATION: 1}]
_CROWDED_CHANCE = 0.2
_HARDWARE_CHANCE = 0.3
_FAILOVER_CHANCE = 0.35
_HEADROOM_CHANCE = 0.2
_GUARANTEES: list[tuple[Resources, Resources]] = [
    ({"cpu": 12}, {}),
    ({"cpu": 8, "gpu": 2}, {}),
    ({"cpu": 8}, {"gpu": 2}),
    ({"gpu": 3}, {"cpu": 4}),
    ({"cpu": 8, "gpu": 1}, {"cpu": 2, "gpu": 2}),
]
"""Those of the two queues of a crowded cloud."""
_TOGETHER = Group.together("pod")


def data_of(name: str | None) -> object:
    """The data that goes with a VM's ID or an action's name, so that a mix-up shows."""
    return None if name is None else {"of": name, "disks": [f"{name}.qcow2"]}


def together(one: VM, other: VM) -> bool:
    return _TOGETHER in one.groups and _TOGETHER in other.groups


def tied(one: VM, other: VM) -> bool:
    """Whether a hard rule keeps two VMs on one host."""
    return together(one, other) or one.id in other.beside or other.id in one.beside


def greater(one: Resources, other: Resources) -> Resources:
    return {name: max(amount, other.get(name, 0)) for name, amount in one.items()}


class Cloud:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self.crowded = _CROWDED_CHANCE > 0 and rng.random() < _CROWDED_CHANCE
        """Whether many applications and gangs contend for few hosts, some of which have GPUs."""
        self.hardware = _HARDWARE_CHANCE > 0 and rng.random() < _HARDWARE_CHANCE
        """Whether hosts have NUMA cells and GPUs, and VMs ask for cells and shares of a GPU."""
        split = rng.random() < 0.2
        self.operations = set(BASIC_OPERATIONS)
        """What the driver can do."""
        if rng.random() < 0.1:
            self.operations.remove(rng.choice(sorted(self.operations)))
        if rng.random() < 0.6:
            self.operations.add(Operation.PREFETCH)
        if rng.random() < 0.85:
            self.operations |= {Operation.REBOOT, Operation.RESIZE, OWN_OPERATION}
        self.can_abort = (draw := rng.random()) < 0.6
        self.abortable: set[str] | None = None
        """The operations that the driver can abort, if not all."""
        if draw < 0.12:
            self.abortable = {Operation.DEPLOY if draw < 0.06 else Operation.MIGRATE}
        self.tells_progress = rng.random() < 0.6
        self.lists_load = rng.random() < 0.5
        """Whether inventories say what `occupy` says."""
        self.lists_images = rng.random() < 0.6
        """Whether inventories have the images that hosts really have, or those they began with."""
        self._versions = dict.fromkeys(("debian", "alpine"), 1)
        self._image_chance = rng.choice((0, 0.6, 1, 1))
        self.hosts = {
            f"h{n}": Host(
                f"h{n}",
                {"cpu": rng.choice((4, 6, 8)), "memory": 1024 * rng.choice((6, 8))}
                | ({"gpu": 2} if self.crowded and n < 2 else {}),
                labels={"rack": f"r{n % 3}"},
                cluster="east" if split and n % 2 else "default",
                images=rng.choice(((), (), ("debian-1",), ("alpine-1",))),
                max_images=rng.choice((None, 1, 2)),
            )
            for n in range(rng.randint(2, 3 if self.crowded else 5))
        }
        if self.hardware:
            self.hosts = {name: self._equipped(host) for name, host in self.hosts.items()}
        self.clusters = sorted({host.cluster for host in self.hosts.values()})
        rebalance_mode = rng.choice(("asked", "asked", "approved", "automatic"))
        self.limits = Limits(
            **self.caps(),
            timeout=TIMEOUT,
            max_duration=rng.choice((0.5, 2, 4)) * TIMEOUT,
            patience=3,
            probe_timeout=4,
            manual=self.clusters if rebalance_mode == "approved" else (),
            approval_timeout=10,
            events=rng.choice((20, 10_000, 10_000)),
        )
        self.settings: dict[str, Any] = {
            "limits": self.limits,
            "window": Window(count=3, age=rng.choice((0, 1)), retry=20),
            "policy": rng.choice(("spread", "pack")),
            "tuning": Tuning(attempts=3, strikes=2, rest=10, reserve_for=20, stuck_after=3),
            "rebalancing": Rebalancing(
                mode="automatic" if rebalance_mode == "automatic" else "manual", interval=20
            ),
            "tick": rng.choice((2, 4)),
        }
        self.settings["headroom"] = int(rng.random() < _HEADROOM_CHANCE)
        fences = rng.random() < _FAILOVER_CHANCE
        self.settings["fence_after"] = rng.choice((2, 6)) if fences else None
        if fences:
            self.operations.add(Operation.FENCE)
        self.fenceable = list(self.hosts)[1:] if fences and rng.random() < 0.2 else None
        """The hosts that the driver can power off, if not all."""
        self.queues: list[Queue] = []
        self.quotas: list[Quota] = []
        if self.crowded or rng.random() < 0.5:
            self._draw_tenants()
        self._rule_chance = rng.choice((0, 0.4, 0.8))
        self._ending_chance = rng.choice((0, 0, 0.15, 0.4))
        self.vms: dict[str, VM] = {}
        """Each VM in the size that it really has, but for any growth that only its facts show."""
        self.smallest: dict[str, Resources] = {}
        """The least amounts that each VM has ever had, if its size has changed."""
        self.applications: dict[str, Application] = {}
        self.released: set[str] = set()
        """The VMs that a user has tried to release."""
        self.ended: set[str] = set()
        """The VMs that were given up as their own descriptions ask."""
        self.stopped: set[str] = set()
        """The VMs that an operator may have left powered off."""
        self.earlier: dict[str, list[VM]] = defaultdict(list)
        """The descriptions that VMs had before an operator set their rules."""
        self.sent_under_earlier_rules: set[int] = set()
        self.resizes: set[str] = set()
        """The VMs that a user has tried to resize."""
        self.unmanaged: set[str] = set()
        self.facts: dict[str, list[Facts | None]] = defaultdict(lambda: [None])
        """Each VM's facts by revision. Their data names the revision."""
        self.occupied: dict[str, dict[str, float]] = {}
        """What the operator last passed to `occupy`, by host."""
        self.retired: set[str] = set()
        """The hosts that the operator is decommissioning, or has yet to add again."""
        self.ever_retired: set[str] = set()
        self.rings: dict[str, str] = {}
        """Each VM of a pair that must be beside each other, with the other."""

    @property
    def unwanted(self) -> set[str]:
        return self.released | self.ended

    def aborts(self, operation: str) -> bool:
        return self.can_abort and (self.abortable is None or operation in self.abortable)

    def caps(self) -> dict[str, Any]:
        rng = self._rng
        return {
            "per_host": rng.choice((1, 1, 2, None)),
            "per_cluster": rng.choice((2, 3, 30)),
            "migrations_in": rng.choice((1, None)),
            "migrations_out": rng.choice((1, None)),
            "operations": {
                name: slots
                for name, slots in rng.choice(_POOLS).items()
                if name != OWN_OPERATION or name in self.operations
            },
        }

    def vm(self, **fields: Any) -> VM:
        rng = self._rng
        family = rng.choice(("web", "db"))
        if self.hardware and "resources" not in fields:
            fields |= {"resources": rng.choice(_SIZES) | self._gpu(), "cells": self._cells()}
        fields.setdefault("resources", rng.choice(_SIZES))
        if rng.random() < self._image_chance:
            fields["image"] = self.image()
        if rng.random() < self._rule_chance and "beside" not in fields:
            fields = self._rule(family) | fields
        if rng.random() < self._ending_chance:
            fields["deadline"] = rng.choice((0.5, 3, 15))
        if rng.random() < self._ending_chance and Operation.TERMINATE in self.operations:
            fields.setdefault("ttl", rng.choice((2, 10, 30)))
        fields["on_lost"] = rng.choice((None, None, "forget", "restart"))
        name = f"{family}.{len(self.vms)}"
        data = rng.choice((None, data_of(name)))
        fields.setdefault("priority", rng.choice((0, 0, 5)))
        self.vms[name] = vm = VM(name, data=data, **fields)
        return vm

    def burst(self) -> tuple[Application | None, list[VM]]:
        """Many like VMs with no rules, and perhaps their application. Most will have to wait."""
        rng, application = self._rng, None
        if self.queues and rng.random() < 0.6:
            name, queue = f"app{len(self.applications)}", rng.choice(("prod", "batch"))
            application = Application(name, user=rng.choice(_USERS), queue=queue)
            self.applications[name] = application
        fields: dict[str, Any] = {
            "resources": max(_SIZES, key=lambda size: size["cpu"]),
            "application": application and application.id,
            "ttl": rng.choice((None, 10)) if Operation.TERMINATE in self.operations else None,
        }
        names = [f"job.{len(self.vms) + i}" for i in range(rng.randint(7, 10))]
        self.vms.update((name, VM(name, **fields)) for name in names)
        return application, [self.vms[name] for name in names]

    def image(self) -> str:
        """The newest version of an image, which now and then is one that nobody has used."""
        name = self._rng.choice(list(self._versions))
        if self._rng.random() < 0.25:
            self._versions[name] += 1
        return f"{name}-{self._versions[name]}"

    def unmanaged_vm(self) -> str:
        self.unmanaged.add(name := f"theirs.{len(self.vms)}")
        self.vms[name] = VM(name, self._rng.choice(_SIZES))
        return name

    def redefine(self, vm: str) -> Facts:
        """Give a VM new facts. It does not shrink by itself, so stale facts show more room."""
        rng, revisions = self._rng, self.facts[vm]
        cpu = self.size(vm, revisions[-1])["cpu"]
        # A larger member would leave its gang's placeholders, and its quota, unchecked.
        if self.vms[vm].application is None and rng.random() < 0.5:
            cpu += 1
        facts = Facts(
            data={"of": vm, "revision": len(revisions)},
            resources={"cpu": cpu},
            hosts=rng.choice((None, rng.sample(list(self.hosts), rng.randint(1, 2)))),
            immovable=rng.choice(("", "", "", "it has a device of its host")),
            rebalance=rng.random() < 0.7,
        )
        revisions.append(facts)
        return facts

    def resize(self, vm: str, size: Resources) -> None:
        if size != (old := self.vms[vm].resources):
            self.vms[vm] = attrs.evolve(self.vms[vm], resources=size)
            self.smallest[vm] = {r: min(n, size[r]) for r, n in self.smallest.get(vm, old).items()}
            self.renew_facts(vm)

    def renew_facts(self, vm: str) -> None:
        """Have a VM's facts, if it has any, show the size that it has been given."""
        revisions, size = self.facts[vm], {"cpu": self.vms[vm].resources["cpu"]}
        if (facts := revisions[-1]) and facts.resources != size:
            data = {"of": vm, "revision": len(revisions)}
            revisions.append(attrs.evolve(facts, data=data, resources=size))

    def size(self, vm: str, facts: Facts | None = None) -> Mapping[str, float]:
        return {**self.vms[vm].resources, **(facts.resources if facts else {})}

    def checker(
        self, placements: Iterable[tuple[str, str]], size: Callable[[str], Resources]
    ) -> Checker:
        """A checker that has these VMs on these hosts, in these sizes."""
        checker = Checker(self.hosts.values(), self.applications.values(), self.queues, self.quotas)
        for vm, host in placements:
            checker.add(self.sized(vm, size(vm)), host)
        return checker

    def sized(self, name: str, size: Resources) -> VM:
        vm = self.vms[name]
        return vm if vm.resources == size else attrs.evolve(vm, resources=size)

    def application(self) -> tuple[Application, list[VM]]:
        if self.crowded:
            return self._contender()
        rng = self._rng
        name, count, size = f"app{len(self.applications)}", rng.randint(1, 3), rng.choice(_SIZES)
        gang = Gang(count=count, resources=size, timeout=20, hard=rng.random() < 0.5)
        self.applications[name] = application = Application(
            name,
            user=rng.choice(_USERS),
            # The guaranteed queue comes late, when there is something to preempt.
            queue="prod" if rng.random() < len(self.vms) / 12 else "batch",
            gang=gang if rng.random() < 0.3 else None,
        )
        return application, [self.vm(resources=size, application=name) for _ in range(count)]

    def gang_of(self, vm: str) -> str | None:
        """A VM's application, if that has a gang."""
        name = self.vms[vm].application
        return name if name is not None and self.applications[name].gang else None

    def gang(self, application: str) -> Gang:
        gang = self.applications[application].gang
        assert gang is not None
        return gang

    def _contender(self) -> tuple[Application, list[VM]]:
        """An application of a crowded cloud: mostly a gang, and often with a rule among its VMs."""
        rng = self._rng
        name, count = f"app{len(self.applications)}", rng.choice((1, 2, 2, 2, 3, 3))
        size = rng.choice(_SIZES) | rng.choice(({}, {}, {"gpu": 1}))
        size, cells = (size | self._gpu(), self._cells()) if self.hardware else (size, None)
        gang = Gang(count=count, resources=size, cells=cells, timeout=20, hard=rng.random() < 0.5)
        queue = "prod" if len(self.applications) > 1 and rng.random() < 0.7 else "batch"
        self.applications[name] = application = Application(
            name, user=rng.choice(_USERS), queue=queue, gang=gang if rng.random() < 0.7 else None
        )
        fields: dict[str, Any] = {"resources": size, "application": name, "cells": cells}
        if queue == "prod" and Operation.TERMINATE in self.operations and rng.random() < 0.6:
            fields |= {"priority": 5, "ttl": 10}  # It can preempt, and its victims can return.
        if rng.random() < 0.25:
            groups = Group.apart(name), Group.apart(name, by="rack"), _TOGETHER
            fields["groups"] = [rng.choice(groups)]
        elif application.gang is None and rng.random() < 0.4:
            return application, self._ring(fields)
        first = self.vm(**fields)
        if "groups" not in fields and rng.random() < 0.15:
            fields["beside"] = [first.id]
        return application, [first, *(self.vm(**fields) for _ in range(count - 1))]

    def _equipped(self, host: Host) -> Host:
        count = self._rng.choice((1, 2, 2, 2))
        cell = {name: host.resources[name] / count for name in ("cpu", "memory")}
        gpus = {"gpu": 2} if self._rng.random() < 0.7 else {}
        return attrs.evolve(host, resources={**host.resources, **gpus}, cells=[cell] * count)

    def _gpu(self) -> dict[str, float]:
        share = self._rng.choice((0, 0, 0, 0.25, 0.5, 0.75, 1))
        return {"gpu": share} if share else {}

    def _cells(self) -> int | None:
        return self._rng.choice((None, 1, 1, 2))

    def _ring(self, fields: dict[str, Any]) -> list[VM]:
        first = self.vm(beside=[], **fields)
        second = self.vm(beside=[first.id], **fields)
        self.vms[first.id] = first = attrs.evolve(first, beside=[second.id])
        self.rings |= {first.id: second.id, second.id: first.id}
        return [first, second]

    def _draw_tenants(self) -> None:
        rng = self._rng
        ours: Resources = {"cpu": 8}
        theirs: Resources = {}
        if self.crowded:
            ours, theirs = rng.choice(_GUARANTEES)
        maximum = {"cpu": rng.choice((8, 40))}
        self.queues = [
            Queue("prod", guarantee=ours, preempt=True, preempt_after=2),
            Queue("batch", guarantee=theirs, maximum=maximum, preempt=True, preempt_after=2)
            if theirs
            else Queue("batch", maximum=maximum),
        ]
        cpu, applications = rng.choice((6, 12)), rng.choice((0, 2))
        self.quotas = [Quota(user=_USERS[0], resources={"cpu": cpu}, applications=applications)]

    def _rule(self, family: str) -> dict[str, Any]:
        rng, hosts = self._rng, list(self.hosts)
        rules: list[dict[str, Any]] = [
            {"pin": rng.choice(hosts)},
            {"hosts": rng.sample(hosts, 2)},
            {"prefers": rng.sample(hosts, 2)},
            {"requires": {"rack": rng.sample(("r0", "r1", "r2"), 2)}},
            {"cluster": rng.choice(self.clusters)},
            {"conflicts": [f"{family}.*"]},
            {"conflicts": [f"{family}.*"], "soft": ["conflicts"]},
            {"groups": [Group.apart("racks", by="rack")]},
            {"groups": [Group.apart("pairs", limit=2)]},
            {"groups": [Group.apart("shy", hard=False)], "prefers": rng.sample(hosts, 2)},
            {"groups": [_TOGETHER]},
            {"groups": [_TOGETHER]},
            {"movable": False},
        ]
        if self.vms:
            other = rng.choice(list(self.vms))
            rules += [{"beside": [other]}, {"replaces": [other]}]
        return rng.choice(rules)
