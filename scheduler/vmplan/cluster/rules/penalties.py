"""How broken rules weigh against each other. Whatever compares hosts by soft rules asks here.

A check's degree on a host is what the VM would add there to the cluster's total, so a move that
lowers the VM's penalty lowers the total by as much. That is why repairs come to an end.
"""

from collections.abc import Iterable

import numpy as np

from vmplan.cluster.columns import Columns, Floats
from vmplan.cluster.rules.rule import Check

_HARD = 2.0**28
"""More than soft rules add up to. The weights are powers of two, so that sums are exact."""
_PREFERENCE = 2.0**-20
"""So little that preferences never add up to one degree of a soft rule."""


def penalties(checks: Iterable[Check], hosts: Columns) -> Floats:
    """For each host, how badly a VM would break some rules there. Lower is better."""
    total = np.zeros(len(hosts.ids))
    for check in checks:
        degree = ~check.allows if check.degree is None else check.degree
        total += degree * _weight(check)
    return total


def _weight(check: Check) -> float:
    if check.hard:
        return _HARD
    return _PREFERENCE if check.rule.is_preference else 1
