"""Bugs in cells and devices."""

import pytest

from tests.faults.injector import Fault
from tests.faults.replica import ReplicaChecker
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import VMRecord
from vmplan.runtime import invocation
from vmplan.state.persistence import rows


@pytest.fixture(autouse=True)
def equipped(monkeypatch, uncrowded):
    monkeypatch.setattr("tests.faults.cloud._HARDWARE_CHANCE", 1)


def test_telling_the_driver_of_other_devices_than_those_claimed_is_caught(caught, monkeypatch):
    def lowest(parts):
        return {key: tuple(range(len(each))) for key, each in told(parts).items()}

    told = invocation.allocation_of
    monkeypatch.setattr(invocation, "allocation_of", lowest)
    assert caught(r"is over capacity: \w+ of (cell|device)")


def test_freeing_a_vms_parts_once_it_runs_is_caught(caught, monkeypatch):
    monkeypatch.setattr(VMRecord, "footprint", property(lambda record: record.shape))
    assert caught(r"is over capacity: \w+ of (cell|device)")


def test_a_size_that_stays_in_the_mix_after_its_vms_have_left_is_caught(caught, monkeypatch):
    def never_forgetting(inventory, old, new):
        before = inventory.allocated_needs.copy()
        index(inventory, old, new)
        inventory.allocated_needs |= before

    index = Inventory._index
    monkeypatch.setattr(Inventory, "_index", never_forgetting)
    assert caught("hold cells or devices are miscounted")


def test_losing_a_vms_devices_at_a_restart_is_caught(caught, monkeypatch, focus):
    load = rows.vm_record
    monkeypatch.setattr(rows, "vm_record", lambda *cells: load(*cells)._replace(parts=()))
    monkeypatch.setattr(ReplicaChecker, "committed", lambda _: None)
    focus(Fault.CRASH, work="request release", poll_every=0)
    assert caught(r"its allocation is|is over capacity: \w+ of (cell|device)")
