"""The list of all rules, and the one way to ask them.

Placement, drains, rebalancing, admission, the check before sending and `explain` all go through
`RuleSet`. Their shortcuts for VMs without rules come from each rule's own `applies`.
"""

from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.rules import affinity, anti_affinity, arrival_rules, host_rules, preferred_hosts
from vmplan.cluster.rules.rule import Blame, Check, Context, EasedBy, Moment, Rule
from vmplan.cluster.vm import VM

_BASIC = host_rules.InCluster, arrival_rules.InLastCluster, arrival_rules.Schedulable


class Registry:
    """The rules in order, and the subsets of them that `RuleSet`'s shortcuts ask."""

    def __init__(self, *rules: Rule) -> None:
        self.all = rules
        self.for_residents = tuple(rule for rule in rules if rule.binds_residents)
        self.beyond_basic = tuple(rule for rule in rules if not isinstance(rule, _BASIC))
        self.always_asked = tuple(rule for rule in rules if rule.only_with is None)
        self.always_asked_beyond_basic = tuple(r for r in self.beyond_basic if r.only_with is None)
        names = {name: None for rule in rules for name in rule.only_with or ()}
        # Two getters without dotted names are much faster than one with them.
        self.vm_fields = attrgetter(*(name[3:] for name in names if name.startswith("vm.")))
        self.record_fields = attrgetter(*(name for name in names if not name.startswith("vm.")))
        default = VMRecord(VM("any", {"cpu": 1}), (), VMState.WAITING, "", 0, 0)
        self.vm_defaults = self.vm_fields(default.vm)
        self.record_defaults = self.record_fields(default)


RULES = Registry(
    host_rules.InCluster(),
    host_rules.Pinned(),
    host_rules.ListedHosts(),
    host_rules.RequiredLabels(),
    host_rules.RequiredExpression(),
    arrival_rules.InLastCluster(),
    arrival_rules.NoSecondCopy(),
    arrival_rules.Immovable(),
    arrival_rules.BackendHosts(),
    arrival_rules.Schedulable(),
    affinity.Beside(),
    affinity.KeepTogether(),
    anti_affinity.Conflicts(),
    anti_affinity.KeepApart(),
    anti_affinity.Replaced(),
    anti_affinity.Replaces(),
    preferred_hosts.PreferredHosts(),
)
"""`explain` counts each host under the first rule that it fails, so host rules come first."""

RIVALRIES = frozenset(rule.kind for rule in RULES.all if rule.eased_by is EasedBy.DEPARTURE)
"""The kinds of rule that a rival's departure satisfies."""


class RuleSet(Context):
    """All the rules, asked of the live cluster or of a planner's snapshot."""

    def plain(self, record: VMRecord) -> bool:
        """Whether a VM may go to any schedulable host of its cluster that has room.

        Plain VMs of one size and cluster are interchangeable, which saves planners much work.
        """
        rules = (
            RULES.always_asked_beyond_basic
            if self._declares_nothing(record)
            else RULES.beyond_basic
        )
        for rule in rules:  # noqa: SIM110 - `any` takes twice as long
            if rule.applies(self, record):
                return False
        return True

    def rule_key(self, record: VMRecord) -> Hashable:
        """Equal for VMs without a host that the rules treat alike."""
        if any(rule.applies(self, record) for rule in RULES.always_asked_beyond_basic):
            return record.vm.id
        terms = frozenset(self.affinity.terms.get(record.vm.id, ()))
        fields = RULES.vm_fields(record.vm), RULES.record_fields(record)
        return repr(fields), record.cluster, tuple(record.vm.soft), terms

    def only_by_host(self, record: VMRecord) -> bool:
        """Whether a VM's hard rules allow the same hosts wherever other VMs are."""
        if record.vm.id in self.affinity.terms:
            return False
        return all(c.eased_by is EasedBy.DESCRIPTION for c in self.checks(record) if c.hard)

    def may_breach(self, record: VMRecord) -> bool:
        """Whether any rule could object to a VM on the host where it is."""
        for rule in RULES.always_asked if self._declares_nothing(record) else RULES.for_residents:
            if rule.binds_residents and rule.applies(self, record):
                return True
        return False

    def checks(self, record: VMRecord, moment: Moment = Moment.PLAN) -> Iterator[Check]:
        for rule in RULES.for_residents if moment is Moment.STAY else RULES.all:
            if rule.applies(self, record):
                yield from rule.checks(self, record, moment)

    def unmet(self, record: VMRecord, host: str, moment: Moment) -> Iterator[tuple[Check, Blame]]:
        """The rules and preferences that a host does not satisfy for a VM."""
        row = self.hosts.rows[host]
        for check in self.checks(record, moment):
            if not check.allows[row]:
                yield check, check.blame(row)

    def broken(self, record: VMRecord, host: str, moment: Moment) -> Iterator[tuple[Check, Blame]]:
        """The rules, hard or soft, that a VM breaks on a host."""
        unmet = self.unmet(record, host, moment)
        return ((check, blame) for check, blame in unmet if not check.rule.is_preference)

    def forbids(self, record: VMRecord, host: str, moment: Moment) -> tuple[Check, Blame] | None:
        """The first hard rule that keeps a VM off a host."""
        row = self.hosts.rows[host]
        for check in self.checks(record, moment):
            if check.hard and not check.allows[row]:
                return check, check.blame(row)
        return None

    def _declares_nothing(self, record: VMRecord) -> bool:
        """Whether a VM has no affinity terms, and none of the fields that rules are `only_with`."""
        vm = record.vm
        return (
            vm.id not in self.affinity.terms
            and RULES.vm_fields(vm) == RULES.vm_defaults
            and RULES.record_fields(record) == RULES.record_defaults
        )


def allowed(checks: Iterable[Check], mask: Mask) -> Mask:
    """The hosts of `mask` that every hard check allows."""
    for check in checks:
        if check.hard:
            mask = mask & check.allows
    return mask
