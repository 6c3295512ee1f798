import asyncio
import gc

import pytest
from hypothesis import HealthCheck, settings

from tests import stalls
from vmplan.simulation.clock import VirtualLoop

# The same examples on every run. `--hypothesis-profile thorough` tries many more, and fresh ones.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    stateful_step_count=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    """Async tests run on the virtual clock, unless they are marked `real_time`."""
    if item.get_closest_marker("real_time"):
        return {"real": asyncio.new_event_loop}
    return {"virtual": VirtualLoop}


def pytest_addoption(parser):
    parser.addoption("--rule", type=int, help="run the tests of one rule of docs/guarantees.md")
    parser.addoption("--stalls", action="store_true", help="find tests that need a quick machine")


@pytest.fixture(autouse=True)
def _stalls(request, monkeypatch):
    if request.config.getoption("stalls"):
        stalls.inject(monkeypatch)


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """No test sees the terminal or the database of whoever runs it."""
    terminal = "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"
    for name in (*terminal, "COLORTERM", "VMPLAN_DB", "VMPLAN_SHARD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture(autouse=True)
def _no_planner_fails(caplog):
    """The controller outlives a planner's fault, so a test would not notice one."""
    yield
    failed = [
        r for r in caplog.get_records("call") if str(r.msg).startswith("a planner has failed")
    ]
    if failed:
        raise failed[0].exc_info[1]


def pytest_collection_modifyitems(config, items):
    if (rule := config.getoption("rule")) is not None:
        items[:] = [i for i in items if any(rule in mark.args for mark in i.iter_markers("rule"))]


def pytest_collection_finish():
    gc.freeze()  # Or every full garbage collection would walk thousands of collected tests.
