"""The one widget of the app: it shows lines of rich text, and repaints only those that changed."""

from collections.abc import Callable

from rich.color import parse_rgb_hex
from rich.segment import Segment
from rich.terminal_theme import TerminalTheme
from rich.text import Text
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from vmplan import values

_PALETTE = [
    "#1c1c24",
    "#f0655a",
    "#6fcf7f",
    "#e8c55c",
    "#6c9ff2",
    "#cf8ae8",
    "#5cc8d8",
    "#d8d8d8",
    "#5c6270",
]
_RGB: list[tuple[int, int, int]] = [parse_rgb_hex(colour.removeprefix("#")) for colour in _PALETTE]
COLOURS = TerminalTheme((18, 18, 18), (224, 224, 224), _RGB[:8], [_RGB[8], *_RGB[1:8]])
"""The colours for rich's colour names. In Textual's own theme, red and magenta look the same."""


class Canvas(Widget):
    DEFAULT_CSS = "Canvas { height: 1fr; }"

    def __init__(self, draw: Callable[[int, int], list[Text]]) -> None:
        super().__init__()
        self._draw = draw
        self.lines: list[Text] = []

    def redraw(self) -> None:
        width, height = self.size
        before, self.lines = self.lines, self._draw(width, height) if width else []
        changed = [
            Region(0, y, width, 1)
            for y in range(height)
            if _appearance(before[y : y + 1]) != _appearance(self.lines[y : y + 1])
        ]
        if changed:
            self.refresh(*changed)

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else Text()
        # Names are checked when they come in. This is the last guard against escape codes.
        segments = [
            Segment(values.printable(segment.text), segment.style)
            for segment in Text.assemble(line).render(self.app.console)
        ]
        return Strip(segments).adjust_cell_length(self.size.width).apply_style(self.rich_style)


def _appearance(lines: list[Text]) -> list[object]:
    return [(line.plain, line.style, line.spans) for line in lines]
