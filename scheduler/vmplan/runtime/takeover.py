"""How a new owner adjusts the stored rows before it loads them: after a restore or a clock step."""

import logging
import time
from collections.abc import Callable

from vmplan import values
from vmplan.errors import InputError, at
from vmplan.state.persistence import staleness, times
from vmplan.state.persistence.event_log import EventLog
from vmplan.state.persistence.tables import COMMANDS, SETTINGS, Changes, Rows
from vmplan.stores.clock import STAMP, SteadyClock, stored_time
from vmplan.stores.lease import Leased
from vmplan.stores.store import Store

log = logging.getLogger("vmplan")

_LEAST_STEP = 1.0
"""Seconds by which two clocks may differ before the stored times are moved."""


async def first_rows(store: Store, clock: Callable[[], float]) -> Rows:
    """Load the rows to start from, after committing any adjustments."""
    stored, changes = await store.load(), Changes()
    with at(store.name):
        if why := staleness.refusal(stored):
            raise InputError(why)
        if stale := staleness.mark_of(stored):
            changes.delete[SETTINGS] = [staleness.MARK]
            skip = stale.skip(time.time())
            changes.put[SETTINGS] = staleness.first_start(stored, skip)
            events = EventLog()
            events.load(stored)
            events.skip_to(events.last + skip * staleness.EVENTS_PER_ID)
            events.save(changes)
        if isinstance(clock, SteadyClock):
            await _follow_clock(store, stored, clock, changes)
        elif any(name == STAMP for name, _ in stored[SETTINGS]):
            # An embedder's own clock is never adjusted, so the stored stamp would go out of date.
            changes.delete.setdefault(SETTINGS, []).append(STAMP)
    if not changes:
        return stored
    await store.commit(changes, clock())
    return await store.load()


async def _follow_clock(store: Store, stored: Rows, clock: SteadyClock, changes: Changes) -> None:
    """If our clock differs from the last owner's, move the stored times onto ours."""
    server_time = store.lease.server_time() if isinstance(store, Leased) else None
    now, last_owners_now = clock(), stored_time(stored, server_time)
    if last_owners_now is None or abs(step := now - last_owners_now) < _LEAST_STEP:
        return
    log.warning(
        "%s: the clock is %s %s the last owner's; the stored times are moved to match",
        store.name,
        values.span(abs(step)),
        "ahead of" if step > 0 else "behind",
    )
    queued = {COMMANDS: await store.commands()}
    for table, rows in times.shifted({**stored, **queued}, step, now).items():
        changes.put.setdefault(table, []).extend(rows)
    changes.put.setdefault(SETTINGS, []).append(clock.stamp(server_time))
