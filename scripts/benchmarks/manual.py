"""Writes figures into the manual, between the lines `<!-- figures: NAME -->` and `<!-- end -->`."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.report import Line, spread, table_row
from benchmarks.trial import require

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "simulation.md"


def rewrite(page: Path, name: str, text: str) -> None:
    start, end = f"<!-- figures: {name} -->", "<!-- end -->"
    block = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.S)
    renewed, found = block.subn(lambda _: f"{start}\n\n{text}\n\n{end}", page.read_text("utf-8"))
    require(found == 1, f"{page} must have {start} once")
    page.write_text(renewed, encoding="utf-8")


def pivoted(heads: list[str], lines: list[Line]) -> str:
    """A table of lines whose work reads `label: label: column`. `heads` are those of the labels."""
    rows: defaultdict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for line in lines:
        *labels, column = line.work.split(": ")
        rows[tuple(labels)][column] = spread(line.figures, line.unit)
    heads = [*heads, *next(iter(rows.values()))]
    table, above = [table_row(heads), "|---" * len(heads) + "|"], ""
    for (first, *labels), cells in rows.items():
        table.append(table_row(["" if first == above else first, *labels, *cells.values()]))
        above = first
    return "\n".join(table)


def replay(lines: list[Line]) -> str:
    line = {each.work: each for each in lines}
    started, requested = line["The trace: started"].figures[0], line["The trace: started"].others[0]
    cells = [f"{started:,} of {requested:,}"]
    for work in "Simulated wait, p50", "Simulated wait, p95", "The replay", "Peak memory meanwhile":
        cells.append(spread(line[work].figures, line[work].unit) if work in line else "never")
    heads = ["VMs started", "simulated wait, median", "95th percentile", "real time", "memory"]
    return "\n".join([table_row(heads), "|---" * len(heads) + "|", table_row(cells)])


BLOCKS = {
    "farm": partial(pivoted, ["case", "step"]),
    "wait": partial(pivoted, ["rules"]),
    "alibaba": replay,
}
"""For each row of the benchmarks whose figures are on `PAGE`, how they are written."""
