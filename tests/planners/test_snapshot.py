import gc
import weakref

from tests.planners.instant import state_of
from vmplan import VM
from vmplan.cluster.inventory import Inventory
from vmplan.planners.snapshot import Snapshot, Work


def whereabouts(snapshot):
    free = snapshot.hosts.free["memory"].tolist()
    assert snapshot.hosts.free_table.tolist() == [free]
    return snapshot.vms["a"].host, snapshot.affinity.routes["a"].planned, free


def test_a_transfer_is_undone_by_a_trial_and_reaches_no_later_snapshot():
    state = state_of({"h1": 4, "h2": 4}, [(VM("a", {"memory": 1}, conflicts=["b"]), "h1")])
    snapshot = Snapshot(state.inventory, work=Work())
    with snapshot.trial():
        snapshot.transfer(snapshot.vms["a"], 1)
        assert whereabouts(snapshot) == ("h2", ("h2",), [4000, 3000])
    assert whereabouts(snapshot) == ("h1", ("h1",), [3000, 4000])
    snapshot.transfer(snapshot.vms["a"], 1)
    assert whereabouts(Snapshot(state.inventory, work=Work())) == ("h1", ("h1",), [3000, 4000])


def test_a_snapshot_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        columns = weakref.ref(Snapshot(Inventory()).hosts)
        assert columns() is None
    finally:
        gc.enable()
