"""Bugs in the calls on single VMs."""

import attrs
import pytest

from tests.faults.cloud import Cloud
from tests.faults.injector import Fault
from vmplan import Cause, Controller, Group
from vmplan.cluster import admission
from vmplan.plan.states import ActionState
from vmplan.state.commands import moves, retries
from vmplan.state.commands.operations import Perform, Reboot, Start, Stop
from vmplan.state.commands.plans import CancelReceipt


def test_a_cancel_that_passes_over_its_receipt_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(CancelReceipt, "run", lambda *_: [])
    focus(Fault.JOB_SLOW, work="call", calls="perform", poll_every=0)
    assert caught("although its receipt was cancelled")


@pytest.mark.parametrize("command", [Stop, Start], ids=["stop", "start"])
def test_a_call_that_is_answered_and_does_nothing_is_caught(caught, monkeypatch, focus, command):
    monkeypatch.setattr(command, "_served_by", lambda *_: [])
    focus(work="call", calls="stop start", poll_every=0)
    assert caught(f"{command.kind} .* is acknowledged, and is neither so nor under way")


def test_a_reboot_that_is_planned_twice_is_caught(caught, monkeypatch, focus, able):
    run = Reboot.run
    monkeypatch.setattr(Reboot, "_served_by", lambda *_: None)
    monkeypatch.setattr(Reboot, "run", lambda *arguments: run(*arguments) and run(*arguments))
    focus(work="call", calls="reboot", poll_every=0)
    assert caught("reboot .* takes effect more often than it was asked for")


def test_an_own_operation_that_loses_its_data_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Perform, "_what", lambda self: (Cause.PERFORM, self.operation, None))
    focus(work="call", calls="perform", poll_every=0)
    assert caught("the driver gets the wrong data")


def test_a_move_that_leaves_a_tied_vm_behind_is_caught(caught, monkeypatch, focus, plain_vms):
    vm, migrations = Cloud.vm, moves._migrations
    monkeypatch.setattr(Cloud, "vm", lambda cloud: vm(cloud, groups=[Group.together("pod")]))
    monkeypatch.setattr(moves, "_migrations", lambda found: migrations(found[:1]))
    monkeypatch.setattr(admission, "_forbidden", lambda *_: None)
    focus(work="call", calls="move", poll_every=0)
    assert caught("moves .* away from")


def test_a_retry_that_repeats_a_reboot_is_caught(caught, monkeypatch, focus, able):
    def reboot_again(state, failure, busy, stopped, now):
        command = Reboot([failure.action.vm])
        return command.answer(state, command.run(state, now))

    monkeypatch.setattr(retries, "_follow_up", reboot_again)
    focus(Fault.JOB_FAILED, work="call", calls="reboot", poll_every=0)
    assert caught("the retry of .* has given|more often than it was asked for")


def test_a_wait_that_gives_a_failed_action_as_done_is_caught(caught, monkeypatch, focus, able):
    async def hopeful(controller, key):
        return attrs.evolve(await wait(controller, key), state=ActionState.DONE)

    wait = Controller.wait
    monkeypatch.setattr(Controller, "wait", hopeful)
    focus(Fault.JOB_FAILED, work="call", calls="reboot", poll_every=0)
    assert caught("the wait for .* as done")
