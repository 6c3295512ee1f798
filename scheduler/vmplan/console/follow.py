"""`drain --follow`: prints each change of some drains, until none can go further."""

import asyncio
import time
from collections.abc import Iterator

from rich.text import Text

from vmplan.console import drain_view
from vmplan.console.output import UNCUT, console, print_json
from vmplan.errors import StoreError, VmplanError
from vmplan.simulation.preview import is_paused
from vmplan.state.queries.drain import DrainStatus, DrainView, drain_status
from vmplan.stores.client import DatabaseClient, Replica
from vmplan.values import some

_LOOK_EVERY = 0.5


def follow_drains(client: DatabaseClient, hosts: list[str], wait: float, as_json: bool) -> bool:
    """Print each change of some drains until none can go further. Returns whether all are done."""
    out, printed = console(pipe_width=UNCUT), dict[str, object]()
    named: dict[str, set[str]] = {host: set() for host in hosts}
    reported: set[int] = set()
    progress = {}
    for drain, paused, now in _poll_drains(client, hosts, wait):
        over, told = drain.progress != "moving", named[drain.host]
        progress[drain.host] = drain.progress
        failures = [f for f in reversed(drain.failures) if f.record.action.id not in reported]
        reported.update(failure.record.action.id for failure in failures)
        blockers = [
            blocker
            for blocker in drain_view.lasting_blockers(drain, now)
            if over or blocker.vm not in told
        ]
        told.update(blocker.vm for blocker in blockers)
        summary = (
            drain.progress,
            drain.left,
            drain.moves,
            drain_view.drain_moves(drain),
            len(told),
            paused,
        )
        if summary == printed.get(drain.host) and not failures:
            continue
        printed[drain.host] = summary
        if as_json:
            print_json(drain)
        else:
            lines = [drain_view.drain_line(drain)]
            lines += (drain_view.failure_line(failure, drain, now) for failure in failures)
            lines += map(drain_view.blocker_line, blockers)
            if paused and not over:
                lines.append(Text("dispatch is paused"))
            out.print(*lines, sep="\n  ")
    return set(progress.values()) == {"done"}


def _poll_drains(
    client: DatabaseClient, hosts: list[str], wait: float
) -> Iterator[tuple[DrainStatus, bool, float]]:
    """Each drain's status, whether its dispatch is paused, and the time, until none is moving."""
    were_blocked: set[str] = set()
    while True:
        began = time.monotonic()
        replica = _live_replica(client, wait)
        state, view = replica.state, DrainView(replica.state)
        if called_off := [host for host in hosts if host not in state.inventory.draining]:
            raise VmplanError(f"the drain of {some(called_off)} was called off")
        drains = [drain_status(state, host, replica.now, view, limit=None) for host in hosts]
        blocked = {drain.host for drain in drains if drain.progress == "blocked"}
        # "blocked" must be read twice: one read may fall between a VM's departure and the cycle
        # whose deep search makes use of its room.
        doubted, were_blocked = blocked - were_blocked, blocked
        for drain in drains:
            if drain.host not in doubted:
                yield drain, is_paused(state, drain.host), replica.now
        if not doubted and all(drain.progress != "moving" for drain in drains):
            return
        time.sleep(max(_LOOK_EVERY, 2 * (time.monotonic() - began)))


def _live_replica(client: DatabaseClient, wait: float) -> Replica:
    """Sit out a restart or a failover, for `wait` seconds."""
    give_up = time.monotonic() + wait
    while True:
        try:
            if (replica := asyncio.run(client.replica())).owner.alive:
                return replica
            raise StoreError("no controller is running; the drain goes on at its next start")
        except StoreError:
            if time.monotonic() > give_up:
                raise
        time.sleep(_LOOK_EVERY)
