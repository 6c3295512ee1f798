"""Bugs in drains."""

from tests.faults.cloud import Cloud
from tests.faults.host_operator import HostOperator
from vmplan import Host
from vmplan.planners.moves.shallow import ShallowSearch
from vmplan.planners.snapshot import Work
from vmplan.state.commands.hosts import Drain
from vmplan.state.queries import drain


def test_a_drain_of_only_the_first_of_several_hosts_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(Drain, "hosts", property(lambda self: [self.host]))
    focus(work="maintain", poll_every=0)
    assert caught("acknowledged but lost: drain h.")


def test_a_drain_for_which_no_vm_makes_way_is_caught(caught, monkeypatch, after, focus):
    def fragment(cloud, *_):
        """Two small VMs share a host, and a large one needs a host of its own."""
        size = {"cpu": 4, "memory": 8192}
        cloud.hosts = {f"h{n}": Host(f"h{n}", size, labels={"rack": f"r{n}"}) for n in range(5)}
        cloud.clusters, cloud.settings["policy"], cloud._rule_chance = ["default"], "spread", 0
        cloud.queues, cloud.quotas, cloud._ending_chance = [], [], 0

    async def chase_a_large_vm(operator):
        for vm, host in operator.fleet.guests:
            if operator.cloud.vms[vm].resources["cpu"] == 3:
                await operator.hold("drain", host)
                return

    after(Cloud, "__init__", fragment)
    monkeypatch.setattr(HostOperator, "maintain", chase_a_large_vm)
    monkeypatch.setattr("tests.faults.cloud._SIZES", [{"cpu": n, "memory": 512} for n in (2, 2, 3)])
    monkeypatch.setattr(ShallowSearch, "_candidates", lambda *_: iter(()))
    monkeypatch.setattr(Work, "may_search", False)
    focus(work="maintain", poll_every=0)
    assert caught("could go to h. once")


def test_a_wait_that_ends_before_the_drain_is_caught(caught, monkeypatch, focus):
    def at_once(state, host, now, or_blocked):
        return drain.drain_status(state, host, now)

    monkeypatch.setattr("vmplan.runtime.controller.drain_end", at_once)
    focus(work="maintain", poll_every=0)
    assert caught("the drain of h. is given as (moving|blocked)")
