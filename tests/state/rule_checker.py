"""The hard rules, read as naively as can be. It shares no code with the planners.

`present` gives each VM's hosts, which are two in mid-migration; `final` gives the one where the
open actions leave it.
"""

from fnmatch import fnmatchcase

REQUIREMENTS = {
    'RACK != "r0"': lambda host: host.labels.get("rack") not in (None, "r0"),
    "MAX_MEM > 5000": lambda host: host.resources["memory"] * 1024 > 5000,
}


def hard(vm, field):
    return () if field in vm.soft else getattr(vm, field) or ()


def place(host, group):
    return host.id if group.by is None else host.labels.get(group.by)


def names(patterns, other):
    return any(fnmatchcase(other.id, pattern) for pattern in patterns)


def membership(vm, group):
    return next((mine for mine in vm.groups if mine.name == group.name), None)


def unsuited(vm, host):
    """The rules about hosts that a VM would break there."""
    labels = dict(hard(vm, "requires"))
    broken = {
        "cluster": vm.cluster not in (None, host.cluster),
        "pin": hard(vm, "pin") and vm.pin != host.id,
        "hosts": hard(vm, "hosts") and host.id not in vm.hosts,
        "requires": any(host.labels.get(key) not in labels[key] for key in labels),
        "requirement": hard(vm, "requirement") and not REQUIREMENTS[vm.requirement](host),
        "label": any(group.hard and place(host, group) is None for group in vm.groups),
    }
    return [rule for rule in broken if broken[rule]]


def rivals(vm, host, vms, hosts, present):
    """The VMs and the groups that keep a VM off a host."""
    others = [(vms[name], hosts[at]) for name in present if name != vm.id for at in present[name]]
    found = [
        other.id
        for other, at in others
        for a, b in ((vm, other), (other, vm))
        if at.id == host.id and names([*hard(a, "conflicts"), *a.replaces], b)
    ]
    for group in (g for g in vm.groups if g.hard and g.keep == "apart"):
        near = {
            other.id
            for other, at in others
            if (theirs := membership(other, group))
            and place(at, group) == place(host, group)
            and (group.domain is None or theirs.domain != group.domain)
        }
        found += [group.name] * (len(near) >= group.limit)
    return found


def ties(vms):
    """Each pair that must stay together, with its group, or with None if one follows the other."""
    for vm in vms.values():
        yield from ((vm.id, leader, None) for leader in hard(vm, "beside"))
        for group in (g for g in vm.groups if g.hard and g.keep == "together"):
            mates = [o.id for o in vms.values() if o.id != vm.id and membership(o, group)]
            yield from ((vm.id, mate, group) for mate in mates)


def united(vms, hosts, final):
    """The ties that hold."""

    def spot(name, group):
        return place(hosts[final[name]], group) if group else final[name]

    return {
        (a, b, group)
        for a, b, group in ties(vms)
        if a in final and b in final and spot(a, group) and spot(a, group) == spot(b, group)
    }


def lonely(vm, vms, hosts, final):
    """The leaders that a VM is not beside, and the groups of which it is with no member."""
    held = united(vms, hosts, final)
    found = [leader for leader in hard(vm, "beside") if (vm.id, leader, None) not in held]
    for group in (g for g in vm.groups if g.hard and g.keep == "together"):
        mates = [b for a, b, g in ties(vms) if (a, g) == (vm.id, group) and b in final]
        mates = [mate for mate in mates if place(hosts[final[mate]], group)]
        if mates and not any((vm.id, mate, group) in held for mate in mates):
            found.append(group.name)
    return found
