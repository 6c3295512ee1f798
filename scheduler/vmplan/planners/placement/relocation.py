"""Another host for an unsent deploy whose own host is stuck on a slow action, or keeps failing."""

from collections.abc import Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import NOWHERE
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Proposal, deploy
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot


def relocations(scorer: HostScorer) -> Iterator[Proposal]:
    """From a stuck host a deploy moves only to where it can start at once, so it moves once."""
    snapshot, hosts = scorer.snapshot, scorer.snapshot.hosts
    no_room = set()
    for action in sorted(snapshot.work.stuck_deploys, key=lambda a: (-a.priority, a.id)):
        record, old = snapshot.vms[action.vm], hosts.rows[action.host]
        failing = scorer.healthy is not None and not scorer.healthy[old]
        kind = record.shape, record.cluster, failing
        if kind in no_room or not (failing or snapshot.free_slots[action.cluster] >= 1):
            continue
        with snapshot.reservations_held(record.vm.priority):
            mask = hosts.fits(record.shape) & hosts.schedulable
            if scorer.healthy is not None:
                mask &= scorer.healthy
            if not failing:
                mask &= snapshot.slot_pressure < 1
            if not mask.any():
                no_room.add(kind)
                continue
            checks = scorer.feasibility.checks(record)
            if not failing:
                if record.vm.image is not None and _awaits_image(snapshot, record):
                    mask &= snapshot.warm(record.vm.image)
                # A free slot is no reason to break a soft rule that holds.
                for check in checks:
                    if check.allows[old]:
                        mask &= check.allows
            try:
                if not (mask := scorer.feasibility.feasible(record, mask, checks)).any():
                    continue
                row = scorer.best(record, mask, checks)
            except Veto:
                continue
            if action.vm in snapshot.affinity.terms:
                snapshot.reroute(action.vm, NOWHERE)
            snapshot.arrive(record, row)
            snapshot.free_slots[action.cluster] -= 1
        yield deploy(record, hosts.ids[row])._replace(supersedes=action.id)


def _awaits_image(snapshot: Snapshot, record: VMRecord) -> bool:
    """Whether a VM's host has its image or is fetching it, so that a cold host would be slower."""
    image, host = record.vm.image or "", record.host or ""
    holders = snapshot.work.stuck_hosts.get(host, ())
    fetching = (snapshot.vms[action.vm].vm.image for action in holders)
    return bool(snapshot.warm(image)[snapshot.hosts.rows[host]]) or image in fetching
