"""Bugs in `resize`."""

import pytest

from tests.faults import supervisor
from tests.faults.cloud import Cloud
from tests.faults.dispatch import DispatchChecker
from tests.faults.injector import Fault
from tests.faults.sizes import SizeChecker
from vmplan import Operation, Queue
from vmplan.cluster import admission
from vmplan.cluster.record import VMRecord
from vmplan.state import state as state_module
from vmplan.state.commands import moves


@pytest.fixture
def resizes(monkeypatch, focus, able):
    """Users who only resize, and no check of the books, so that the fleet must show the bug."""
    monkeypatch.setattr(supervisor, "mismatches", lambda state: [])
    monkeypatch.setattr(DispatchChecker, "_stored_violations", lambda *_: [])
    monkeypatch.setattr(DispatchChecker, "_over_capacity", lambda *_: [])
    monkeypatch.setattr(SizeChecker, "committed", lambda _: None)
    focus(Fault.JOB_SLOW, work="request call call", calls="resize", poll_every=0)


def test_a_resize_that_claims_no_room_is_caught(caught, monkeypatch, resizes):
    claim = admission.claim_for

    def without_growth(vm, operation, *rest):
        return () if operation is Operation.RESIZE else claim(vm, operation, *rest)

    monkeypatch.setattr(admission, "claim_for", without_growth)
    monkeypatch.setattr(state_module, "claim_for", without_growth)
    assert caught("is over capacity")


def test_a_resize_that_ignores_quotas_is_caught(caught, after, monkeypatch, resizes):
    def limit(cloud, *_):
        cloud.queues = [Queue(name, maximum={"cpu": 4}) for name in ("prod", "batch")]

    after(Cloud, "__init__", limit)
    for module in moves, admission:
        monkeypatch.setattr(module, "why_no_growth", lambda *_: "", raising=False)
    assert caught("resize .* is over its quota")


def test_growth_that_counts_in_no_quota_until_it_is_done_is_caught(caught, monkeypatch, resizes):
    monkeypatch.setattr(VMRecord, "peak", property(lambda record: record.shape))
    assert caught("is over its quota")
