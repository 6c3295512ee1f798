"""Hosts whose guests and jobs are kept in the journal, and the driver that works on them.

The fleet is not idempotent: an action that is sent twice takes effect twice. It refuses only an
owner that has been deposed, as infrastructure that checks the epoch does.
"""

import asyncio
import time
from random import Random

import attrs

from tests.kills.journal import Entry, Journal
from vmplan import Action, ActionFailed, Host, Outcome

HOSTS = {f"h{n}": Host(f"h{n}", {"cpu": 16}) for n in range(4)}
OWN_OPERATION = "snapshot"
_DURATIONS = 0, 0, 0.01, 0.03, 0.03, 0.1, 0.8
"""The longest outlasts a failover, so that the next owner finds the job running."""
_MAY_FAIL = "poweroff", "resume", "reboot", "resize", OWN_OPERATION
"""A failure of any other operation is followed by a pause of seconds."""


@attrs.define
class Guest:
    host: str
    cpu: float
    state: str = "running"


@attrs.define
class Fleet:
    epoch: int = 0
    """That of the newest owner."""
    last_event: int = 0
    """The number of the last event that any owner's client has read."""
    guests: dict[str, Guest] = attrs.Factory(dict)
    jobs: dict[int, Entry] = attrs.Factory(dict)
    outcomes: dict[int, Outcome] = attrs.Factory(dict)
    """Those of the jobs that have ended."""

    def running(self) -> list[Entry]:
        return [job for key, job in self.jobs.items() if key not in self.outcomes]

    def apply(self, entry: Entry) -> None:
        match entry["what"]:
            case "owner":
                self.epoch = max(self.epoch, entry["epoch"])
            case "event":
                self.last_event = max(self.last_event, entry["event"]["seq"])
            case "job":
                self.jobs[entry["id"]] = entry
            case "job ends":
                self.outcomes[entry["id"]] = outcome = Outcome(entry["outcome"])
                if outcome is Outcome.DONE:
                    self._take_effect(self.jobs[entry["id"]])

    def _take_effect(self, job: Entry) -> None:
        vm = job["vm"]
        if job["operation"] == "deploy":
            self.guests[vm] = Guest(job["host"], job["cpu"])
        elif vm in self.guests:
            match job["operation"]:
                case "terminate":
                    del self.guests[vm]
                case "migrate":
                    self.guests[vm].host = job["host"]
                case "resize":
                    self.guests[vm].cpu = job["cpu"]
                case "poweroff":
                    self.guests[vm].state = "off"
                case "resume":
                    self.guests[vm].state = "running"


@attrs.define
class FleetDriver:
    _fleet: Fleet
    _journal: Journal
    _rng: Random
    operations = frozenset({"deploy", "terminate", "migrate", "prefetch", *_MAY_FAIL})

    async def apply(self, action: Action) -> Outcome:
        await asyncio.sleep(self._rng.choice((0, 0.005)))  # The request is on its way.
        seconds = self._rng.choice(_DURATIONS) * self._rng.uniform(0.5, 1)
        with self._journal.locked():
            if (action.epoch or 0) < self._fleet.epoch:
                return Outcome.UNKNOWN
            self._journal.append(
                "job",
                id=action.id,
                operation=action.operation,
                vm=action.vm,
                host=action.host,
                source=action.source,
                cpu=action.spec and action.spec.resources["cpu"],
                vm_data=action.spec and action.spec.data,
                data=action.data,
                ends_at=time.monotonic() + seconds,
                fails=action.operation in _MAY_FAIL and self._rng.random() < 0.05,
            )
        while (outcome := self._look_up(action)) is Outcome.RUNNING:
            await asyncio.sleep(self._fleet.jobs[action.id]["ends_at"] - time.monotonic())
        if outcome is Outcome.FAILED:
            raise ActionFailed("the job has failed", blame="nobody")
        return outcome

    async def probe(self, action: Action) -> Outcome:
        outcome = self._look_up(action)
        self._journal.record("probe", id=action.id, outcome=outcome)
        return outcome

    async def abort(self, action: Action) -> None:
        with self._journal.locked():
            if action.id in self._fleet.jobs.keys() - self._fleet.outcomes.keys():
                self._journal.append("job ends", id=action.id, outcome=Outcome.FAILED)

    def _look_up(self, action: Action) -> Outcome:
        """A job has no process of its own, so whoever first sees that its time is up ends it."""
        fleet = self._fleet
        with self._journal.locked():
            if (job := fleet.jobs.get(action.id)) is None:
                return Outcome.ABSENT
            if action.id not in fleet.outcomes and time.monotonic() >= job["ends_at"]:
                outcome = Outcome.FAILED if job["fails"] else Outcome.DONE
                self._journal.append("job ends", id=action.id, outcome=outcome)
            return fleet.outcomes.get(action.id, Outcome.RUNNING)
