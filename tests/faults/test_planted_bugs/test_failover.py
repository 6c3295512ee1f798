"""Bugs in `fence_after`."""

import attrs
import pytest

from tests.faults.cloud import Cloud
from tests.faults.host_operator import HostOperator
from tests.faults.injector import Fault
from tests.faults.run import run_seed
from tests.faults.vm_users import VMUsers
from vmplan import VM
from vmplan.cluster.fences import Fences
from vmplan.state import failover
from vmplan.state import state as state_module
from vmplan.state.commands.hosts import Fence


@pytest.fixture
def failing_over(monkeypatch, focus, after):
    """One host is cut off, and is soon due for a fence, which soon times out."""

    def hurry(cloud, *_):
        cloud.limits = attrs.evolve(cloud.limits, max_duration=1)
        cloud.settings |= {"limits": cloud.limits, "fence_after": 2}
        cloud.hosts = {n: attrs.evolve(h, cluster="default") for n, h in cloud.hosts.items()}

    after(Cloud, "__init__", hurry)
    monkeypatch.setattr("tests.faults.cloud._FAILOVER_CHANCE", 1)
    monkeypatch.setattr("tests.faults.workload._STEP_COUNTS", [1])
    return lambda *faults: focus(*faults, work="partition")


def test_restarting_vms_after_a_fence_that_failed_is_caught(caught, monkeypatch, failing_over):
    def fence_anyway(state, book, fence, now):
        Fence(book.host.id).run(state, now)

    failing_over(Fault.JOB_FAILED)
    monkeypatch.setattr(failover, "_count_failure", fence_anyway)
    assert caught("is fenced, although it is on|the books undo something, or assume it")


def test_restarting_vms_before_a_fence_is_confirmed_is_caught(caught, monkeypatch, failing_over):
    def impatient(state, now):
        for host in list(state.fences.open):
            if state.inventory.hosts[host].status.fencing:
                Fence(host).run(state, now)
        take_results(state, now)

    take_results = failover.take_results
    failing_over()
    monkeypatch.setattr(failover, "take_results", impatient)
    assert caught("is fenced, although it is on|the books undo something, or assume it")


def test_believing_a_confirmation_that_is_out_of_date_is_caught(caught, monkeypatch, failing_over):
    failing_over(Fault.FENCE_CONFIRMED_LATE)
    with monkeypatch.context() as planted:
        planted.setattr(failover, "_proves_off", lambda *_: True)
        run = caught("is fenced, although it is on")
    # Few seeds of the quick set get this far, so see that this one passes without the bug.
    assert run
    mended = run_seed(run.seed)
    assert mended.failure is None, str(mended)
    assert mended.counts["host switched on before its fence is confirmed"]


def test_forgetting_a_vm_that_went_down_with_its_host_is_caught(caught, monkeypatch, failing_over):
    async def rebooting(operator, host):
        operator.fleet.cut_off.add(host)
        await operator.world.sync()
        for guest in [place for place in operator.world.drift.idle() if place[1] == host]:
            operator.world.drift.remove(*guest)
        operator.world.drift.changed = True
        operator.fleet.cut_off.remove(host)
        await operator.world.sync()

    failing_over()
    monkeypatch.setattr(HostOperator, "cut_off", rebooting)
    with monkeypatch.context() as planted:
        planted.setattr(state_module.State, "fails_over", lambda *_: False)
        run = caught("although it went down with its host")
    assert run
    assert run_seed(run.seed).failure is None


def test_fencing_in_an_outage_is_caught(caught, monkeypatch, failing_over):
    failing_over(Fault.OUTAGE)
    monkeypatch.setattr(failover, "outages", lambda *_: {})
    assert caught("has vanished together with")


def test_fencing_without_the_wait_is_caught(caught, monkeypatch, failing_over):
    failing_over()
    monkeypatch.setattr(failover, "_due_at", lambda state, status: status.spared_until)
    assert caught("has not been unreachable for long enough")


def test_using_a_host_whose_fence_is_in_flight_is_caught(caught, after, monkeypatch, failing_over):
    def forget(fences, _, record):
        fences._inventory.set_status(record.action.host, fencing=False)

    async def then_request(operator, host):
        await cut_off(operator, host)
        operator.cloud.vms["late"] = vm = VM("late", {"cpu": 1, "memory": 1}, pin=host)
        await VMUsers(operator.world).request_these([vm])

    cut_off = HostOperator.cut_off
    failing_over(Fault.JOB_SLOW)
    monkeypatch.setattr(HostOperator, "cut_off", then_request)
    after(Fences, "index", forget)
    assert caught("may go off at any moment")


def test_fencing_a_host_that_is_not_fenceable_is_caught(caught, after, monkeypatch, failing_over):
    failing_over()
    after(Cloud, "__init__", lambda cloud, *_: setattr(cloud, "fenceable", ["h1"]))
    monkeypatch.setattr(failover, "_agentless", lambda state: set())
    assert caught("the driver cannot power h. off")
