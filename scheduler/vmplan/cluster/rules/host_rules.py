"""The rules in a VM's description that are about hosts alone."""

from collections.abc import Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.rule import Check, Context, EasedBy, Moment, Rule
from vmplan.plan.submission import Reason
from vmplan.values import printable, some


class InCluster(Rule):
    kind = "cluster"
    only_with = ("vm.cluster",)
    eased_by = EasedBy.DESCRIPTION
    refusal = Reason.WRONG_HOST

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.vm.cluster is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        cluster = record.vm.cluster or ""
        yield self.check(context.hosts.in_cluster(cluster), f"it belongs in cluster {cluster}")


class Pinned(Rule):
    kind = "pin"
    only_with = ("vm.pin",)
    eased_by = EasedBy.DESCRIPTION

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.vm.pin is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        pin = record.vm.pin or ""
        text = f"it is pinned to {pin}"
        if pin not in context.hosts.rows:
            text += ", which is not a known host"
        yield self.check(context.hosts.only([pin]), text, hard=self.is_hard(record))


class ListedHosts(Rule):
    kind = "hosts"
    only_with = ("vm.hosts",)
    eased_by = EasedBy.DESCRIPTION

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.vm.hosts is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        listed = tuple(record.vm.hosts or ())
        allows = context.hosts.listed(listed)
        text = f"its hosts are {some(listed) or 'none'}"
        if listed and not allows.any():
            text += ", and no such host is known"
        yield self.check(allows, text, hard=self.is_hard(record))


class RequiredLabels(Rule):
    kind = "requires"
    only_with = ("vm.requires",)
    eased_by = EasedBy.DESCRIPTION

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.vm.requires is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        for label, wanted in (record.vm.requires or {}).items():
            allows = context.hosts.having(label, tuple(wanted))
            text = f"it requires the label {label}={' or '.join(wanted)}"
            yield self.check(allows, text, hard=self.is_hard(record))


class RequiredExpression(Rule):
    kind = "requirement"
    only_with = ("vm.requirement",)
    eased_by = EasedBy.DESCRIPTION

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.vm.requirement is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        source, attributes = record.vm.requirement or "", context.attributes
        expression, size = expressions.requirement(source), len(context.hosts.ids)
        text, hard = f"it requires {printable(' '.join(source.split()))}", self.is_hard(record)
        changing = attributes.changing(expression.names)
        if changing and moment is Moment.PLAN:
            check = self.check(expression.test(attributes, size), text, hard=hard)
            yield check._replace(eased_by=EasedBy.ANYTHING)
        else:
            # Once a VM is planned, figures such as FREE_CPU include the VM's own use. They are
            # left out of the test, so that the VM does not drive itself off its host.
            allows = context.hosts.memo(
                ("requirement", source), lambda: expression.test(attributes, size, changing)
            )
            yield self.check(allows, text, hard=hard)
