"""A VM's ranked hosts. They steer where it goes, and it breaks no rule by running elsewhere."""

from collections.abc import Iterator

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Blame, Check, Context, EasedBy, Moment, Rule
from vmplan.values import some


class PreferredHosts(Rule):
    """Its degree on a host is the number of listed hosts that come before that one."""

    kind = "prefers"
    only_with = ("vm.prefers",)
    eased_by = EasedBy.DESCRIPTION
    is_preference = True

    def applies(self, context: Context, record: VMRecord) -> bool:
        return bool(record.vm.prefers)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        hosts, ranked = context.hosts, tuple(record.vm.prefers)
        degree = np.full(len(hosts.ids), float(len(ranked)))
        for position, host in enumerate(ranked):
            if host in hosts.rows:
                degree[hosts.rows[host]] = position

        def blame(row: int) -> Blame:
            first, better = ranked[0], ranked[: int(degree[row])]
            text = f"{hosts.ids[row]} is not its first choice: it prefers {some(better)}"
            if first not in hosts.rows:
                text += f"; {first} is not a known host"
            elif why := hosts.statuses[hosts.rows[first]].unschedulable:
                text += f"; {first} is {why}"
            return Blame(text)

        yield self.check(degree == 0, blame, hard=False, degree=degree)
