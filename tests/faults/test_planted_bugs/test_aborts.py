"""Bugs in `abort`."""

import math

import attrs

from tests.faults.cloud import Cloud
from tests.faults.injector import Fault
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.plan.ledger import Ledger
from vmplan.state.state import Abilities


def test_an_abort_that_is_not_stored_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Ledger, "abort", lambda ledger, key: ledger.aborting.add(key))
    focus(Fault.JOB_SLOW, work="abort", poll_every=0)
    assert caught("its abort is not on disk|acknowledged but lost: the abort")


def test_an_abort_that_the_next_owner_does_not_repeat_is_caught(caught, after, focus, able):
    after(Ledger, "load", lambda ledger, *_: ledger.aborting.clear())
    focus(Fault.JOB_STUCK, Fault.ABORT_FAILED, Fault.CRASH, work="abort", poll_every=0)
    assert caught("it does not settle: #.* still runs")


def test_an_abort_that_is_not_tried_again_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr("vmplan.runtime.aborts.backoff", lambda *_, **__: math.inf)
    focus(Fault.JOB_STUCK, Fault.ABORT_FAILED, work="abort", poll_every=0)
    assert caught("it does not settle: #.* still runs")


def test_sending_an_aborted_action_again_is_caught(caught, monkeypatch, focus, able):
    cancel = Ledger.cancel

    def spare(ledger, key, *rest):
        return [] if key in ledger.aborting else cancel(ledger, key, *rest)

    monkeypatch.setattr(Ledger, "cancel", spare)
    focus(Fault.THROW_BEFORE, Fault.PROBE_LATE, work="request abort", poll_every=0)
    assert caught("it is sent again, although it was aborted")


def test_a_release_that_aborts_no_deploy_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Ledger, "abort", lambda *_: None)
    focus(work="change_mind", poll_every=0)
    assert caught("its VM is released, and it is not aborted")


def test_aborting_an_operation_that_is_not_abortable_is_caught(
    caught_only_with, after, focus, able
):
    after(Cloud, "__init__", lambda cloud, *_: setattr(cloud, "abortable", {"migrate"}))
    focus(work="change_mind abort", poll_every=0)
    bug = Abilities, "can_abort", lambda driver, operation: driver.aborts
    assert caught_only_with(bug, "deploy .* the driver cannot abort that operation")


def test_blaming_a_host_for_an_abort_is_caught(caught, monkeypatch, focus, able):
    failed = Lifecycle._failed

    def as_any_failure(lifecycle, vm, record):
        return failed(lifecycle, vm, attrs.evolve(record, aborting=False, blame="host"))

    monkeypatch.setattr(Lifecycle, "_failed", as_any_failure)
    focus(Fault.JOB_STUCK, work="abort", poll_every=0)
    assert caught("is blamed for an abort")
