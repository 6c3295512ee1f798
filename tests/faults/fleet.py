"""The ground truth: hosts' guests and images. It outlives every controller, and reads no state.

The fleet does whatever it is told. It refuses neither a repeated action nor a deposed owner's, so
the controller alone must keep it safe. A job can misfire only on a guest that has drifted.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Literal

import attrs

from tests.faults.cloud import OWN_OPERATION, TIMEOUT, Cloud, greater
from tests.faults.injector import Fault, FaultInjector
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.simulation.checker import Resources

Power = Literal["running", "off"]
Placement = tuple[str, str]
"""A VM and a host."""


@attrs.define(eq=False)
class Job:
    action: Action
    outcome: Outcome = Outcome.RUNNING
    ended: asyncio.Event = attrs.Factory(asyncio.Event)
    stuck: bool = False
    """Whether it runs until it is aborted."""
    took_effect: bool = False
    """Whether it is a fence that has cut the power already, whatever its result will be."""


@attrs.define
class Probe:
    ended: float = math.inf
    """By the controllers' clock."""
    said_running: bool = False


class Fleet:
    def __init__(self, cloud: Cloud, injector: FaultInjector) -> None:
        self.guests: dict[Placement, Power] = {}
        self.timeline: dict[Placement, list[Power | None]] = defaultdict(lambda: [None])
        """Every state that each VM has had on each host, oldest first. None is absent."""
        self.drifted: set[str] = set()
        """The VMs that have come to a host, or left one, without an action of a controller."""
        self.images = {name: set(host.images) for name, host in cloud.hosts.items()}
        self.broken_images: set[str] = set()
        """The images that only a deploy can fetch. That outlasts the other faults."""
        self.down: set[str] = set()
        self.cut_off: set[str] = set()
        """The hosts that nobody can reach, although their guests and jobs run on."""
        self.switched_off: set[str] = set()
        """The hosts that a fence has ever been sent for."""
        self.on_switch_off: Callable[[str], None] = lambda host: None
        """Is told just before a fence cuts the power of a host that is on."""
        self.aborted: set[int] = set()
        """The actions whose abort has got through."""
        self.jobs: dict[int, Job] = {}
        self.busy: dict[int, Action] = {}
        """The jobs that have not ended."""
        self.probes: dict[int, list[Probe]] = defaultdict(list)
        self.on_call: list[Callable[[str, Action], None]] = []
        """Each is told of every call of a driver: the method's name, and the action."""
        self.on_start: list[Callable[[Action], None]] = []
        self.misfires: Callable[[Action], bool] = lambda action: False
        self._cloud = cloud
        self._injector = injector

    @property
    def homes(self) -> dict[str, str]:
        """Each VM's host, or one of them if it has several."""
        return dict(self.guests.keys())

    def hosts_of(self, vm: str) -> dict[str, Power]:
        return {host: power for (name, host), power in self.guests.items() if name == vm}

    def arrivals(self) -> list[Placement]:
        return [
            (a.vm, a.host)
            for a in self.busy.values()
            if a.source or a.operation is Operation.DEPLOY
        ]

    def presence(self) -> list[Placement]:
        """Each VM with each host on which it takes up room."""
        return [*self.guests, *self.arrivals()]

    def size(self, vm: str) -> Resources:
        """What a VM takes at this instant. During a resize, that is the greater of two sizes."""
        size = self._cloud.vms[vm].resources
        for action in self.busy.values():
            if action.vm == vm and action.operation is Operation.RESIZE and action.spec:
                size = greater(size, action.spec.resources)
        return size

    def answers(self, host: str) -> bool:
        return host not in self.down and host not in self.cut_off

    def reaches(self, action: Action) -> bool:
        hosts = filter(None, (action.host, action.source))
        return action.is_fence or all(map(self.answers, hosts))

    def put(self, vm: str, host: str, power: Power | None) -> None:
        """Set a guest's power state on a host. None removes the guest from it."""
        self.timeline[vm, host].append(power)
        if power is None:
            del self.guests[vm, host]
        else:
            self.guests[vm, host] = power

    def start(self, action: Action) -> Job:
        injector = self._injector
        injector.log(f"fleet starts {action}")
        injector.counts[action.operation] += 1
        if action.is_fence:
            self.switched_off.add(action.host)
        misfires = self.misfires(action)
        for check in self.on_start:
            check(action)
        self.jobs[action.id] = job = Job(action)
        self.busy[action.id] = action
        if misfires:
            injector.counts["job on a guest that has changed"] += 1
            self._end(job, Outcome.FAILED)
            return job
        self.images[action.host].difference_update(action.evict)
        if self._cloud.aborts(action.operation) and injector.inject(Fault.JOB_STUCK, action):
            job.stuck = True
            return job
        seconds = injector.rng.choice((0, 1, 4)) * injector.rng.random()
        if self._image_of(action) not in (None, *self.images[action.host]):
            seconds += injector.rng.choice((1, 4, 10)) * injector.rng.random()
        if injector.inject(Fault.JOB_SLOW, action):
            seconds += TIMEOUT * injector.rng.uniform(1, 2.5)
        outcome = Outcome.FAILED if self._fails(action) else Outcome.DONE
        if action.is_fence and injector.inject(Fault.FENCE_CONFIRMED_LATE, action):
            job.took_effect = True
            self._switch_off(action.host)
            seconds += TIMEOUT * injector.rng.uniform(1, 4)
        asyncio.get_running_loop().call_later(seconds, self._end, job, outcome)
        return job

    def abort(self, action: Action) -> None:
        """Stop a job soon, unless it is too late. One that has not started never will."""
        injector = self._injector
        injector.log(f"fleet aborts {action}")
        self.aborted.add(action.id)
        if action.id in self.busy:
            job = self.jobs[action.id]
            if job.stuck or not injector.inject(Fault.ABORT_LATE, action):
                injector.counts["aborted job"] += 1
                seconds = injector.rng.choice((0, 2)) * injector.rng.random()
                asyncio.get_running_loop().call_later(seconds, self._end, job, Outcome.FAILED)

    def lose(self, host: str) -> None:
        """Cut a host's power. Its jobs fail and its guests are gone."""
        self.down.add(host)
        for action in list(self.busy.values()):
            if host in (action.host, action.source) and not action.is_fence:
                self._end(self.jobs[action.id], Outcome.FAILED)
        for vm in [vm for vm, at in self.guests if at == host]:
            self.put(vm, host, None)

    def _switch_off(self, host: str) -> None:
        if host not in self.down:
            self._injector.log(f"{host} is switched off")
            self.on_switch_off(host)
            self.lose(host)

    def _image_of(self, action: Action) -> str | None:
        """The image that an action fetches if its host lacks it."""
        deploys = action.operation is Operation.DEPLOY
        return self._cloud.vms[action.vm].image if deploys else action.image

    def _fails(self, action: Action) -> bool:
        injector = self._injector
        if action.image is None:
            return injector.inject(Fault.JOB_FAILED, action)
        if injector.inject(Fault.IMAGE_BROKEN, action.image):
            self.broken_images.add(action.image)
        return action.image in self.broken_images or injector.inject(Fault.DOWNLOAD_FAILED, action)

    def _end(self, job: Job, outcome: Outcome) -> None:
        action = job.action
        if self.busy.pop(action.id, None) is None:
            return
        self._injector.log(f"fleet ends {action}: {outcome}")
        job.outcome = outcome
        job.ended.set()
        if outcome is not Outcome.DONE:
            return
        if image := self._image_of(action):
            self.images[action.host].add(image)
        match action.operation:
            case Operation.MIGRATE:
                assert action.source is not None
                self.put(action.vm, action.host, self.guests[action.vm, action.source])
                self.put(action.vm, action.source, None)
            case Operation.TERMINATE:
                self.put(action.vm, action.host, None)
            case Operation.POWEROFF:
                self.put(action.vm, action.host, "off")
            case Operation.DEPLOY | Operation.RESUME:
                self.put(action.vm, action.host, "running")
            case Operation.RESIZE:
                assert action.spec is not None
                self._cloud.resize(action.vm, action.spec.resources)
                self._cloud.renew_facts(action.vm)
            case Operation.FENCE:
                if not job.took_effect:
                    self._switch_off(action.host)
            case operation:
                assert operation in (Operation.PREFETCH, Operation.REBOOT, OWN_OPERATION)
