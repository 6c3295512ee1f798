"""Bugs in caps, timeouts and unreachable hosts."""

import math

from tests.faults.injector import Fault
from vmplan import Operation
from vmplan.errors import ActionFailed
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Cap
from vmplan.plan.watchdog import Watchdog
from vmplan.runtime.calls import DriverCalls
from vmplan.runtime.engine import Engine
from vmplan.runtime.reconfigurer import Reconfigurer


def test_one_action_too_many_for_a_cap_is_caught(caught, monkeypatch):
    monkeypatch.setattr(Cap, "admits", lambda c, *_: len(c.holders) <= c.limit and not c.paused)
    assert caught("over the cap")


def test_blaming_a_host_for_a_passing_refusal_is_caught(caught, monkeypatch, focus):
    report = Ledger.report
    monkeypatch.setattr(Ledger, "report", lambda *arguments: report(*arguments[:5]))
    focus(Fault.REFUSAL)
    assert caught("is blamed for a refusal")


def test_sending_an_undeclared_operation_is_caught(caught, monkeypatch, focus):
    everything = property(lambda _: frozenset(Operation), lambda *_: None)
    monkeypatch.setattr(Ledger, "operations", everything, raising=False)
    focus(work="plan", poll_every=0)
    assert caught("apply gets an operation that is not declared")


def test_timing_out_an_action_that_probes_find_running_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(Watchdog, "heard", lambda *_: None)
    focus(Fault.JOB_SLOW, Fault.PROBE_FAILED, poll_every=0)
    assert caught("times out, although it is neither silent nor too old")


def test_ignoring_max_duration_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Watchdog, "_latest", lambda *_: math.inf)
    focus(Fault.JOB_STUCK, poll_every=0)
    assert caught("it does not settle: #.* still runs")


def test_sending_to_an_unreachable_host_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(Ledger, "_cut_off", lambda *_: False)
    focus(Fault.HOST_CUT_OFF, work="release")
    assert caught("is known to be unreachable")


def test_holding_actions_for_a_host_that_is_back_is_caught(caught, monkeypatch, focus):
    def one_way(ledger, host, unreachable):
        if unreachable:
            ledger.unreachable.add(host)

    monkeypatch.setattr(Ledger, "set_unreachable", one_way)
    focus(Fault.HOST_CUT_OFF, work="release", poll_every=0)
    assert caught("it does not settle: #.* is still ready")


def test_trying_again_after_a_final_refusal_is_caught(caught, monkeypatch, focus):
    for name, value in ("retry", True), ("blame", "vm"):
        monkeypatch.setattr(ActionFailed, name, property(lambda _, v=value: v, lambda *_: None))
    focus(Fault.FINAL_REFUSAL, poll_every=0)
    assert caught("although its driver said not to")


def test_caps_that_configure_does_not_change_are_caught(caught, monkeypatch, focus):
    async def ignore(*_):
        pass

    monkeypatch.setattr(Reconfigurer, "configure", ignore)
    focus(work="request configure", poll_every=0)
    assert caught("over the cap")


def test_calling_the_driver_before_the_block_is_entered_is_caught(caught, after, focus):
    after(Engine, "__init__", lambda engine, *_: engine.enter())
    focus(Fault.CRASH, poll_every=0)
    assert caught("is called before the block is entered")


def test_storing_one_actions_progress_with_another_is_caught(caught, monkeypatch, focus):
    async def mixed_up(calls, action, record):
        return await progress(calls, action, record) and f"#{action.id + 1} is at 50%"

    progress = DriverCalls._progress
    monkeypatch.setattr(DriverCalls, "_progress", mixed_up)
    focus(Fault.JOB_SLOW, poll_every=0)
    assert caught("its progress is stored as")
