import gc
import weakref

from vmplan.cluster.inventory import Inventory
from vmplan.planners.snapshot import Snapshot


def test_a_view_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        columns = weakref.ref(Snapshot(Inventory()).hosts)
        assert columns() is None
    finally:
        gc.enable()
