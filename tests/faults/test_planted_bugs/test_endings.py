"""Bugs in `deadline`, `ttl` and `on_lost`."""

from tests.faults.injector import Fault
from vmplan.state.persistence import loading, rows


def test_a_ttl_that_a_restart_begins_anew_is_caught(caught, monkeypatch, focus, able):
    def load(state, stored, written, now):
        def renewed(*cells):
            record = vm_record(*cells)
            return record._replace(started_at=record.started_at and now)

        monkeypatch.setattr(rows, "vm_record", renewed)
        return real_load(state, stored, written, now)

    vm_record, real_load = rows.vm_record, loading.load
    monkeypatch.setattr(loading, "load", load)
    focus(Fault.CRASH, poll_every=0)
    assert caught("outlives its ttl")


def test_ignoring_a_deadline_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr("vmplan.state.timers.expire", lambda *_: None)
    focus(poll_every=0)
    assert caught("(outlives|after) its deadline")


def test_ignoring_on_lost_after_a_crash_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr("vmplan.state.timers._restart", lambda *_: None)
    focus(Fault.GUEST_CRASHES)
    assert caught("is still to be started after its crash")
