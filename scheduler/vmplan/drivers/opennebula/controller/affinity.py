"""Makes sure that affined VMs leave a host together or not at all.

The controller plans their migrations as one move group, before oned has listed candidates for any
of them. So the first VM to move fetches the candidates of its companions: the members of its
affinity group that share its host.
"""

from collections.abc import Sequence

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.controller import queries
from vmplan.drivers.opennebula.controller.candidate_cache import CandidateCache
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import Observation
from vmplan.drivers.opennebula.controller.rpc import Oned
from vmplan.drivers.opennebula.model.vm_groups import memberships
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation


def affined_group(action: Action) -> Group | None:
    """The VM's affinity group, if the action migrates a VM that has one."""
    if action.operation is not Operation.MIGRATE or action.spec is None:
        return None
    return next((group for group in action.spec.groups if group.keep == "together"), None)


async def find_companions(oned: Oned, action: Action) -> list[Observation]:
    """The VMs that must follow the action's VM. Empty if a member is already on the target."""
    if (together := affined_group(action)) is None:
        return []
    members = memberships((await queries.read_groups(oned)).values())
    others = [vm for vm in members if members[vm].together == together and str(vm) != action.vm]
    placed = [each for each in (await queries.read_vms(oned, others)).values() if each.vm.resident]
    if any(str(observed.vm.host) == action.host for observed in placed):
        return []
    return [observed for observed in placed if str(observed.vm.host) == action.source]


def check_target(
    target: str, group: Sequence[Offer], offers: Offers, cache: CandidateCache
) -> None:
    """Raise `ActionFailed` unless the target suits the whole group. `group[0]` moves first."""
    common = offers.for_all(group)
    if target in common:
        return
    first, *others = (offer.demand.vm for offer in group)
    for offer in group[1:]:
        cache.put(offer.demand.vm, offer.hosts)
    names = values.some(str(vm.id) for vm in others)
    why = f"it moves with its affined {'VMs' if len(others) > 1 else 'VM'} {names}, and "
    if common:
        why += f"together they can go only to {values.some(common)}"
        cache.put(first, common, why)
    else:
        why += "no host is both allowed by oned and able to take them all"
        cache.put_none(first, why)
    raise ActionFailed(why, blame="nobody")
