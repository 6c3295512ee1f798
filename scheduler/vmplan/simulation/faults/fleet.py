"""What really runs where. It outlives every controller, and knows nothing of their books.

It does whatever it is told: it refuses neither a repeated action nor a deposed owner's, so the
controller alone must keep it safe.
"""

import asyncio
from collections.abc import Callable

import attrs

from vmplan.plan.action import Action, Operation, Outcome
from vmplan.simulation.faults.cloud import TIMEOUT
from vmplan.simulation.faults.weather import Fault, Weather


@attrs.define(eq=False)
class Job:
    action: Action
    outcome: Outcome = Outcome.RUNNING
    ended: asyncio.Event = attrs.Factory(asyncio.Event)


class Fleet:
    def __init__(self, weather: Weather) -> None:
        self.homes: dict[str, str] = {}
        self.off: set[str] = set()
        self.down: set[str] = set()
        self.jobs: dict[int, Job] = {}
        self.busy: dict[int, Action] = {}
        """The jobs that have not ended."""
        self.on_call: Callable[[Action], None] = lambda action: None
        self.on_start: Callable[[Action], None] = lambda action: None
        self._weather = weather

    def presence(self) -> list[tuple[str, str]]:
        """Each VM with each host on which it takes up room."""
        arriving = (a for a in self.busy.values() if a.source or a.operation is Operation.DEPLOY)
        return [*self.homes.items(), *((action.vm, action.host) for action in arriving)]

    def reaches(self, action: Action) -> bool:
        return self.down.isdisjoint((action.host, action.source))

    def start(self, action: Action) -> Job:
        weather = self._weather
        weather.note(f"fleet starts {action}")
        weather.tally[action.operation.value] += 1
        self.on_start(action)
        self.jobs[action.id] = job = Job(action)
        self.busy[action.id] = action
        seconds = weather.random.choice((0, 1, 4)) * weather.random.random()
        if weather.strikes(Fault.JOB_SLOW, action):
            seconds += TIMEOUT * weather.random.uniform(1, 2.5)
        outcome = Outcome.FAILED if weather.strikes(Fault.JOB_FAILED, action) else Outcome.DONE
        asyncio.get_running_loop().call_later(seconds, self._end, job, outcome)
        return job

    def lose(self, host: str) -> None:
        """The host loses power, and comes back empty if at all."""
        self.down.add(host)
        for action in list(self.busy.values()):
            if not self.reaches(action):
                self._end(self.jobs[action.id], Outcome.FAILED)
        for vm in [vm for vm, home in self.homes.items() if home == host]:
            del self.homes[vm]
            self.off.discard(vm)

    def _end(self, job: Job, outcome: Outcome) -> None:
        action = job.action
        if self.busy.pop(action.id, None) is None:
            return
        self._weather.note(f"fleet ends {action}: {outcome}")
        job.outcome = outcome
        job.ended.set()
        if outcome is not Outcome.DONE:
            return
        self.homes[action.vm] = action.host
        if action.operation is Operation.POWEROFF:
            self.off.add(action.vm)
        elif action.operation is not Operation.MIGRATE:
            self.off.discard(action.vm)
        if action.operation is Operation.TERMINATE:
            del self.homes[action.vm]
