"""Checks that only what should be aborted is, and that an abort is durable and final.

That an abort reaches the driver is a matter of liveness: a stuck job ends in no other way.
"""

import json
from collections.abc import Iterator

from tests.faults.cloud import Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import FaultInjector
from tests.faults.store import Database, RowDict
from vmplan.plan.action import Action, Operation
from vmplan.state.persistence.tables import ACTIONS, VMS


class AbortChecker:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self.asked: set[int] = set()
        """The actions that an operator has tried to abort."""
        self.sends: dict[int, int] = {}
        """Each action that was ever stored as aborting, with how often it had been sent by then."""
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector

    def committed(self) -> None:
        for row in self._db.rows(ACTIONS):
            for fault in self._violations(row):
                self._injector.fail(f"#{row['id']} {row['operation']} {row['vm']}: {fault}")

    def called(self, method: str, action: Action) -> None:
        if method == "abort" and action.id not in self.sends:
            self._injector.fail(f"{action}: its abort is not on disk")
        if method == "apply" and action.id in self._fleet.aborted:
            self._injector.fail(f"{action}: it is sent again, although it was aborted")

    def _orphan(self, row: RowDict) -> bool:
        """Whether a prefetch was made for deploys, none of which waited for it at its abort."""
        if not row["image"] or row["cause"] in ("demand", "announce", "submit"):
            return False
        if row["id"] in self.sends:  # A VM whose image it is deleting may have come to follow it.
            return True
        followed = (json.loads(other["follows"] or "[]") for other in self._db.rows(ACTIONS))
        return not any(row["id"] in ids for ids in followed)

    def _violations(self, row: RowDict) -> Iterator[str]:
        key = row["id"]
        unwanted = (
            row["operation"] == Operation.DEPLOY
            and row["state"] in ("applying", "timeout")
            and self._db.row(VMS, row["vm"])["released"]
        )
        if not row["aborting"]:
            if key in self.sends:
                yield "its abort is forgotten"
            elif unwanted and self._cloud.aborts(row["operation"]):
                yield "its VM is released, and it is not aborted"
        elif not self._cloud.aborts(row["operation"]):
            yield "it is aborted, although the driver cannot abort that operation"
        elif not (unwanted or key in self.asked or self._orphan(row)):
            yield "it is aborted, although nobody asked for that"
        elif row["sends"] > self.sends.setdefault(key, row["sends"]):
            yield "it is sent again, although it was aborted"
