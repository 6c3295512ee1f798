"""Each host's N+1 verdict for the status, worked out a limited effort at a time.

A verdict is kept from one snapshot to the next, unless something that its search has read has
changed. So it is that of a fresh search, whatever was asked before. A host whose search is still
to be made is *unchecked*, and keeps its last verdict meanwhile.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Set
from operator import attrgetter
from typing import NamedTuple

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.planners.losses.changes import Difference, SearchInputs
from vmplan.planners.losses.rehoming import Rehoming, RestartPlacement
from vmplan.planners.losses.roster import HostedVM, Kinds
from vmplan.planners.snapshot import Snapshot

_EFFORT_PER_VM = 10
_EFFORT_PER_KIND = 40
"""What it costs to sort a VM into its kind, and to make a new kind, in the searches' own unit."""

_Validity = tuple[int, int, int, float, tuple[str, ...]]
"""What a verdict rests on: the hosts for its hard VMs, and how many of them may still lose room;
the same for its easy VMs; and the subjects of its VMs' affinity rules. With a negative number for
the hard VMs, their hosts must not change at all.

It is a plain tuple, because the garbage collector skips those.
"""


class Verdicts(NamedTuple):
    """What is known of one snapshot, by host. Nothing in it is changed afterwards."""

    unprotected: Mapping[str, RestartPlacement] = {}
    """What the loss of each unprotected host would do."""
    unchecked: Set[str] = frozenset()
    validity: Mapping[str, _Validity] = {}
    """For each host that has been searched, and is not unchecked."""
    inputs: SearchInputs | None = None


class Survey:
    """The searches that one snapshot needs. It may be used on any thread, one at a time."""

    def __init__(self, snapshot: Snapshot, doubtful: Mask, earlier: Verdicts) -> None:
        """`doubtful` are the hosts that the quick test has not cleared."""
        self._snapshot = snapshot
        self._inputs = SearchInputs.of(snapshot)
        self._kinds, self._rehoming = Kinds(), Rehoming(snapshot)
        self._sorted_vms = 0
        self._shared: dict[int, int] = {}
        """Many verdicts rest on the same hosts, and then share one integer."""
        hosts = snapshot.hosts.ids_of(doubtful)
        difference = earlier.validity and earlier.inputs and self._inputs.since(earlier.inputs)
        self._validity = _still_valid(earlier.validity, hosts, difference) if difference else {}
        self._unprotected = {h: earlier.unprotected[h] for h in hosts if h in earlier.unprotected}
        self._unchecked = [host for host in reversed(hosts) if host not in self._validity]

    @property
    def done(self) -> bool:
        return not self._unchecked

    def least_effort(self) -> int:
        """What the remaining searches take if none is hard."""
        hosts = self._snapshot.hosts
        return _EFFORT_PER_VM * int(hosts.vms[hosts.only(self._unchecked)].sum())

    def advance(self, effort: float = math.inf) -> None:
        """Search one host after another, until all are checked or the effort is spent."""
        stop = self._spent() + effort
        while self._unchecked and self._spent() < stop:
            host = self._unchecked[-1]
            self._search(host, self._records.pop(host))
            del self._unchecked[-1]

    def verdicts(self) -> Verdicts:
        """Call it last: the survey must not advance afterwards."""
        return Verdicts(self._unprotected, set(self._unchecked), self._validity, self._inputs)

    def _spent(self) -> int:
        sorting = _EFFORT_PER_VM * self._sorted_vms + _EFFORT_PER_KIND * len(self._kinds)
        return sorting + self._rehoming.spent

    @functools.cached_property
    def _records(self) -> dict[str | None, list[VMRecord]]:
        """The VMs that count on each unchecked host."""
        found: dict[str | None, list[VMRecord]] = {host: [] for host in self._unchecked}
        records = self._snapshot.vms.values()
        wanted = map(found.__contains__, map(attrgetter("host"), records))
        for record in itertools.compress(records, wanted):
            found[record.host].append(record)
        for vm, host in sorted(self._inputs.in_transit):
            if host in found and (record := self._snapshot.vms[vm]).host != host:
                found[host].append(record)
        return found

    def _search(self, host: str, records: list[VMRecord]) -> None:
        snapshot, row = self._snapshot, self._snapshot.hosts.rows[host]
        guests = []
        for record in records:
            resuming = record.host == host and record.vm.id in snapshot.busy
            kind = self._kinds.on_host(snapshot, record, row, resuming=resuming)
            guests.append(HostedVM(record, kind))
        self._sorted_vms += len(guests)
        placement, for_easy = self._rehoming.find(guests, row), 0
        for _, kind in placement.easy:
            for_easy |= kind.row_bits
        for_hard = self._shared.setdefault(placement.depends_on, placement.depends_on)
        for_easy = self._shared.setdefault(for_easy, for_easy)
        subjects = self._subjects(records)
        self._validity[host] = for_hard, placement.hard_slack, for_easy, placement.slack, subjects
        if placement.found and not placement.stranded:
            self._unprotected.pop(host, None)
        else:
            self._unprotected[host] = placement._replace(easy=(), depends_on=0)

    def _subjects(self, records: Iterable[VMRecord]) -> tuple[str, ...]:
        """What some VMs' affinity rules are about. A leader's leaders count, for a ring's sake."""
        vms, terms = self._snapshot.vms, self._snapshot.affinity.terms
        ruled = [record.vm.id for record in records if record.vm.id in terms]
        found, followed = {term[1] for vm in ruled for term in terms[vm]}, set[str]()
        while ruled:
            followed.add(vm := ruled.pop())
            if vm in vms:
                ruled += (leader for leader in vms[vm].vm.beside if leader not in followed)
        return tuple(found | followed)


def _still_valid(
    validity: Mapping[str, _Validity], hosts: Iterable[str], difference: Difference
) -> dict[str, _Validity]:
    """Of some hosts' verdicts, those that a difference does not affect."""
    guests, changed_subjects, touched, shrunk = difference
    kept = {}
    for host in hosts:
        if host in validity and host not in guests:
            for_hard, hard_slack, for_easy, slack, subjects = validity[host]
            hard_slack -= (for_hard & shrunk).bit_count()
            slack -= (for_easy & shrunk).bit_count()
            has_room = slack >= 0 and (hard_slack >= 0 or not for_hard & touched)
            if has_room and changed_subjects.isdisjoint(subjects):
                kept[host] = for_hard, hard_slack, for_easy, slack, subjects
    return kept
