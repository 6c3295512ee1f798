"""Bugs that `--plant` patches into the production code, to show that the checker notices them."""

from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from vmplan import VM, Controller, Outcome
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import APPLYING
from vmplan.state.commands.vms import Request
from vmplan.state.persistence.event_log import EventLog


def _after_load(kind: Any, extra: Callable[..., None]) -> None:
    load = kind.load

    def planted(self: object, *arguments: object) -> None:
        load(self, *arguments)
        extra(self, *arguments)

    kind.load = planted


def send_again() -> None:
    """A new owner sends what was in flight, without a probe."""

    def requeue(ledger: Ledger, records: Any, now: float) -> None:
        for record in records:
            if record.state is APPLYING:
                ledger.probed(record, Outcome.ABSENT, now)

    _after_load(Ledger, requeue)


def answer_early() -> None:
    """`request` returns before its commit."""

    async def request(controller: Controller, vms: Iterable[VM]) -> None:
        controller._writer.post(Request(vms).run)

    mock.patch.object(Controller, "request", request).start()


def reuse_number() -> None:
    """A new owner gives its first event the number of the last stored one."""
    _after_load(EventLog, lambda log, _: setattr(log, "last", max(0, log.last - 1)))


BUGS = {bug.__name__.replace("_", "-"): bug for bug in (send_again, answer_early, reuse_number)}
