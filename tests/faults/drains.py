"""Operators who wait for a drain, and the checks of how each wait ends."""

from collections.abc import Iterator

import attrs

from tests.faults.history import HistoryChecker
from tests.faults.injector import FaultInjector
from tests.faults.store import Database
from tests.faults.supervisor import Supervisor
from vmplan import Conflict, Controller, NotFound
from vmplan.cluster.host_status import Hold
from vmplan.state.persistence.tables import ACTIONS, HOSTS


@attrs.define(eq=False)
class _Wait:
    host: str
    or_blocked: bool
    stored: set[str] = attrs.Factory(set)
    """How the database has had the host since the wait began."""


@attrs.define(eq=False)
class DrainWaits:
    _db: Database
    _supervisor: Supervisor
    _history: HistoryChecker
    _injector: FaultInjector
    _waits: list[_Wait] = attrs.Factory(list)

    async def wait(self, host: str) -> None:
        """Wait for a drain, from whichever process is serving. It may rightly never end."""
        self._waits.append(wait := _Wait(host, or_blocked=self._injector.maybe(0.5)))
        self.committed()
        end = await self._supervisor.call_until_answered(lambda c: self._end(c, wait))
        self._waits.remove(wait)
        self._injector.counts[f"wait for a drain that is {end}"] += 1
        self._injector.log(f"the wait for the drain of {host} ends: {end}")
        stands_for = "occupied" if end == "blocked" and wait.or_blocked else end
        if stands_for not in wait.stored:
            self._injector.fail(f"the drain of {host} is given as {end}: {sorted(wait.stored)}")

    async def _end(self, controller: Controller, wait: _Wait) -> str:
        try:
            status = await controller.wait_drained(wait.host, or_blocked=wait.or_blocked)
        except Conflict:
            return "called off"
        except NotFound:
            return "decommissioned"
        return status.progress

    def committed(self) -> None:
        for wait in self._waits:
            wait.stored.add(self._stored(wait.host))

    def _stored(self, host: str) -> str:
        if not self._db.row(HOSTS, host):
            return "decommissioned"
        if self._db.host_status(host).get("hold") not in (Hold.DRAINED, Hold.FENCED):
            return "called off"
        # A VM that was sent there may have arrived.
        sent = [row for row in self._db.rows(ACTIONS) if row["sends"]]
        places = {row["host"] for row in sent if row["operation"] in ("deploy", "migrate")}
        return "occupied" if host in places | {at for _, at in self._history.guests} else "done"

    def overdue(self) -> Iterator[str]:
        """Once nothing moves any more, only a wait for a blocked drain to be done may go on."""
        for wait in self._waits:
            if wait.or_blocked or self._stored(wait.host) != "occupied":
                yield f"the wait for the drain of {wait.host} does not end"
