"""Another host for an unsent deploy whose own is stuck on a slow action, or keeps failing."""

from collections.abc import Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import NOWHERE
from vmplan.cluster.rules.ruleset import allowed
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Choice
from vmplan.planners.scorer import HostScorer


def relocations(scorer: HostScorer) -> Iterator[Choice]:
    """From a stuck host a deploy moves only to where it starts at once, so it moves once."""
    snapshot, hosts = scorer.snapshot, scorer.snapshot.hosts
    hopeless = set()
    for action in sorted(snapshot.stuck_deploys, key=lambda action: (-action.priority, action.id)):
        record, old = snapshot.vms[action.vm], hosts.rows[action.host]
        failing = scorer.sound is not None and not scorer.sound[old]
        kind = record.shape, record.cluster, failing
        if kind in hopeless or not (failing or snapshot.spare[action.cluster] >= 1):
            continue
        with snapshot.reservations_held(record.vm.priority), snapshot.trial() as keep:
            mask = hosts.fits(record.shape) & hosts.schedulable
            if scorer.sound is not None:
                mask &= scorer.sound
            if not failing:
                mask &= snapshot.queue < 1
            if not mask.any():
                hopeless.add(kind)
                continue
            if record.vm.image is not None and not failing and _awaits_image(scorer, record):
                mask &= snapshot.warm(record.vm.image)
            checks = list(snapshot.checks(record))
            # A free slot is no reason to break a soft rule that holds.
            for check in () if failing else checks:
                mask = mask & check.allows if check.allows[old] else mask
            if not (mask := allowed(checks, mask)).any():
                continue
            try:
                row = scorer.best(record, mask, checks)
            except Veto:
                continue
            if action.vm in snapshot.affinity.terms:
                snapshot.reroute(action.vm, NOWHERE)
            snapshot.arrive(record, row)
            snapshot.spare[action.cluster] -= 1
            keep()
        yield Choice(record, hosts.ids[row], instead_of=action.id)


def _awaits_image(scorer: HostScorer, record: VMRecord) -> bool:
    """Whether its host has its image or is fetching it, so that a cold host would be slower."""
    snapshot, image, host = scorer.snapshot, record.vm.image or "", record.host or ""
    fetching = (snapshot.vms[action.vm].vm.image for action in snapshot.stuck.get(host, ()))
    return bool(snapshot.warm(image)[snapshot.hosts.rows[host]]) or image in fetching
