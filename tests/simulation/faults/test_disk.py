"""The simulation is only as good as its faults are true to life."""

import asyncio

import pytest

from vmplan import Action, DatabaseInUse, StoreError
from vmplan.simulation.faults.disk import LEASE, Disk, Link
from vmplan.simulation.faults.fleet import Fleet
from vmplan.simulation.faults.weather import Fault, Weather
from vmplan.simulation.faults.wire import Wire
from vmplan.state.persistence.tables import SETTINGS, Changes

CHANGE = Changes(put={SETTINGS: [("name", "1")]})


async def owner(*faults):
    weather = Weather(0)
    weather.chances = dict.fromkeys(faults, 1)
    link = Link(disk := Disk(weather), weather)
    await link.acquire(0)
    return weather, disk, link


@pytest.mark.parametrize(
    ("fault", "lands", "dies"),
    [
        (Fault.CRASH_BEFORE_COMMIT, False, True),
        (Fault.CRASH_AFTER_COMMIT, True, True),
        (Fault.COMMIT_LOST, False, False),
        (Fault.COMMIT_LANDED, True, False),
    ],
)
async def test_a_commit_fails_on_the_side_that_its_fault_names(fault, lands, dies):
    _, disk, link = await owner(fault)
    with pytest.raises(StoreError):
        await link.commit(CHANGE, 0)
    assert (bool(disk.keys(SETTINGS)), link.dead) == (lands, dies)


async def test_nothing_that_a_crashed_process_had_begun_reaches_the_store_or_the_fleet():
    weather, disk, link = await owner(Fault.HANG_BEFORE)
    wire = Wire(fleet := Fleet(weather), link, weather, None)
    calls = link.commit(CHANGE, 0), wire.apply(Action.deploy("a", host="h1"))
    begun = asyncio.gather(*calls, return_exceptions=True)
    await asyncio.sleep(0)
    link.crash()
    await link.release()
    assert not disk.free
    await begun
    assert (disk.keys(SETTINGS), fleet.jobs) == ([], {})


async def test_an_owner_that_is_cut_off_can_be_deposed_and_learns_of_it_only_later():
    weather, disk, old = await owner()
    old.cut(3 * LEASE)
    await asyncio.sleep(LEASE)
    await Link(disk, weather).acquire(0)
    assert (old.lease.held, old.lease.lost) == (False, False)
    await asyncio.sleep(3 * LEASE)
    with pytest.raises(DatabaseInUse):
        await old.commit(CHANGE, 0)
