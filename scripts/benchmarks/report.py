"""The result as a Markdown table or as JSON. A target is judged on the median."""

import importlib.metadata
import os
import platform
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import attrs

from benchmarks.release import VERSION

_PACKAGES = "vmplan", "aiosqlite", "anyio", "numpy", "huey", "dbos", "procrastinate"


@attrs.frozen
class Line:
    """One line of the table, with a figure from each run.

    The target, `least` or `most`, bounds the ratio to `others` if there are any, or else the
    figure. A line may have no target.
    """

    work: str
    unit: str
    figures: list[float]
    beside: str = ""
    others: list[float] = attrs.Factory(list)
    least: float | None = attrs.field(default=None, kw_only=True)
    most: float | None = attrs.field(default=None, kw_only=True)
    released: list[float] = attrs.field(factory=list, kw_only=True)
    """The last release's figures, if it was measured."""
    released_others: list[float] = attrs.field(factory=list, kw_only=True)
    """What they are set beside, if not `others`."""

    @property
    def ratios(self) -> list[float]:
        """Run by run, so that a slow spell of the machine falls on both sides."""
        pairs = zip(self.figures, self.others, strict=False)
        return [figure / other for figure, other in pairs if other]

    @property
    def met(self) -> bool | None:
        """None if the line has no target."""
        median = statistics.median(self.ratios or self.figures)
        if self.least is not None:
            return median >= self.least
        return None if self.most is None else median <= self.most

    def data(self, *, judged: bool) -> dict[str, object]:
        return {**attrs.asdict(self), "ratios": self.ratios, "met": self.met if judged else None}

    def cells(self, *, judged: bool) -> list[str]:
        beside = f"{self.beside}: {spread(self.others, self.unit)}" if self.beside else ""
        cells = [self.work, spread(self.figures, self.unit), beside, spread(self.ratios)]
        if self.met is None:
            return [*cells, "", "", self._of_release()]
        bound = f"at most {self.most:g}" if self.least is None else f"at least {self.least:g}"
        verdict = "yes" if self.met else "**no**"
        return [
            *cells,
            bound if self.others else f"{bound} {self.unit}",
            verdict if judged else "not judged",
            self._of_release(),
        ]

    def _of_release(self) -> str:
        old = Line("", self.unit, self.released, "", self.released_others or self.others)
        ratio = f", ratio {_rounded(statistics.median(old.ratios))}" if old.ratios else ""
        return spread(old.figures and [statistics.median(old.figures)], self.unit) + ratio


def spread(figures: list[float], unit: str = "") -> str:
    """The median, and the range if the figures differ."""
    if not figures:
        return ""
    median = f"{_rounded(statistics.median(figures))} {unit}".strip()
    if min(figures) == max(figures):
        return median
    return f"{median} ({_rounded(min(figures))} to {_rounded(max(figures))})"


def _rounded(figure: float) -> str:
    """A count in full, and a measurement to three digits."""
    if isinstance(figure, int):
        return f"{figure:,}"
    figure = float(f"{figure:.3g}")
    return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f}"


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


_HEADS = ["Work", "vmplan", "Beside", "Ratio", "Target", "Met", VERSION]
HEAD = table_row(_HEADS) + "\n" + "|---" * len(_HEADS) + "|"


def machine() -> str:
    """What the figures depend on. The load tells whether the machine was idle."""
    models = (
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith("model name")
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{memory:.0f} GiB, {_sync_seconds() * 1000:.2f} ms for a synced write, "
        f"load {os.getloadavg()[0]:.1f} at the start.\n"
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {versions}."
    )


def _sync_seconds() -> float:
    costs = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(25):
            began = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            costs.append(time.perf_counter() - began)
    return statistics.median(costs)
