"""The first step of a cycle: the VMs of a lost host restart together, if they all fit.

Their hosts come from the search that the N+1 check uses, so a protected host's loss is absorbed in
fact. Each VM then gets the policy's best host among those that leave the others theirs. No request,
reservation or drain comes first, whatever its priority: the room is for them. If they do not all
fit, they wait like any other VMs, by priority and age.
"""

from collections.abc import Iterator, Sequence

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.losses.rehoming import EFFORT, Rehoming, RestartPlacement
from vmplan.planners.losses.roster import HostedVM, Kinds
from vmplan.planners.placement.ties import leaders_first
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Proposal, deploy, deploy_together
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.limits import demands
from vmplan.tenants.record import urgency

FIRST_CLAIM = 300.0
"""For this many seconds after its host's loss, a VM may go before higher priorities."""
_EFFORT = 50 * EFFORT
"""Far more effort than the N+1 check has, which may have run while there was more room."""


def restarts(scorer: HostScorer) -> Iterator[Proposal]:
    by_cluster: dict[str, list[VMRecord]] = {}
    for record in scorer.snapshot.work.waiting:
        if record.last_cluster and record.retry_at <= scorer.now < record.seen_at + FIRST_CLAIM:
            by_cluster.setdefault(record.cluster or "", []).append(record)
    for cluster, records in sorted(by_cluster.items()):
        yield from _Restarter(scorer, cluster).decide(records)


class _Restarter:
    def __init__(self, scorer: HostScorer, cluster: str) -> None:
        self._scorer = scorer
        self._snapshot = scorer.snapshot
        self._hosts = scorer.snapshot.hosts
        self._cluster = cluster
        self._kinds = Kinds()

    def decide(self, records: list[VMRecord]) -> Iterator[Proposal]:
        """Restart all the VMs, or else each loss by itself, so that an old one blocks no other."""
        if (placement := self._find(records)).found:
            yield from self._restart(placement)
        elif len(times := {record.seen_at for record in records}) > 1:
            for time in sorted(times):
                if (placement := self._find([r for r in records if r.seen_at == time])).found:
                    yield from self._restart(placement)

    def _find(self, records: list[VMRecord]) -> RestartPlacement:
        guests = (HostedVM(r, self._kinds.of(self._snapshot, r, self._cluster)) for r in records)
        return Rehoming(self._snapshot, _EFFORT, self._scorer).find(guests)

    def _restart(self, placement: RestartPlacement) -> Iterator[Proposal]:
        hosts = self._hosts
        records = [record for record, _ in placement.hard]
        easy = [record for record, _ in placement.easy]
        hard = list(zip(records, placement.rows, placement.parts, strict=True))
        for record, row, parts in hard:
            hosts.hold(row, record.shape + parts)
        tied = [each for each in hard if each[0].vm.id in placement.tied]
        proposals = [self._start_together(tied)] if tied else []
        for record, row, parts in sorted(hard, key=lambda each: urgency(each[0])):
            if record.vm.id not in placement.tied and self._may_start([record]):
                hosts.hold(row, record.shape + parts, -1)
                if (proposal := self._start(record)) is None:
                    hosts.hold(row, record.shape + parts)
                proposals.append(proposal)
        proposals += [self._start(record) for record in easy if self._may_start([record])]
        # The others' room was held only so that these would not take it.
        for record, row, parts in hard:
            if record.vm.id not in self._snapshot.busy:
                hosts.hold(row, record.shape + parts, -1)
        left = (r.vm for r in (*records, *easy) if r.vm.id not in self._snapshot.busy)
        self._snapshot.restarting_gangs.update(vm.application for vm in left if vm.application)
        return iter(sorted(filter(None, proposals), key=lambda each: urgency(each.basis[0])))

    def _start(self, record: VMRecord) -> Proposal | None:
        """Deploy a VM. None if the embedder's code allows no host, which the placer reports."""
        feasibility, hosts = self._scorer.feasibility, self._hosts
        checks = feasibility.checks(record)
        try:
            if not (mask := feasibility.feasible(record, hosts.takes(record), checks)).any():
                return None
            row = self._scorer.best(record, mask, checks)
        except Veto:
            return None
        self._arrive(record, row, None)
        return deploy(record, hosts.ids[row])

    def _start_together(self, tied: Sequence[tuple[VMRecord, int, Shape]]) -> Proposal | None:
        if not self._may_start(records := [record for record, _, _ in tied]):
            return None
        for record, row, parts in tied:
            self._hosts.hold(row, record.shape + parts, -1)
            self._arrive(record, row, parts)
        order = leaders_first(records, sorted(range(len(tied)), key=lambda i: urgency(records[i])))
        return deploy_together((records[i], self._hosts.ids[tied[i][1]]) for i in order)

    def _may_start(self, records: Sequence[VMRecord]) -> bool:
        """False if a limit refuses them, or they start in their gang's placeholders."""
        if (tenants := self._snapshot.tenants) is None:
            return True
        owned = [record for record in records if record.vm.application is not None]
        asked = []
        for record in owned:
            app = tenants.of(record)
            if app is None or not app.whole or app.placeholders:
                return False
            asked.append((app, record.shape))
        return not any(account.why_over_limit(*need) for account, need in demands(asked).items())

    def _arrive(self, record: VMRecord, row: int, parts: Shape | None) -> None:
        self._snapshot.arrive(record, row, parts)
        if (tenants := self._snapshot.tenants) and (app := tenants.of(record)):
            tenants.charge(app, record.shape)
