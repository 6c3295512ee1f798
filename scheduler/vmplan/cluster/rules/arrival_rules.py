"""The rules that come from the state of a VM or a host. They limit arrivals, and evict nobody."""

from collections.abc import Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Blame, Check, Context, EasedBy, Moment, Rule
from vmplan.plan.submission import Reason
from vmplan.values import some


class _ArrivalRule(Rule):
    eased_by = EasedBy.DESCRIPTION
    binds_residents = False


class InLastCluster(_ArrivalRule):
    """A VM that has lost its host restarts in the same cluster, where its disks are."""

    kind = "cluster"
    refusal = Reason.WRONG_HOST

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.last_cluster is not None and record.vm.cluster is None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        cluster = record.last_cluster or ""
        text = f"it stays in cluster {cluster}, where it ran"
        yield self.check(context.hosts.in_cluster(cluster), text)


class NoSecondCopy(_ArrivalRule):
    """A VM must not run twice, nor migrate onto a stopped copy of itself."""

    kind = "twin"
    only_with = ("twin", "copies")

    def applies(self, context: Context, record: VMRecord) -> bool:
        return bool(record.twin or record.copies)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        if record.twin:
            yield self.check(context.hosts.only(()), record.twin)
        if record.copies and record.home is not None:
            text = f"a stopped copy of it is on {some(record.copies)}"
            yield self.check(~context.hosts.only(record.copies), text)


class Immovable(_ArrivalRule):
    """The back end says that a VM cannot be migrated."""

    kind = "immobile"
    only_with = ("facts",)

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.facts is not None and bool(record.facts.immovable)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        if record.facts is not None and record.home is not None:
            yield self.check(context.hosts.only(()), record.facts.immovable)


class BackendHosts(_ArrivalRule):
    """The back end names the only hosts that a VM can go to."""

    kind = "facts"
    only_with = ("facts",)

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.facts is not None and record.facts.hosts is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        assert record.facts is not None
        listed = tuple(record.facts.hosts or ())
        text = record.facts.reason or f"its back end allows it only on {some(listed) or 'no host'}"
        yield self.check(context.hosts.listed(listed), text)


class Schedulable(_ArrivalRule):
    """A host that is cordoned, drained, fenced, unreachable or set aside takes no VMs."""

    kind = "draining"
    refusal = Reason.HOST_DRAINING

    def applies(self, context: Context, record: VMRecord) -> bool:
        return True

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        hosts = context.hosts

        def blame(row: int) -> Blame:
            return Blame(f"{hosts.ids[row]} is {hosts.statuses[row].unschedulable}")

        yield self.check(hosts.schedulable, blame)
