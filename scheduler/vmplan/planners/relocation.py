"""Another host for an unsent deploy whose own is stuck on a slow action, or keeps failing."""

from collections.abc import Iterator

from vmplan.cluster.census import NOWHERE
from vmplan.cluster.record import VMRecord
from vmplan.planners.choice import Choice
from vmplan.planners.chooser import Chooser, allowed
from vmplan.planners.policy import Veto


def relocations(chooser: Chooser) -> Iterator[Choice]:
    """From a stuck host a deploy moves only to where it starts at once, so it moves once."""
    view, hosts = chooser.view, chooser.view.hosts
    hopeless = set()
    for action in sorted(view.restless, key=lambda action: (-action.priority, action.id)):
        record, old = view.vms[action.vm], hosts.rows[action.host]
        failing = chooser.sound is not None and not chooser.sound[old]
        kind = record.shape, record.cluster, failing
        if kind in hopeless or not (failing or view.spare[action.cluster] >= 1):
            continue
        with view.reservations_held(record.vm.priority), view.trial() as keep:
            mask = hosts.fits(record.shape) & hosts.open
            if chooser.sound is not None:
                mask &= chooser.sound
            if not failing:
                mask &= view.queue < 1
            if not mask.any():
                hopeless.add(kind)
                continue
            if record.vm.image is not None and not failing and _awaits_image(chooser, record):
                mask &= view.warm(record.vm.image)
            checks = list(view.checks(record))
            # A free slot is no reason to break a soft rule that holds.
            for check in () if failing else checks:
                mask = mask & check.allows if check.allows[old] else mask
            if not (mask := allowed(checks, mask)).any():
                continue
            try:
                row = chooser.best(record, mask, checks)
            except Veto:
                continue
            if action.vm in view.census.tags:
                view.reroute(action.vm, NOWHERE)
            view.arrive(record, row)
            view.spare[action.cluster] -= 1
            keep()
        yield Choice(record, hosts.ids[row], instead_of=action.id)


def _awaits_image(chooser: Chooser, record: VMRecord) -> bool:
    """Whether its host has its image or is fetching it, so that a cold host would be slower."""
    view, image, host = chooser.view, record.vm.image or "", record.host or ""
    fetching = (view.vms[action.vm].vm.image for action in view.stuck.get(host, ()))
    return bool(view.warm(image)[view.hosts.rows[host]]) or image in fetching
