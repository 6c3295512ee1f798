"""Rebalancing on request and on a timer, one run at a time.

A run plans on a copy of the cluster, on a thread, while cycles and dispatch go on. Its plan is then
admitted like any outside plan, so a move whose room was taken meanwhile is refused. Under
`headroom`, it plans again if any spare room was taken.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping

import anyio
import attrs

from vmplan import values
from vmplan.cluster.resources import SCALE, Shape
from vmplan.errors import Closed, Conflict, InputError, StoreError
from vmplan.plan.submission import Receipt
from vmplan.planners.rebalance.preview import Preview
from vmplan.runtime.writer import Writer
from vmplan.state.apply import apply
from vmplan.state.chains import receipt_of
from vmplan.state.commands.plans import Submit
from vmplan.state.rebalancing import prepare
from vmplan.state.state import State

log = logging.getLogger("vmplan")

_ATTEMPTS = 3


@attrs.frozen(eq=False)
class Rebalanced:
    """What `Controller.rebalance` returns."""

    preview: Preview
    """The planned migrations, and each host's load before and after them."""
    receipt: Receipt
    """The answer to their submission. It is empty after a dry run, or if nothing was to move."""


class Rebalancer:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._usage: dict[str, Shape] = {}
        self._one_at_a_time = anyio.Lock()
        self._timed_at = writer.clock()
        """When the timer last queued the clusters, or else when this object was made."""
        self._queued: dict[str, bool] = {}
        """The clusters that await a run: True if the timer queued it, False if a console did."""
        self._wakeup = anyio.Event()

    def report_usage(self, usage: Mapping[str, Mapping[str, float]]) -> None:
        self._writer.check_open()
        known = self._writer.state.inventory.vms
        reports = values.mapping(usage, "usage", _amounts)
        self._usage.update((vm, shape) for vm, shape in reports.items() if vm in known)
        if len(self._usage) > 2 * len(known):
            self._usage = {vm: shape for vm, shape in self._usage.items() if vm in known}

    async def rebalance(self, cluster: str, *, dry_run: bool, timed: bool = False) -> Rebalanced:
        async with self._one_at_a_time:
            for attempt in range(_ATTEMPTS):
                try:
                    preview = await self._plan(cluster, timed=timed, requests_wait=attempt > 0)
                    receipt = receipt_of() if dry_run else await self._submit(preview, timed=timed)
                finally:
                    if attempt:
                        self._writer.post(lambda state, now: state.spare_room.end_rebalancing())
                if receipt is not None:
                    return Rebalanced(preview, receipt)
        raise Conflict(f"resizes keep taking the spare room of cluster {cluster}; try again")

    async def _plan(self, cluster: str, *, timed: bool, requests_wait: bool) -> Preview:
        def begin(state: State, now: float) -> Callable[[], Preview]:
            state.spare_room.begin_rebalancing(requests_wait=requests_wait)
            return prepare(state, cluster, now, self._usage, timed=timed)

        planning = await self._writer.call(begin)
        return await asyncio.get_running_loop().run_in_executor(None, planning)

    async def _submit(self, preview: Preview, *, timed: bool) -> Receipt | None:
        """Submit a preview's moves.

        Returns None if spare room that they need may have been taken.
        """
        command = await asyncio.get_running_loop().run_in_executor(None, Submit.of, preview)

        def submit(state: State, now: float) -> Receipt | None:
            # A timed run must not replace a proposed plan, which an operator may be reading. The
            # timer may also have been turned off meanwhile.
            taken = preview.cluster in state.ledger.plans.open
            if timed and (taken or state.settings.rebalancing.mode == "manual"):
                return receipt_of()
            outdated = state.settings.headroom and not state.spare_room.rebalancing_is_current
            if outdated and preview.moves:
                return None
            return apply(state, command.proposal(state), now)

        return await self._writer.call(submit, command.size)

    def queue_due(self, state: State, now: float) -> None:
        """After a committed tick, queue the clusters that are due or that a console asked for."""
        settings = state.settings.rebalancing
        if settings.mode != "manual" and now >= self._timed_at + settings.interval:
            self._timed_at = now
            for cluster in sorted({book.host.cluster for book in state.inventory.hosts.values()}):
                self._queued.setdefault(cluster, True)
        self._queued.update(dict.fromkeys(sorted(state.to_rebalance), False))
        state.to_rebalance.clear()
        if self._queued:
            self._wakeup.set()

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup = anyio.Event()
            while self._queued:
                cluster = next(iter(self._queued))
                timed = self._queued.pop(cluster)
                try:
                    if not (timed and self._is_busy(cluster)):
                        await self.rebalance(cluster, dry_run=False, timed=timed)
                except Closed:
                    return
                except (InputError, StoreError) as error:
                    log.warning("cluster %s was not rebalanced: %s", cluster, error)
                except Exception:
                    log.exception("a planner has failed; dispatch goes on")

    def _is_busy(self, cluster: str) -> bool:
        """Whether a cluster is paused, or has an open optimisation plan."""
        state = self._writer.state
        paused = state.ledger.paused or cluster in state.paused_clusters
        return paused or cluster in state.ledger.plans.open


def _amounts(value: object, what: str) -> Shape:
    # Unlike a size, a report keeps its zeros: a usage of zero differs from an unknown usage.
    amounts = values.mapping(value, what, values.number)
    return tuple((name, round(amount * SCALE)) for name, amount in amounts.items())
