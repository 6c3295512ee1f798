"""`drain --follow`: prints each change of some drains, until none can go further."""

import asyncio
import time
from collections.abc import Iterator

from rich.text import Text

from vmplan.console.drain_view import (
    blocker_line,
    drain_line,
    drain_moves,
    failure_line,
    lasting_blockers,
)
from vmplan.console.output import UNCUT, console, print_json
from vmplan.errors import StoreError, VmplanError
from vmplan.simulation.preview import is_paused
from vmplan.state.queries.drain import DrainStatus, DrainView, drain_status
from vmplan.stores.client import DatabaseClient
from vmplan.stores.tail import Tail
from vmplan.values import some

_POLL_INTERVAL = 0.5


def follow_drains(client: DatabaseClient, hosts: list[str], wait: float, as_json: bool) -> bool:
    """Print each change of some drains until none can go further. Returns whether all are done."""
    out, printed = console(pipe_width=UNCUT), dict[str, object]()
    blockers_by_host: dict[str, set[str]] = {host: set() for host in hosts}
    shown_failures: set[int] = set()
    progress = {}
    for drain, paused, now in _poll_drains(client, hosts, wait):
        ended, shown_blockers = drain.progress != "moving", blockers_by_host[drain.host]
        progress[drain.host] = drain.progress
        failures = [f for f in reversed(drain.failures) if f.record.action.id not in shown_failures]
        shown_failures.update(failure.record.action.id for failure in failures)
        blockers = [
            blocker
            for blocker in lasting_blockers(drain, now)
            if ended or blocker.vm not in shown_blockers
        ]
        shown_blockers.update(blocker.vm for blocker in blockers)
        summary = (
            drain.progress,
            drain.left,
            drain.moves,
            drain_moves(drain),
            len(shown_blockers),
            paused,
        )
        if summary == printed.get(drain.host) and not failures:
            continue
        printed[drain.host] = summary
        if as_json:
            print_json(drain)
        else:
            lines = [drain_line(drain)]
            lines += (failure_line(failure, drain, now) for failure in failures)
            lines += map(blocker_line, blockers)
            if paused and not ended:
                lines.append(Text("dispatch is paused"))
            out.print(*lines, sep="\n  ")
    return set(progress.values()) == {"done"}


def _poll_drains(
    client: DatabaseClient, hosts: list[str], wait: float
) -> Iterator[tuple[DrainStatus, bool, float]]:
    """Yield each drain's status, whether dispatch is paused, and the time, until none moves.

    A drain is reported as done or blocked only once a full reload agrees. A `Tail` may lag
    behind changes that have no event, and one poll may fall between a VM's departure and the
    cycle that makes use of its room.
    """
    tail, ended_before = Tail(client), set[tuple[str, str]]()
    while True:
        began = time.monotonic()
        now, state = _catch_up(tail, wait), tail.state
        if called_off := [host for host in hosts if host not in state.inventory.draining]:
            raise VmplanError(f"the drain of {some(called_off)} was called off")
        view = DrainView(state)
        drains = [drain_status(state, host, now, view, limit=None) for host in hosts]
        ended: set[tuple[str, str]] = {
            (drain.host, drain.progress) for drain in drains if drain.progress != "moving"
        }
        unconfirmed, ended_before = ended - ended_before, ended
        for drain in drains:
            if (drain.host, drain.progress) not in unconfirmed:
                yield drain, is_paused(state, drain.host), now
        if unconfirmed:
            tail = Tail(client)
        elif all(drain.progress != "moving" for drain in drains):
            return
        if any(drain.progress != "done" for drain in drains):
            time.sleep(max(_POLL_INTERVAL, 2 * (time.monotonic() - began)))


def _catch_up(tail: Tail, wait: float) -> float:
    """Update `tail` and return the controller's time. Retries for `wait` seconds if it is down."""
    give_up = time.monotonic() + wait
    while True:
        try:
            if (stored := asyncio.run(tail.look()).stored).owner.alive:
                return stored.now
            raise StoreError("no controller is running; the drain goes on at its next start")
        except StoreError:
            if time.monotonic() > give_up:
                raise
        time.sleep(_POLL_INTERVAL)
