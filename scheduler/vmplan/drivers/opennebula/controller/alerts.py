"""The texts of the alerts that a poll of oned can raise. Each is empty if nothing is wrong."""

from collections.abc import Collection, Iterable, Mapping

from vmplan import values
from vmplan.drivers.opennebula.controller.outcome import Observation
from vmplan.drivers.opennebula.model.records import OneHost


def held_up(problems: Mapping[int, str]) -> str:
    if not problems:
        return ""
    first, *others = sorted(problems)
    also = f" (also held up: {values.some(map(str, others))})" if others else ""
    return f"VM {first}: {problems[first]}{also}"


def unknown_vms(observations: Iterable[Observation]) -> str:
    """The alert for UNKNOWN VMs that nobody has flagged `resched` yet."""
    vms = [each.vm for each in observations if each.unreachable and not each.vm.resched]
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
    noun = f"{kind}s" if len(ids) > 1 else kind
    return f"{noun} {values.some(map(str, sorted(ids)))}"
