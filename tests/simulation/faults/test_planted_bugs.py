"""Each bug is planted in the production code, and some seed must fail for the reason that fits.

No seed is pinned, since any change to the scheduler deals the faults anew.
"""

import re

import pytest

from vmplan import Controller, Outcome
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.rules import Rules
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Cap
from vmplan.plan.states import APPLYING, TIMEOUT
from vmplan.planners.chooser import Chooser
from vmplan.runtime.driver import DriverCalls
from vmplan.simulation.faults import owners
from vmplan.simulation.faults.run import run_seed
from vmplan.state.state import State
from vmplan.tenants.accounts import Account


@pytest.fixture
def after(monkeypatch):
    """Have `extra(self, result, *arguments)` run after each call of a method."""

    def plant(kind, name, extra):
        method = getattr(kind, name)

        def planted(self, *arguments):
            extra(self, result := method(self, *arguments), *arguments)
            return result

        monkeypatch.setattr(kind, name, planted)

    return plant


def caught(reason):
    runs = map(run_seed, range(500))
    return next((run for run in runs if re.search(reason, run.failure or "")), None)


def test_sending_before_the_commit_is_caught_with_a_seed_that_replays_it(after, monkeypatch):
    calls, follow = [], DriverCalls.follow
    after(DriverCalls, "__init__", lambda self, *_: calls.append(self))
    after(State, "advance", lambda state, sent, now: follow(calls[-1], state, sent, []))
    monkeypatch.setattr(
        DriverCalls, "follow", lambda self, state, sent, journal: follow(self, state, [], journal)
    )
    run = caught("it is not on disk as sent")
    assert run
    assert f"seed {run.seed} FAILED: {run.failure}\n" in str(run)
    assert "user: request" in str(run)
    assert run_seed(run.seed) == run


def test_reusing_an_id_after_a_restart_is_caught(after):
    def count_anew(ledger, *_):
        ledger.next_id = max(ledger.records, default=0) + 1

    after(Ledger, "load", count_anew)
    assert caught("is used again for something else")


def test_freeing_a_claim_at_timeout_is_caught(after):
    def free(lifecycle, _, record):
        if record.state is TIMEOUT:
            lifecycle._inventory.claim(record.action, None)

    after(Lifecycle, "book", free)
    assert caught("the books do not add up: host .* claimed")


def test_booking_no_claims_is_caught_by_the_fleet_even_without_the_recount(monkeypatch):
    monkeypatch.setattr(owners, "mismatches", lambda state: [])
    monkeypatch.setattr(Inventory, "claim", lambda *_: None)
    assert caught("is over capacity")


def test_sending_again_after_a_restart_without_a_probe_is_caught(after):
    def requeue(ledger, _, records, now):
        for record in records:
            if record.state is APPLYING:
                ledger.probed(record, Outcome.ABSENT, now)

    after(Ledger, "load", requeue)
    assert caught("it is sent again, although it took effect")


def test_answering_a_call_before_its_commit_is_caught(monkeypatch):
    async def request(controller, vms):
        controller._writer.post(lambda state, now: state.request(vms, now))

    monkeypatch.setattr(Controller, "request", request)
    assert caught("acknowledged but lost: the request")


def test_one_action_too_many_for_a_cap_is_caught(monkeypatch):
    monkeypatch.setattr(Cap, "admits", lambda c, _: len(c.holders) <= c.limit and not c.paused)
    assert caught("over the cap")


def test_forgetting_the_rules_that_keep_vms_apart_is_caught(monkeypatch):
    monkeypatch.setattr(Rules, "_apart", lambda *_: iter(()))
    assert caught("a hard rule keeps .* apart")


def test_ignoring_quotas_is_caught(monkeypatch):
    monkeypatch.setattr(Account, "objection", lambda *_, **__: "")
    assert caught("is over its quota")


def test_never_probing_is_caught_when_the_faults_stop(monkeypatch):
    monkeypatch.setattr(DriverCalls, "probe", lambda *_: None)
    assert caught("it does not settle: #.* is still timeout")


def test_a_planners_exception_is_caught_although_the_controller_outlives_it(monkeypatch):
    monkeypatch.setattr(Chooser, "best", lambda *_: 1 / 0)
    assert caught("unexpected ZeroDivisionError")
