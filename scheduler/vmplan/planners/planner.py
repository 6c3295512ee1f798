"""One cycle: restarts, drains, broken rules, unsent deploys, the waiting VMs, and downloads.

Every choice sees the ones before it, and equal input gives equal decisions.
"""

from collections.abc import Iterator

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.cluster.tuning import Tuning
from vmplan.errors import InputError
from vmplan.planners import policy
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.losses.headroom import Headroom
from vmplan.planners.losses.restarts import restarts
from vmplan.planners.moves.drain import drains
from vmplan.planners.moves.repair import repairs
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.placer import Placer
from vmplan.planners.placement.relocation import relocations
from vmplan.planners.policy import Filter, Policy
from vmplan.planners.prefetching import prefetches
from vmplan.planners.proposal import DEPLOY, Decision, GaveUp, Proposal
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot

MAX_HEADROOM = 1


@attrs.frozen
class Planner:
    policy: Policy = "spread"
    filters: tuple[Filter, ...] = ()
    tuning: Tuning = attrs.Factory(Tuning)
    headroom: int = 0

    def __attrs_post_init__(self) -> None:
        policy.check(self.policy, self.filters)
        if self.headroom > MAX_HEADROOM:
            raise InputError(
                f"headroom is {self.headroom:,}; the limit is {MAX_HEADROOM}, "
                "which keeps room for the loss of any one host"
            )

    @property
    def takes_lines(self) -> bool:
        """The embedder's code may tell any two VMs apart, and `pack` plans all VMs together."""
        return self.policy == "spread" and not self.filters

    def scorer(self, snapshot: Snapshot, now: float) -> HostScorer:
        return HostScorer(Feasibility(snapshot, self.tuning, now, self.filters), self.policy)

    def decide(self, snapshot: Snapshot, now: float) -> Iterator[Decision]:
        """Plan one cycle. This uses up the snapshot."""
        if self.headroom or snapshot.hosts.parts.names:
            return self._completed_decisions(snapshot, now)
        return self._decisions(snapshot, now, None)

    def _completed_decisions(self, snapshot: Snapshot, now: float) -> Iterator[Decision]:
        """Tell `headroom` of each proposal, and attach the cells and devices that were booked."""
        headroom = Headroom(snapshot, snapshot.work.roster) if self.headroom else None
        for decision in self._decisions(snapshot, now, headroom):
            if headroom is not None and isinstance(decision, Proposal):
                headroom.note(decision)
            if snapshot.allocations and isinstance(decision, Proposal):
                yield decision.with_parts(snapshot.allocations)
            else:
                yield decision

    def _decisions(
        self, snapshot: Snapshot, now: float, headroom: Headroom | None
    ) -> Iterator[Decision]:
        scorer = self.scorer(snapshot, now)
        search = MigrationSearch(scorer)
        yield from restarts(scorer)
        if snapshot.draining:
            yield from drains(scorer, search)
        yield from repairs(snapshot, search)
        yield from relocations(scorer, headroom)
        yield from Placer(scorer, search, headroom).decide()
        yield from prefetches(scorer)
        if snapshot.work.may_search and search.effort <= 0:
            yield GaveUp.MOVES

    def placements(self, snapshot: Snapshot, now: float) -> Iterator[tuple[VMRecord, str]]:
        """Only the deploys of `decide`, for a caller that has its own executor."""
        for decision in self.decide(snapshot, now):
            if isinstance(decision, Proposal):
                last = decision.bare_actions[-1]
                if last.operation is DEPLOY:
                    yield decision.basis[0], last.host
