"""The ground truth: which guest runs where. It outlives every controller, and reads no state.

The fleet does whatever it is told. It refuses neither a repeated action nor a deposed owner's, so
the controller alone must keep it safe. A job can misfire only on a guest that has drifted.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Literal

import attrs

from tests.faults.cloud import TIMEOUT
from tests.faults.injector import Fault, FaultInjector
from vmplan.plan.action import Action, Operation, Outcome

Power = Literal["running", "off"]
Placement = tuple[str, str]
"""A VM and a host."""


@attrs.define(eq=False)
class Job:
    action: Action
    outcome: Outcome = Outcome.RUNNING
    ended: asyncio.Event = attrs.Factory(asyncio.Event)


class Fleet:
    def __init__(self, injector: FaultInjector) -> None:
        self.guests: dict[Placement, Power] = {}
        self.timeline: dict[Placement, list[Power | None]] = defaultdict(lambda: [None])
        """Every state that each VM has had on each host, oldest first. None is absent."""
        self.drifted: set[str] = set()
        """The VMs that have come to a host, or left one, without an action of a controller."""
        self.down: set[str] = set()
        self.jobs: dict[int, Job] = {}
        self.busy: dict[int, Action] = {}
        """The jobs that have not ended."""
        self.on_call: Callable[[Action], None] = lambda action: None
        self.on_hand_over: Callable[[Action], None] = lambda action: None
        self.on_start: Callable[[Action], None] = lambda action: None
        self.misfires: Callable[[Action], bool] = lambda action: False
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

    def reaches(self, action: Action) -> bool:
        return self.down.isdisjoint((action.host, action.source))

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
        injector.counts[action.operation.value] += 1
        misfires = self.misfires(action)
        self.on_start(action)
        self.jobs[action.id] = job = Job(action)
        self.busy[action.id] = action
        if misfires:
            injector.counts["job on a guest that has changed"] += 1
            self._end(job, Outcome.FAILED)
            return job
        seconds = injector.rng.choice((0, 1, 4)) * injector.rng.random()
        if injector.inject(Fault.JOB_SLOW, action):
            seconds += TIMEOUT * injector.rng.uniform(1, 2.5)
        outcome = Outcome.FAILED if injector.inject(Fault.JOB_FAILED, action) else Outcome.DONE
        asyncio.get_running_loop().call_later(seconds, self._end, job, outcome)
        return job

    def lose(self, host: str) -> None:
        """Cut a host's power. Its jobs fail and its guests are gone."""
        self.down.add(host)
        for action in list(self.busy.values()):
            if not self.reaches(action):
                self._end(self.jobs[action.id], Outcome.FAILED)
        for vm in [vm for vm, at in self.guests if at == host]:
            self.put(vm, host, None)

    def _end(self, job: Job, outcome: Outcome) -> None:
        action = job.action
        if self.busy.pop(action.id, None) is None:
            return
        self._injector.log(f"fleet ends {action}: {outcome}")
        job.outcome = outcome
        job.ended.set()
        if outcome is not Outcome.DONE:
            return
        if action.source is not None:
            self.put(action.vm, action.host, self.guests[action.vm, action.source])
            self.put(action.vm, action.source, None)
        elif action.operation is Operation.TERMINATE:
            self.put(action.vm, action.host, None)
        else:
            stops = action.operation is Operation.POWEROFF
            self.put(action.vm, action.host, "off" if stops else "running")
