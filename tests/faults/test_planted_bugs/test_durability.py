"""Bugs in what is stored, and in what a new owner makes of it."""

from tests.faults.injector import Fault
from tests.faults.run import run_seed
from vmplan import Cause, Controller, Outcome
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import APPLYING, TIMEOUT
from vmplan.planners.scorer import HostScorer
from vmplan.runtime import writer
from vmplan.runtime.calls import DriverCalls
from vmplan.state.commands.vms import Request
from vmplan.state.persistence import rows


def test_sending_before_the_commit_is_caught_with_a_seed_that_replays_it(
    caught, after, monkeypatch
):
    calls, follow = [], DriverCalls.follow
    after(DriverCalls, "__init__", lambda self, *_: calls.append(self))
    after(writer, "advance", lambda state, sent, now: follow(calls[-1], state, sent, []))
    monkeypatch.setattr(
        DriverCalls, "follow", lambda self, state, sent, journal: follow(self, state, [], journal)
    )
    run = caught("it is not on disk as sent")
    assert run
    assert f"seed {run.seed} FAILED: {run.failure}\n" in str(run)
    assert "user: request" in str(run)
    assert run_seed(run.seed) == run


def test_reusing_an_id_after_a_restart_is_caught(caught, after):
    def count_anew(ledger, *_):
        ledger.next_id = max(ledger.records, default=0) + 1

    after(Ledger, "load", count_anew)
    assert caught("is used again for something else")


def test_freeing_a_claim_at_timeout_is_caught(caught, after):
    def free(lifecycle, _, record):
        if record.state is TIMEOUT and record.claim:
            lifecycle._inventory.unclaim(record.action)

    after(Lifecycle, "book", free)
    assert caught("the books do not add up: host .* claimed")


def test_sending_again_after_a_restart_without_a_probe_is_caught(caught, after):
    def requeue(ledger, _, records, now):
        for record in records:
            if record.state is APPLYING:
                ledger.probed(record, Outcome.ABSENT, now)

    after(Ledger, "load", requeue)
    assert caught("it is sent again, although it took effect")


def test_answering_a_call_before_its_commit_is_caught(caught, monkeypatch):
    async def request(controller, vms):
        controller._writer.post(lambda state, now: Request(vms).run(state, now))

    monkeypatch.setattr(Controller, "request", request)
    assert caught("acknowledged but lost: the request")


def test_never_probing_is_caught_when_the_faults_stop(caught, monkeypatch):
    monkeypatch.setattr(DriverCalls, "probe", lambda *_: None)
    assert caught("it does not settle: #.* is still timeout")


def test_a_planners_exception_is_caught_although_the_controller_outlives_it(caught, monkeypatch):
    monkeypatch.setattr(HostScorer, "best", lambda *_: 1 / 0)
    assert caught("unexpected ZeroDivisionError")


def test_losing_the_cause_at_a_restart_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(rows, "_CAUSES", dict.fromkeys(rows._CAUSES, Cause.SUBMIT))
    focus(Fault.CRASH)
    assert caught("its cause is stored as submit")
