"""The rules in a VM's description that are about hosts alone."""

import difflib
from collections.abc import Iterable, Iterator

from vmplan.cluster.columns import Columns
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.rule import Check, Context, EasedBy, Moment, Rule
from vmplan.plan.submission import Reason
from vmplan.values import printable, some

_MOST_COMPARED = 100
"""Among more names than this, only a difference of letter case is looked for."""


class InCluster(Rule):
    kind = "cluster"
    only_with = ("vm.cluster",)
    eased_by = EasedBy.DESCRIPTION
    refusal = Reason.WRONG_HOST

    def applies(self, context: Context, record: VMRecord) -> bool:
        return record.vm.cluster is not None

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        cluster = record.vm.cluster or ""
        allows, text = context.hosts.in_cluster(cluster), f"it belongs in cluster {cluster}"
        if not allows.any():
            text += _hint(context.hosts, None, (cluster,))
        yield self.check(allows, text)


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
            if not allows.any():
                text += _hint(context.hosts, label, tuple(wanted))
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


def _hint(hosts: Columns, label: str | None, wanted: tuple[str, ...]) -> str:
    """Name what was probably meant by a label, or with None a cluster, that no host has."""

    def find() -> str:
        if label is not None:
            keys = hosts.memo("keys", lambda: _folded(k for h in hosts.hosts for k in h.labels))
            if not hosts.labelled(label).any():
                key = _closest([label], keys)
                return key and f" (no host has a label {label}, but there is {key})"
        known = hosts.memo(("folded", label), lambda: _folded(hosts.text(label).tolist()))
        value = _closest(wanted, known)
        return value and f" (no host has that, but there is {value})"

    return hosts.memo(("hint", label, wanted), find)


def _folded(names: Iterable[str]) -> dict[str, str]:
    return {name.casefold(): name for name in names}


def _closest(names: Iterable[str], known: dict[str, str]) -> str:
    for name in map(str.casefold, names):
        if name in known:
            return known[name]
        if len(known) <= _MOST_COMPARED and (
            close := difflib.get_close_matches(name, known, 1, 0.75)
        ):
            return known[close[0]]
    return ""
