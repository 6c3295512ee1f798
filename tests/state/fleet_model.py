"""A few VMs, and a model of where they really are. It shares no arithmetic with the books."""

from collections import Counter

from tests.state import rule_checker
from vmplan import VM, Operation

RESOURCES = ["cpu", "memory"]
ARRIVALS = Operation.DEPLOY, Operation.MIGRATE
SIZES = [{"memory": 4}, {"cpu": 0.1, "memory": 2}, {"cpu": 0.7, "memory": 4}, {"cpu": 0.3}]
IMAGES = ["debian", "alpine", "fedora"]
VMS = {
    f"v{i}": VM(
        f"v{i}",
        SIZES[i % 4],
        priority=i % 3,
        cluster="default" if i % 2 else None,
        image=IMAGES[i // 3] if i < 9 else None,
    )
    for i in range(10)
}


def total(names):
    """The VMs' resources together, in thousandths."""
    sizes = [VMS[name].resources for name in names]
    return +Counter({r: sum(round(size.get(r, 0) * 1000) for size in sizes) for r in RESOURCES})


def capacity(host):
    ratios = host.overcommit
    return Counter({r: round(n * ratios.get(r, 1) * 1000) for r, n in host.resources.items()})


class Fleet:
    """What is really there. An action with no result yet may have taken effect."""

    def __init__(self):
        self.hosts, self.homes, self.flying = {}, {}, {}
        self.vms = dict(VMS)
        """Each VM with the rules that it has now. Its size never changes."""
        self.holds, self.lost = {}, set()

    def on(self, host):
        names = [name for name, home in self.homes.items() if home == host]
        return names + [
            a.vm for a in self.flying.values() if a.operation in ARRIVALS and a.host == host
        ]

    def present(self):
        return {name: [h for h in self.hosts if name in self.on(h)] for name in self.vms}

    def final(self, actions):
        """Where some open actions leave the VMs."""
        arrivals = sorted((a for a in actions if a.operation in ARRIVALS), key=lambda a: a.id)
        return self.homes | {action.vm: action.host for action in arrivals}

    def objections(self, name, host, final):
        """The hard rules that a VM breaks by going to a host."""
        vm, world = self.vms[name], (self.vms, self.hosts)
        after = final | {name: host}
        before = rule_checker.united(*world, self.homes) if name in self.homes else set()
        parted = before - rule_checker.united(*world, after)
        return [
            *["closed"] * (host in self.holds or host in self.lost),
            *rule_checker.unsuited(vm, self.hosts[host]),
            *rule_checker.rivals(vm, self.hosts[host], *world, self.present()),
            *rule_checker.lonely(vm, *world, after),
            # Only those who stay are left behind: the others were judged when they set out.
            *(f"leaves {a}" for a, b, _ in parted if b == name and after[a] == self.homes[a]),
        ]

    def fits(self, name, host):
        return not (total([*self.on(host), name]) - capacity(self.hosts[host])) & total([name])

    def send(self, action, open_actions):
        if action.operation is not Operation.PREFETCH:
            assert action.vm not in {other.vm for other in self.flying.values()}
            home = None if action.operation is Operation.DEPLOY else action.source or action.host
            assert self.homes.get(action.vm) == home, f"{action} does not suit where its VM is"
        assert "fenced" not in (self.holds.get(action.host), self.holds.get(action.source))
        assert self.lost.isdisjoint((action.host, action.source)), f"{action} is out of reach"
        if action.operation in ARRIVALS:
            assert self.fits(action.vm, action.host), f"{action} overfills its host"
            assert not self.objections(action.vm, action.host, self.final(open_actions)), action
        self.flying[action.id] = action

    def end(self, action, done):
        del self.flying[action.id]
        if done and action.operation is Operation.TERMINATE:
            del self.homes[action.vm]
        elif done and action.vm:
            self.homes[action.vm] = action.host
