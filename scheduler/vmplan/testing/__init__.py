"""Test helpers for programs that embed vmplan, and for drivers. They need no test framework."""

from vmplan.stores.memory import MemoryStore
from vmplan.testing.conformance import DriverConformance
from vmplan.testing.fake import FakeDriver

__all__ = ["DriverConformance", "FakeDriver", "MemoryStore"]
