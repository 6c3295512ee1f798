"""Titled lists of rows, fitted to a screen: long lines wrap, and a wide screen has two columns."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
from rich.text import Text

from vmplan.console.layout import Row, cut, side_by_side, wrapped
from vmplan.plan.action import Action

_WIDEST_SCREEN = 1_000
"""Any greater width is that of a pipe."""
_PIPED_RULE_WIDTH = 100
_TWO_COLUMNS = 150
_GAP = 3
_LINES_A_ROW = 3


class Subject(NamedTuple):
    """What a row is about. It decides what `vmplan top` opens, and which keys apply."""

    vm: str | None = None
    host: str | None = None
    action: int | None = None
    plan: int | None = None
    """Set only for a plan that awaits approval."""
    queue: str | None = None
    cluster: str | None = None


Entries = list[tuple[Subject, Row]]


def subject_of(action: Action, *, is_open: bool) -> Subject:
    """The subject of an action's row: its VM or else its host, and its ID while it is open."""
    host = None if action.vm else action.host
    return Subject(action.vm or None, host, action.id if is_open else None)


@attrs.frozen
class Section:
    title: str
    entries: Entries
    total: int
    """How many entries exist, which may be more than are given."""
    style: str = ""
    optional: bool = attrs.field(default=False, kw_only=True)
    """Whether it is left out while it has no entries."""
    low_priority: bool = attrs.field(default=False, kw_only=True)
    """Whether it is left out if another section would otherwise get fewer than two rows."""


def laid_out(
    sections: Sequence[Section], width: int, height: int, ascii_only: bool = False
) -> list[Text]:
    """Lay out sections in one column, or in two if the screen is wide and one would not fit."""
    lengths = [1 + len(section.entries) for section in sections]
    if not _TWO_COLUMNS <= width <= _WIDEST_SCREEN or sum(lengths) <= height:
        return column(sections, width, height, ascii_only)
    ends = list(itertools.accumulate(min(length, height // 2) for length in lengths))
    middle = 1 + min(range(len(ends)), key=lambda index: abs(2 * ends[index] - ends[-1]))
    half = (width - _GAP) // 2
    left, right = (
        column(s, half, height, ascii_only) for s in (sections[:middle], sections[middle:])
    )
    return side_by_side(left, right, half + _GAP)


def column(
    sections: Sequence[Section], width: int, height: int, ascii_only: bool = False
) -> list[Text]:
    """Lay out sections one under another, sharing `height` lines between them."""
    sections = [section for section in sections if section.total or not section.optional]
    # On a short screen, empty sections are dropped to leave room for the others' rows.
    if height < sum(1 + len(section.entries) for section in sections):
        sections = [section for section in sections if section.total]
    for last in [section for section in reversed(sections) if section.low_priority]:
        if height < _lines_needed(sections):
            sections = [section for section in sections if section is not last]

    @functools.cache
    def body(index: int, rows: int) -> list[list[Text]]:
        first = [row for _, row in sections[index].entries[:rows]]
        return wrapped(first, width - 1, _LINES_A_ROW, ascii_only)

    wanted = [sum(map(len, body(index, height))) for index in range(len(sections))]
    lines = []
    for index, share in enumerate(share_lines(height - len(sections), wanted)):
        starts = itertools.accumulate(map(len, body(index, height)), initial=0)
        rows = body(index, sum(start < share for start in starts))
        lines.append(_title(sections[index], len(rows), width, ascii_only))
        flat = [line for row in rows for line in row]
        if len(flat) > share:
            flat[share - 1 :] = [cut(flat[share - 1] + " " * width, width - 1, ascii_only)]
        lines += [Text(" ") + line for line in flat]
    return lines


def rule(title: Text, width: int, ascii_only: bool = False) -> Text:
    """A title, followed by a horizontal line."""
    length = (width if width <= _WIDEST_SCREEN else _PIPED_RULE_WIDTH) - title.cell_len - 1
    return Text.assemble(title, (" " + ("-" if ascii_only else "─") * length, "dim"))


def _lines_needed(sections: Sequence[Section]) -> int:
    return sum(1 + min(1 if each.low_priority else 2, len(each.entries)) for each in sections)


def share_lines(lines: int, wanted: Sequence[int]) -> list[int]:
    """Hand out the lines round-robin, so that a long section never crowds out a short one."""
    shares = [0] * len(wanted)
    while lines > 0 and (unfinished := [i for i, n in enumerate(wanted) if shares[i] < n]):
        for index in unfinished[:lines]:
            shares[index] += 1
        lines -= len(unfinished)
    return shares


def _title(section: Section, shown: int, width: int, ascii_only: bool) -> Text:
    if not section.total:
        return rule(Text(f"{section.title}: none", "dim"), width, ascii_only)
    title = Text.assemble((section.title, f"bold {section.style}"))
    if shown < section.total:
        title.append(f" ({shown} of {section.total:,})")
    return rule(title, width, ascii_only)
