"""The simulated store's faults behave as real ones do."""

import asyncio

import pytest

from tests.faults.cloud import Cloud
from tests.faults.driver import FaultyDriver
from tests.faults.fleet import Fleet
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import LEASE, Database, FaultyStore
from vmplan import Action, DatabaseInUse, StoreError
from vmplan.state.persistence.tables import SETTINGS, Changes

CHANGE = Changes(put={SETTINGS: [("name", "1")]})


async def owner(*faults):
    injector = FaultInjector(0)
    injector.chances = dict.fromkeys(faults, 1)
    store = FaultyStore(db := Database(injector), injector)
    await store.acquire(0)
    return injector, db, store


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
    _, db, store = await owner(fault)
    with pytest.raises(StoreError):
        await store.commit(CHANGE, 0)
    assert (bool(db.keys(SETTINGS)), store.dead) == (lands, dies)


async def test_nothing_that_a_crashed_process_had_begun_reaches_the_store_or_the_fleet():
    injector, db, store = await owner(Fault.HANG_BEFORE)
    fleet = Fleet(cloud := Cloud(injector.rng), injector)
    driver = FaultyDriver(cloud, fleet, store, injector, None)
    driver.expects_calls = True
    calls = store.commit(CHANGE, 0), driver.apply(Action.deploy("a", host="h1"))
    begun = asyncio.gather(*calls, return_exceptions=True)
    await asyncio.sleep(0)
    store.crash()
    await store.release()
    assert not db.free
    await begun
    assert (db.keys(SETTINGS), fleet.jobs) == ([], {})


async def test_an_owner_that_is_cut_off_can_be_deposed_and_learns_of_it_only_later():
    injector, db, old = await owner()
    old.partition(3 * LEASE)
    await asyncio.sleep(LEASE)
    await FaultyStore(db, injector).acquire(0)
    assert (old.lease.held, old.lease.lost) == (False, False)
    await asyncio.sleep(3 * LEASE)
    with pytest.raises(DatabaseInUse):
        await old.commit(CHANGE, 0)
