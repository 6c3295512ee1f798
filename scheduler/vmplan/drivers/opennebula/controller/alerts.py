"""The words of the alerts that a look at oned raises. Each is empty if all is well."""

from collections.abc import Collection, Iterable, Mapping

from vmplan import values
from vmplan.drivers.opennebula.controller.outcome import Sighting
from vmplan.drivers.opennebula.model.records import OneHost


def held_up(troubles: Mapping[int, str]) -> str:
    if not troubles:
        return ""
    first, *others = sorted(troubles)
    also = f" (also held up: {values.some(map(str, others))})" * bool(others)
    return f"VM {first}: {troubles[first]}{also}"


def silent_vms(sightings: Iterable[Sighting]) -> str:
    """The UNKNOWN VMs that nobody has flagged yet."""
    vms = [seen.vm for seen in sightings if seen.silent and not seen.vm.resched]
    if not vms:
        return ""
    hosts = _listed("host", {vm.host for vm in vms if vm.host is not None})
    return (
        f"oned has lost touch with {_listed('VM', [vm.id for vm in vms])} on {hosts}. "
        "Bring the host back, or make sure that it is powered off and then run `onevm resched` "
        "on each VM. That boots it elsewhere, so on a host that is still up it would run twice"
    )


def healthy_again(hosts: Mapping[int, OneHost], decommissioned: Collection[int]) -> str:
    found = [host for host in decommissioned if host in hosts and hosts[host].usable]
    if not found:
        return ""
    return (
        f"decommissioned here, but healthy in oned: {_listed('host', found)}. "
        f"`vmplan add-hosts {min(found)}` readmits it; `onehost disable {min(found)}` keeps it out"
    )


def _listed(kind: str, ids: Collection[int]) -> str:
    return f"{kind}{'s' * (len(ids) > 1)} {values.some(map(str, sorted(ids)))}"
