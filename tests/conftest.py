import asyncio

from vmplan.simulation.clock import VirtualLoop


def pytest_asyncio_loop_factories(config, item):
    """Async tests run on the virtual clock, unless they are marked `real_time`."""
    if item.get_closest_marker("real_time"):
        return {"real": asyncio.new_event_loop}
    return {"virtual": VirtualLoop}
