"""How long an operation is expected to take. The drain and rebalancing previews both ask here."""

import itertools
import statistics
from typing import NamedTuple

from vmplan.plan.action import Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import DONE

_DEFAULT_SECONDS = 60.0
_MAX_SAMPLES = 100


class Estimate(NamedTuple):
    seconds: float
    samples: int
    """How many finished actions the estimate rests on. With none, it is the default."""


def estimate(ledger: Ledger, operation: Operation) -> Estimate:
    """The median time from sending to success, over the operation's latest actions."""
    times = (
        record.changed_at - record.sent_at
        for record in reversed(ledger.recent.values())
        if record.action.operation is operation
        and record.state is DONE
        and record.sent_at is not None
    )
    samples = list(itertools.islice(times, _MAX_SAMPLES))
    return Estimate(statistics.median(samples) if samples else _DEFAULT_SECONDS, len(samples))
