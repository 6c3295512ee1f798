"""Bugs in the events."""

import attrs

from tests.faults.cloud import Cloud
from tests.faults.injector import Fault
from vmplan import Controller
from vmplan.state.persistence.event_log import EventLog
from vmplan.state.persistence.mirror import Mirror


def test_an_event_that_is_lost_at_a_restart_is_caught(caught, after, focus):
    after(EventLog, "load", lambda log, *_: setattr(log, "last", log.last + bool(log.last)))
    focus(Fault.CRASH, poll_every=0)
    assert caught("the events after .* are not retained|comes in place of")


def test_an_event_that_is_repeated_at_a_restart_is_caught(caught, after, focus):
    def tell_again(mirror, *_):
        inventory = mirror.state.inventory
        inventory.journal += list(inventory.vms.values())[:1]

    after(Mirror, "__init__", tell_again)
    focus(Fault.CRASH, poll_every=0)
    assert caught("says nothing new")


def test_a_number_that_is_used_again_after_a_restart_is_caught(caught, after, focus):
    after(EventLog, "load", lambda log, *_: setattr(log, "last", max(0, log.last - 1)))
    focus(Fault.CRASH, poll_every=0)
    assert caught("event .* was .*, and is now|the client's copy")


def test_a_checkpoint_that_leaves_out_vms_is_caught(caught, after, monkeypatch, focus):
    async def empty(controller):
        return attrs.evolve(await checkpoint(controller), vms=[])

    def forgetful(cloud, *_):
        cloud.limits = cloud.settings["limits"] = attrs.evolve(cloud.limits, events=20)

    checkpoint = Controller.checkpoint
    after(Cloud, "__init__", forgetful)
    monkeypatch.setattr(Controller, "checkpoint", empty)
    focus(Fault.CRASH, poll_every=0)
    assert caught("the client's copy is")


def test_a_drain_without_events_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr("vmplan.state.drains._judge", lambda *_: [])
    focus(work="maintain", poll_every=0)
    assert caught("the client has the drain of h. as None")
