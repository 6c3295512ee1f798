import gc
import weakref

from vmplan.cluster.inventory import Inventory


def test_a_view_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        columns = weakref.ref(Inventory().snapshot().hosts)
        assert columns() is None
    finally:
        gc.enable()
