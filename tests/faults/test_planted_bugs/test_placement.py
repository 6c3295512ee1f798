"""Bugs in claims, rules, quotas and wake-ups."""

import math

import attrs

from tests.faults import supervisor
from tests.faults.cloud import Cloud
from tests.faults.injector import Fault
from vmplan import Tuning
from vmplan.cluster.backlog import Backlog, WakeCondition
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.rules.anti_affinity import Conflicts, KeepApart
from vmplan.cluster.rules.preferred_hosts import PreferredHosts
from vmplan.planners.placement import relocation
from vmplan.planners.placement import wake_conditions as conditions
from vmplan.tenants.accounts import Account


def test_booking_no_claims_is_caught_by_the_fleet_even_without_the_recount(
    caught, monkeypatch, focus
):
    focus(poll_every=0)
    monkeypatch.setattr(supervisor, "mismatches", lambda state: [])
    monkeypatch.setattr(Inventory, "claim", lambda *_: None)
    assert caught("is over capacity")


def test_forgetting_the_rules_that_keep_vms_apart_is_caught(caught, monkeypatch, focus):
    focus(poll_every=0)
    for rule in Conflicts, KeepApart:
        monkeypatch.setattr(rule, "applies", lambda *_: False)
    assert caught("a hard rule is broken: (it may not share a host|group .* keeps apart)")


def test_ignoring_quotas_is_caught(caught, monkeypatch, focus):
    focus(poll_every=0)
    monkeypatch.setattr(Account, "why_over_limit", lambda *_, **__: "")
    assert caught("is over its quota")


def test_restarting_a_fenced_vm_in_another_cluster_is_caught(caught, after, focus):
    def forget_where(lifecycle, _, record, *__):
        if waiting := lifecycle._inventory.vms.get(record.vm.id):
            lifecycle._inventory.put(waiting._replace(last_cluster=None))

    def split(cloud, *_):
        cloud.hosts = {name: attrs.evolve(h, cluster=name) for name, h in cloud.hosts.items()}

    after(Lifecycle, "host_lost", forget_where)
    after(Cloud, "__init__", split)
    focus(Fault.HOST_LOST, poll_every=0)
    assert caught("it leaves cluster")


def test_a_blocked_vm_that_freed_room_does_not_wake_is_caught(caught, monkeypatch, after, focus):
    # A VM with a reservation is in every cycle.
    after(Cloud, "__init__", lambda cloud, *_: cloud.settings.update(tuning=Tuning(reserve_for=0)))
    monkeypatch.setattr(conditions, "bits", lambda hosts: 0)
    focus(work="request request release", poll_every=0)
    assert caught("is blocked, although")


def test_a_deploy_that_moves_without_end_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(relocation._Relocator, "_longest_wait", lambda *_: math.inf)
    focus(Fault.JOB_SLOW, poll_every=0)
    assert caught("deploy .* planned again and again")


def test_ignoring_preferred_hosts_is_caught(caught, monkeypatch, focus, plain_vms):
    vm = Cloud.vm
    monkeypatch.setattr(Cloud, "vm", lambda cloud: vm(cloud, prefers=["h1", "h0"]))
    monkeypatch.setattr(PreferredHosts, "applies", lambda *_: False)
    focus(poll_every=0)
    assert caught("although it prefers h1")


def test_a_line_of_waiting_vms_that_nothing_wakes_is_caught(caught, monkeypatch):
    file = Backlog._file

    def for_good(backlog, entry, condition):
        file(
            backlog,
            entry,
            condition if condition is None or isinstance(entry, str) else WakeCondition(0),
        )

    monkeypatch.setattr("tests.faults.workload._BURSTS", 1)
    monkeypatch.setattr(Backlog, "_file", for_good)
    assert caught("nothing wakes it")
