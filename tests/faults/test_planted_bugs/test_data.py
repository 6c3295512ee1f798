"""Bugs in the data and the facts of VMs."""

from tests.faults import supervisor
from tests.faults.injector import Fault
from vmplan.cluster.rules.arrival_rules import BackendHosts
from vmplan.plan.ledger import Ledger
from vmplan.runtime import invocation
from vmplan.state import state as state_module
from vmplan.state.persistence import rows


def test_losing_data_at_a_restart_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(rows, "_load_data", lambda text: None)
    focus(Fault.CRASH)
    assert caught("the driver gets the wrong spec")


def test_ignoring_facts_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(BackendHosts, "applies", lambda *_: False)
    focus(work="record_facts plan", poll_every=0)
    assert caught("its facts keep it off")


def test_booking_the_described_size_in_place_of_the_real_one_is_caught(caught, monkeypatch, focus):
    size = state_module.booked_size
    monkeypatch.setattr(state_module, "booked_size", lambda vm, facts: size(vm, None))
    focus(work="record_facts", poll_every=0)
    assert caught("its books say|as the controller has been told")


def test_a_claim_that_does_not_follow_its_vms_size_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(supervisor, "mismatches", lambda state: [])
    monkeypatch.setattr(Ledger, "resize_claim", lambda *_: None)
    focus(work="request record_facts", poll_every=0)
    assert caught("its claim is stored as")


def test_a_driver_that_can_change_the_stored_data_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(invocation, "_with_own_data", lambda holder: holder)
    focus(work="request release", poll_every=0)
    assert caught("the driver gets the wrong spec")
