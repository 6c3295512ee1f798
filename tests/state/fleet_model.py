"""A few VMs, and a model of where they really are. It shares no arithmetic with the books."""

from collections import Counter

from vmplan import VM, Operation

RESOURCES = ["cpu", "memory"]
ARRIVALS = Operation.DEPLOY, Operation.MIGRATE
SIZES = [{"memory": 4}, {"cpu": 0.1, "memory": 2}, {"cpu": 0.7, "memory": 4}, {"cpu": 0.3}]
VMS = {
    f"v{i}": VM(f"v{i}", SIZES[i % 4], priority=i % 3, cluster="default" if i % 2 else None)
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

    def on(self, host):
        names = [name for name, home in self.homes.items() if home == host]
        return names + [
            a.vm for a in self.flying.values() if a.operation in ARRIVALS and a.host == host
        ]

    def send(self, action):
        assert action.vm not in {other.vm for other in self.flying.values()}
        home = None if action.operation is Operation.DEPLOY else action.source or action.host
        assert self.homes.get(action.vm) == home, f"{action} does not suit where its VM is"
        self.flying[action.id] = action
        if action.operation in ARRIVALS:
            host = self.hosts[action.host]
            excess = total(self.on(host.id)) - capacity(host)
            assert not excess & total([action.vm]), f"{action} overfills its host"
            assert VMS[action.vm].cluster in (None, host.cluster)

    def end(self, action, done):
        del self.flying[action.id]
        if done and action.operation is Operation.TERMINATE:
            del self.homes[action.vm]
        elif done:
            self.homes[action.vm] = action.host
