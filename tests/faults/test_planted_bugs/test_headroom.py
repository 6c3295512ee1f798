"""Bugs in N+1 and `headroom`."""

import pytest

from tests.faults.cloud import Cloud
from vmplan.planners.losses import roster
from vmplan.planners.losses.headroom import Headroom
from vmplan.planners.losses.rehoming import Rehoming
from vmplan.planners.losses.survey import Verdicts
from vmplan.planners.losses.watch import Watch
from vmplan.planners.placement.relocation import _Relocator
from vmplan.state.commands import moves


@pytest.fixture(autouse=True)
def with_headroom(monkeypatch, plain_vms):
    monkeypatch.setattr("tests.faults.cloud._HEADROOM_CHANCE", 1)


def test_forgetting_the_requests_that_a_cycle_has_placed_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(Headroom, "note", lambda self, proposal: None)
    focus(poll_every=0)
    assert caught("is admitted, although h. cannot be lost")


def test_moving_an_unsent_deploy_into_the_headroom_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(_Relocator, "_keeps_headroom", lambda self, record, row: True)
    focus(poll_every=0)
    assert caught("is admitted, although h. cannot be lost")


def test_counting_a_requests_room_twice_is_caught(caught, monkeypatch, focus):
    objection = Headroom.objection

    def planted(self, before, arrivals, departures=()):
        for record, row, _ in arrivals:
            self._snapshot.arrive(record, row)
        return objection(self, before, arrivals, departures)

    monkeypatch.setattr(Headroom, "objection", planted)
    focus(poll_every=0)
    assert caught("could go to h.*headroom holds it back")


def test_headroom_that_counts_only_the_sums_of_cells_and_devices_is_caught(
    caught, monkeypatch, focus
):
    monkeypatch.setattr("tests.faults.cloud._HARDWARE_CHANCE", 1)
    monkeypatch.setattr(Cloud, "_gpu", lambda cloud: {"gpu": 0.6})
    monkeypatch.setattr("tests.faults.cloud._SIZES", [{"cpu": 1, "memory": 1024}])
    monkeypatch.setattr(Rehoming, "_without_ties", Rehoming._by_size)
    focus(poll_every=0)
    assert caught("is admitted, although h. cannot be lost")


def test_headroom_that_ignores_the_rules_about_hosts_is_caught(caught, monkeypatch, focus):
    vm = Cloud.vm
    monkeypatch.setattr(Cloud, "vm", lambda cloud: vm(cloud, hosts=["h0", "h1"]))
    monkeypatch.setattr(roster, "_own_rules", lambda *_: (None, False))
    focus(poll_every=0)
    assert caught("is admitted, although h. cannot be lost")


def test_a_resize_into_the_headroom_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(moves, "why_no_headroom", lambda *_: "")
    focus(work="request call", calls="resize", poll_every=0)
    assert caught("is admitted, although h. cannot be lost")


def test_a_status_that_overlooks_an_unprotected_host_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr("tests.faults.cloud._HEADROOM_CHANCE", 0)
    monkeypatch.setattr(Watch, "check", lambda *_: Verdicts())
    focus(poll_every=0)
    assert caught("cannot be lost, and the status does not say so")
