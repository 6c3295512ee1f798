"""A few VMs, and a model of where they really are. It shares no arithmetic with the accounts."""

from collections import Counter

import attrs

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


def milli(resources):
    return +Counter({name: round(amount * 1000) for name, amount in resources.items()})


def capacity(host):
    ratios = host.overcommit
    return Counter({r: round(n * ratios.get(r, 1) * 1000) for r, n in host.resources.items()})


class Fleet:
    """What is really there. An action with no result yet may have taken effect."""

    def __init__(self):
        self.hosts, self.homes, self.flying = {}, {}, {}
        self.vms = dict(VMS)
        """Each VM as it is described at present."""
        self.resized = set()
        self.found = {}
        """The real amounts of the VMs that have facts."""
        self.new_sizes = {}
        """What each resize asks for, by its ID."""
        self.holds, self.lost, self.off = {}, set(), set()

    def size(self, name):
        return self.vms[name].resources | self.found.get(name, {})

    def total(self, names):
        """The VMs' resources together, in thousandths."""
        return sum((milli(self.size(name)) for name in names), Counter())

    def growth(self, actions, host):
        """What the resizes among some actions add to a host."""
        resizes = [a for a in actions if a.operation is Operation.RESIZE and a.host == host]
        return sum((milli(self.new_sizes[a.id]) - self.total([a.vm]) for a in resizes), Counter())

    def set_size(self, name, resources):
        self.vms[name] = attrs.evolve(self.vms[name], resources=resources)
        self.resized.add(name)
        if name in self.found:
            self.found[name] = {}

    def boot(self, name, host):
        self.homes[name] = host
        self.off.discard(name)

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

    def fits(self, more, host):
        used = self.total(self.on(host)) + self.growth(self.flying.values(), host)
        return not (used + more - capacity(self.hosts[host])) & more

    def send(self, action, open_actions):
        if action.operation is not Operation.PREFETCH:
            assert action.vm not in {other.vm for other in self.flying.values()}
            home = None if action.operation is Operation.DEPLOY else action.source or action.host
            assert self.homes.get(action.vm) == home, f"{action} does not suit where its VM is"
        assert "fenced" not in (self.holds.get(action.host), self.holds.get(action.source))
        assert self.lost.isdisjoint((action.host, action.source)), f"{action} is out of reach"
        if action.operation in ("poweroff", "reboot", "resume"):
            assert (action.vm in self.off) == (action.operation == "resume"), action
        assert self.fits(self.growth([action], action.host), action.host), f"{action} overfills"
        if action.operation in ARRIVALS:
            assert self.fits(self.total([action.vm]), action.host), f"{action} overfills"
            assert not self.objections(action.vm, action.host, self.final(open_actions)), action
        self.flying[action.id] = action

    def end(self, action, done):
        del self.flying[action.id]
        match action.operation if done else None:
            case "terminate":
                del self.homes[action.vm]
            case "deploy" | "resume":
                self.boot(action.vm, action.host)
            case "migrate":
                self.homes[action.vm] = action.host
            case "poweroff":
                self.off.add(action.vm)
            case "resize":
                self.set_size(action.vm, self.new_sizes[action.id])
