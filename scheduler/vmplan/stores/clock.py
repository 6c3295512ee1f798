"""The controller's clock, which keeps a steady pace when the wall clock is stepped.

The process that owns the database starts at the wall clock's time, and counts monotonically from
there. With its commits it stores a *stamp*: its own time, and the readings of the machine's uptime,
the database server's clock and the wall clock. A console, or the next owner, uses the most reliable
of those to tell how much time has passed since.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from pathlib import Path

from vmplan.state.persistence.rows import dump, reading
from vmplan.state.persistence.tables import Row, Rows, setting
from vmplan.stores.lease import uptime

STAMP = "clock"
"""The name of the stamp's row in the settings table."""


class SteadyClock:
    """Wall time at the start, and monotonic from there."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        virtual = _virtual_clock(self._loop)
        self._steady = virtual or self._loop.time
        self._origin = 0 if virtual else time.time() - self._loop.time()

    def __call__(self) -> float:
        return self._origin + self._steady()

    def stamp(self, server_time: float | None) -> Row:
        return STAMP, dump({"time": self(), "clocks": _readings(self._loop, server_time)})


def stored_time(stored: Rows, server_time: float | None) -> float | None:
    """What the last owner's clock reads now. None if it left no stamp."""
    with reading():
        if (stamp := setting(stored, STAMP)) is None:
            return None
        readings = _readings(asyncio.get_running_loop(), server_time)
        best = next(name for name in readings if name in stamp["clocks"] or name == "wall")
        return float(stamp["time"] + max(0, readings[best] - stamp["clocks"][best]))


def _readings(loop: asyncio.AbstractEventLoop, server_time: float | None) -> dict[str, float]:
    """Each clock's reading, most reliable first. Uptime is steady, but only within one boot."""
    if virtual := _virtual_clock(loop):
        return {"wall": virtual()}
    readings = {}
    if boot := _this_boot():
        readings[f"uptime {boot}"] = uptime()
    if server_time is not None:
        readings["server"] = server_time
    readings["wall"] = time.time()
    return readings


def _virtual_clock(loop: asyncio.AbstractEventLoop) -> Callable[[], float] | None:
    """Under `vmplan.testing.run_virtual`, the clock that stands in for all of the machine's."""
    return getattr(loop, "wall_time", None)


@functools.cache
def _this_boot() -> str:
    """An ID shared by all processes that read the same uptime. Empty if the system has none."""
    offsets = Path("/proc/self/timens_offsets")  # A container may have an uptime of its own.
    try:
        words = [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
        if offsets.exists():
            words += offsets.read_text().split()
    except OSError:
        return ""
    return " ".join(words)
