"""Checks the sizes in the database against what users have asked for and what guests take."""

import json
from collections.abc import Iterator

from tests.faults.cloud import Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import FaultInjector
from tests.faults.store import RESIDENT, Database, RowDict
from vmplan.plan.action import Operation, Outcome
from vmplan.simulation.checker import Resources
from vmplan.state.persistence.tables import ACTIONS, VMS


class SizeChecker:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector
        self._rows: dict[str, RowDict] = {}

    def committed(self) -> None:
        before, self._rows = self._rows, {row["id"]: row for row in self._db.rows(VMS)}
        present = {vm for vm, _ in self._fleet.presence()}
        present |= {row["vm"] for row in self._db.rows(ACTIONS) if self._driver_has(row)}
        resizing = {row["vm"] for row in self._db.rows(ACTIONS) if row["operation"] == "resize"}
        for vm, row in self._rows.items():
            # A VM that has no guest will be made in the size that the controller has for it.
            if vm not in present and row["state"] not in RESIDENT:
                self._cloud.resize(vm, self._db.size(vm))
            if bool(row["resizing"]) != (vm in resizing):
                self._injector.fail(f"{vm} has a new size without a resize, or the reverse")
            if vm in self._cloud.resizes and vm not in self._fleet.drifted:
                for fault in self._violations(before.get(vm, row), row):
                    self._injector.fail(f"{vm} {fault}")

    def _driver_has(self, action: RowDict) -> bool:
        """Whether an action was sent before this commit, in the size that its VM had then."""
        earlier = action["changed_at"] < self._db.committed_at
        return action["state"] in (("applying", "timeout") if earlier else ("timeout",))

    def _violations(self, old: RowDict, new: RowDict) -> Iterator[str]:
        vm, size = new["id"], json.loads(new["resources"])
        if new["state"] in RESIDENT and (vm, new["host"]) in self._fleet.guests:
            real, booked = self._fleet.size(vm), self._db.peak(vm)
            if any(amount > booked[name] for name, amount in real.items()):
                yield f"takes {real}, but is booked with {booked}"
        stays = old["state"] in RESIDENT and new["state"] in RESIDENT
        if stays and new["resources"] != old["resources"] and size not in self._given(vm):
            yield f"is stored with {size}, which no resize has given it"

    def _given(self, vm: str) -> list[Resources]:
        return [
            job.action.spec.resources
            for job in self._fleet.jobs.values()
            if job.action.spec
            and (job.action.operation, job.action.vm) == (Operation.RESIZE, vm)
            and job.outcome is Outcome.DONE
        ]
