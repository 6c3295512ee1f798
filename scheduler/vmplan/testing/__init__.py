"""Test helpers for programs that embed vmplan, and for drivers. They need no test framework."""

from vmplan.stores.memory import MemoryStore
from vmplan.testing.clock import run_virtual
from vmplan.testing.conformance import DriverConformance
from vmplan.testing.fake import FakeDriver
from vmplan.testing.flaky import Flaky
from vmplan.testing.guests import Guest

__all__ = ["DriverConformance", "FakeDriver", "Flaky", "Guest", "MemoryStore", "run_virtual"]
