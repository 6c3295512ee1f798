"""Writes figures into the manual, between the lines `<!-- figures: NAME -->` and `<!-- end -->`."""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks.never_started import Verdict
from benchmarks.report import Line, spread, table_row
from benchmarks.trial import python, require
from benchmarks.waits import FARMS

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "results.md"


def rewrite(page: Path, name: str, text: str) -> None:
    start, end = f"<!-- figures: {name} -->", "<!-- end -->"
    block = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.S)
    renewed, found = block.subn(lambda _: f"{start}\n\n{text}\n\n{end}", page.read_text("utf-8"))
    require(found == 1, f"{page} must have {start} once")
    page.write_text(renewed, encoding="utf-8")


def pivoted(lines: list[Line]) -> str:
    """A table of lines whose work reads `row: column`."""
    rows: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for line in lines:
        label, column = line.work.split(": ")
        rows[label][column] = spread(line.figures, line.unit)
    heads = ["", *next(iter(rows.values()))]
    return _table(heads, *([label, *cells.values()] for label, cells in rows.items()))


def replay(lines: list[Line]) -> str:
    line = {each.work: each for each in lines}
    started, requested = line["The trace: started"].figures[0], line["The trace: started"].others[0]
    heads, cells = ["VMs started, simulated"], [f"{started:,} of {requested:,}"]
    for verdict in Verdict:
        count = line[f"Never started, simulated: {verdict}"]
        heads.append(verdict if count.most is None else f"{verdict} (target: {count.most:g})")
        cells.append(spread(count.figures))
    for work in "Simulated wait, p50", "Simulated wait, p95", "The replay", "Peak memory meanwhile":
        cells.append(spread(line[work].figures, line[work].unit) if work in line else "never")
    heads += ["simulated wait, median", "95th percentile", "real time", "memory"]
    return _table(heads, cells)


def _table(heads: list[str], *rows: list[str]) -> str:
    return "\n".join([table_row(heads), "|---" * len(heads) + "|", *map(table_row, rows)])


BLOCKS = dict.fromkeys([*FARMS, "wait"], pivoted) | {"alibaba": replay}
"""For each row of the benchmarks whose figures are on `PAGE`, how they are written."""


def renew(row: str, lines: list[Line]) -> None:
    """Write a row's figures. The pictures go with those of the demo's farm."""
    rewrite(PAGE, row, BLOCKS[row](lines))
    if row == "farm":
        python(str(ROOT / "scripts" / "picture"), folder=ROOT)
