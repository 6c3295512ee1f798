"""Affined VMs leave a host all together or not at all.

The controller plans their moves as one convoy, but before oned has listed hosts for any of them.
So the first to go asks for the lists of all its companions, the members that share its host.
"""

from collections.abc import Sequence

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.controller import survey
from vmplan.drivers.opennebula.controller.lessons import Lessons
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import Sighting
from vmplan.drivers.opennebula.controller.rpc import Oned
from vmplan.drivers.opennebula.model.vm_groups import memberships
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation


def affined_group(action: Action) -> Group | None:
    """The group that keeps together, if the action migrates a member of one."""
    if action.operation is not Operation.MIGRATE or action.spec is None:
        return None
    return next((group for group in action.spec.groups if group.keep == "together"), None)


async def companions(oned: Oned, action: Action) -> list[Sighting]:
    """The VMs that must follow. None if a member is on the target, since this one then follows."""
    if (group := affined_group(action)) is None:
        return []
    members = memberships((await survey.read_groups(oned)).values())
    others = [vm for vm, one in members.items() if one.together == group and str(vm) != action.vm]
    placed = [s for s in (await survey.read_vms(oned, others)).seen.values() if s.vm.resident]
    if any(str(seen.vm.host) == action.host for seen in placed):
        return []
    return [seen for seen in placed if str(seen.vm.host) == action.source]


def check_target(target: str, party: Sequence[Offer], offers: Offers, lessons: Lessons) -> None:
    """Raise `ActionFailed` unless the target suits all. The first is the VM that is to go now."""
    common = offers.for_all(party)
    if target in common:
        return
    first, *others = (offer.demand.vm for offer in party)
    for offer in party[1:]:
        lessons.listed(offer.demand.vm, offer.hosts)
    names = values.some(str(vm.id) for vm in others)
    why = f"it moves with its affined VM{'s' * (len(others) > 1)} {names}, and "
    if common:
        why += f"together they can go only to {values.some(common)}"
        lessons.listed(first, common, why)
    else:
        why += "no host is both allowed by oned and able to take them all"
        lessons.unlisted(first, why)
    raise ActionFailed(why, blame="nobody")
