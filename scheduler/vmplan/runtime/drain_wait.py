"""The wait for a drain's end.

Whether a host is empty is read from its book after every commit. Whether its drain is blocked is a
costly verdict, which is asked for only when a cycle has ended or an action has timed out.
"""

import attrs

from vmplan.errors import Conflict, NotFound
from vmplan.plan.states import APPLYING
from vmplan.runtime.engine import Engine
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.state.queries.drain import DrainStatus, drain_status, drain_verdict
from vmplan.state.state import State


async def until_drained(engine: Engine, host: str, *, or_blocked: bool) -> DrainStatus:
    judged_at = None

    def check(state: State) -> DrainStatus | None:
        nonlocal judged_at
        if not _is_empty(state, host):
            if not or_blocked or (moment := (engine.cycles.ended, _timeouts(state))) == judged_at:
                return None
            judged_at = moment
        now = engine.writer.clock()
        if (progress := drain_verdict(state, host, now, limit=0).progress) == "moving":
            return None
        # The status of a fenced host shows no drain.
        return attrs.evolve(drain_status(state, host, now), progress=progress)

    return await engine.subscribers.until(EVERY_COMMIT, check)


def _is_empty(state: State, host: str) -> bool:
    """Raises unless the host is being emptied, by a drain or by a fence."""
    inventory = state.inventory
    if host in inventory.retired:
        raise NotFound(f"{host} was decommissioned")
    book = inventory.book(host)
    if host not in inventory.draining and host not in inventory.fenced:
        raise Conflict(f"{host} is not being drained: its drain was called off, or never began")
    return not (book.vms or book.status.strays)


def _timeouts(state: State) -> int:
    applying = sum(plan.tally[APPLYING] for plan in state.ledger.plans.open.values())
    return len(state.ledger.unsettled) - applying
