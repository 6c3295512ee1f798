"""The lines around the body: the tabs above it, and the keys below."""

from collections.abc import Sequence

from rich.text import Text

TABS = "Overview", "Hosts", "VMs", "Actions", "Queues", "Events"


def tab_line(current: int, note: str, width: int) -> Text:
    """The tabs, with `note` at the right edge. A note that does not fit loses its start."""
    line = Text()
    for index, tab in enumerate(TABS):
        if index == current:
            line.append(f" {index + 1} {tab} ", "bold black on cyan")
        else:
            line.append(f" {index + 1}", "bold cyan").append(f" {tab} ")
    if (room := width - line.cell_len - 1) > 8:
        shown = Text(note if len(note) <= room else "…" + note[-room + 1 :], "dim")
        shown.align("right", room + 1)
        line.append_text(shown)
    return line


def key_lines(keys: Sequence[tuple[str, str]], width: int) -> list[Text]:
    """As many lines as the keys need, so that none is hidden."""
    lines = [Text()]
    for key, what in keys:
        shown = Text.assemble(" ", (key, "bold cyan"), f" {what} ")
        if lines[-1] and lines[-1].cell_len + shown.cell_len - 1 > width:
            lines.append(Text())
        lines[-1].append_text(shown)
    for line in lines:
        line.truncate(width, pad=True)
        line.style = "on #23262e"
    return lines
