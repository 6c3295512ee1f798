"""Bugs in rebalancing."""

from tests.faults.cloud import Cloud
from tests.faults.injector import Fault
from vmplan import Rebalancing
from vmplan.cluster.record import VMRecord
from vmplan.planners.rebalance.protection import Protection


def test_rebalancing_a_vm_that_is_off_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(VMRecord, "may_rebalance", True)
    focus(Fault.GUEST_SWITCHED, Fault.GUEST_APPEARS, work="rebalance")
    assert caught("a rebalancing moves a VM that is off")


def test_a_rebalancing_that_ignores_n_plus_one_is_caught(caught, monkeypatch, after, focus):
    def lopsided(cloud, *_):
        cloud.settings.update(policy="pack", rebalancing=Rebalancing(goal="spread"))
        cloud.queues, cloud.quotas, cloud._rule_chance = [], [], 0

    after(Cloud, "__init__", lopsided)
    monkeypatch.setattr(Protection, "holds", lambda self: True)
    focus(work="request rebalance rebalance rebalance", poll_every=0)
    assert caught("a rebalancing leaves .* unprotected")


def test_a_rebalancing_that_overlooks_unprotected_hosts_is_caught(
    caught, monkeypatch, after, focus
):
    def with_headroom(cloud, *_):
        cloud.settings.update(headroom=1)
        cloud.queues, cloud.quotas, cloud._rule_chance = [], [], 0

    after(Cloud, "__init__", with_headroom)
    monkeypatch.setattr(Protection, "unabsorbed", lambda self: [])
    focus(work="request occupy rebalance rebalance rebalance", poll_every=0)
    assert caught("a rebalancing neither protects .* nor says so")
