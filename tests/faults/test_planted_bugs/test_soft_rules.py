"""Bugs in soft rules."""

import pytest

from tests.faults.cloud import Cloud
from vmplan.cluster.rules.anti_affinity import Conflicts
from vmplan.planners import scorer


@pytest.fixture(autouse=True)
def shy_vms(monkeypatch, focus, plain_vms):
    """Small VMs, each of which would rather have a host to itself."""
    vm = Cloud.vm
    fields = {"resources": {"cpu": 1, "memory": 1024}, "conflicts": ["*"], "soft": ["conflicts"]}
    monkeypatch.setattr(Cloud, "vm", lambda cloud: vm(cloud, **fields))
    focus(poll_every=0)


def test_preferring_the_host_that_breaks_soft_rules_most_is_caught(caught_only_with):
    penalties = scorer.penalties
    bug = scorer, "penalties", lambda *arguments: -penalties(*arguments)
    assert caught_only_with(bug, "breaks a soft rule beside .* although h. is free")


def test_a_soft_rule_that_keeps_a_vm_waiting_is_caught(caught_only_with):
    check = Conflicts.check

    def always_hard(rule, allows, blame, **options):
        return check(rule, allows, blame, **options | {"hard": True})

    assert caught_only_with((Conflicts, "check", always_hard), "could go to h.*it conflicts with")
