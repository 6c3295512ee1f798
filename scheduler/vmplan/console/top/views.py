"""The screens other than plain lists: the first screen, an opened page, and the help."""

import itertools

from rich.text import Text

from vmplan.console.layout import cut, side_by_side
from vmplan.console.sections import Subject, rule, share_lines
from vmplan.console.top.index import Item
from vmplan.console.top.list_view import EventLog, ListView, highlighted
from vmplan.console.top.pages import Page
from vmplan.console.top.tables import SORT_KEY

_EVENTS_PANE_WIDTH = 180
_HELP = {
    "Looking": {
        "1 to 6, tab": "go to a list; or by its name, as in :vms",
        "↑ ↓ j k": "move the cursor; also page up, page down, home and end",
        "enter, esc": "open the VM, host, plan or queue under the cursor; go back",
        "/": "filter: each word must be in the row. !word must not, and host=h1 is exact",
        "< >, I": "sort by another column; reverse the order",
        "t": "change the time that the charts show",
        "q": "quit",
    },
    "Acting (what is disruptive shows its preview, and asks first)": {
        "d, c, u": "drain a host; cordon it; put it back in service",
        "F": "confirm that a host is powered off, so that its VMs start elsewhere",
        "b": "rebalance a host's cluster",
        "m, x, s": "move a VM; stop it; start it",
        "r": "try a failed VM again",
        "A": "abort an action, or a VM's next one",
        "a, C": "approve a proposed plan; cancel it",
        "p": "pause all dispatch, or resume it",
    },
}


class Overview(ListView):
    """The first screen: the lines that the feed has rendered, above the list of trouble."""

    def __init__(self, events: EventLog) -> None:
        super().__init__("Waits and trouble")
        self.upper: list[Text] = []
        self.totals: dict[str, int] = {}
        self._events = events
        self._room = 0

    def lines(self, width: int, height: int, now: float) -> list[Text]:
        upper = self.upper[: max(height - 3, 0)]
        room, beside = height - len(upper), width >= _EVENTS_PANE_WIDTH
        own = width * 3 // 5 if beside else width
        if room - 1 != self._room:
            self._room, self._rows = room - 1, None
        lower = [rule(self._title(len(self._found())), own)]
        if self._found():
            lower += self._table(own, max(self._room, 1), now)[1:]
        else:
            self._selected = None
        if beside:
            lower = side_by_side(lower, self._events.latest(width - own - 3, room, now), own + 3)
        elif room - len(lower) >= 3:
            lower += self._events.latest(width, room - len(lower), now)
        return upper + lower

    def _title(self, found: int) -> Text:
        if self.filter or not self.totals:
            return super()._title(found)
        kinds = ", ".join(f"{count:,} {word}" for word, count in self.totals.items())
        return Text.assemble((self.title, "bold"), f"  {kinds}")

    def _arranged(self) -> list[Item]:
        """The first screenful has some of every kind, so that no kind hides the others."""
        rows = super()._arranged()
        if self._index.head or self._index.inverted:
            return rows
        kinds = [list(kind) for _, kind in itertools.groupby(rows, lambda row: row[1][SORT_KEY][0])]
        shares = list(zip(kinds, share_lines(self._room, list(map(len, kinds))), strict=True))
        first = [row for kind, share in shares for row in kind[:share]]
        return first + [row for kind, share in shares for row in kind[share:]]


class PageView:
    """A page that scrolls. If it has selectable rows, a cursor moves between them."""

    def __init__(self, title: str, opened: Subject | None = None, page: Page | None = None) -> None:
        self.title = title
        self.opened = opened
        """The subject that the feed renders the page for. None for a fixed page."""
        self.page = page
        self._top = 0
        self._selected: Subject | None = None

    @classmethod
    def of(cls, about: Subject) -> "PageView":
        what, name = next(field for field in about._asdict().items() if field[1])
        return cls(f"{'VM' if what == 'vm' else what.title()} {name}", about)

    @property
    def subjects(self) -> list[Subject]:
        if self.page is None:
            return []
        line = self._line()
        return [self.page.about] if line is None else [self.page.subjects[line], self.page.about]

    def move(self, rows: int) -> None:
        if self.page is None:
            return
        starts, line = list(self.page.subjects), self._line()
        index = (-1 if line is None else starts.index(line)) + rows
        if starts and index >= 0:
            self._selected = self.page.subjects[starts[min(index, len(starts) - 1)]]
        else:
            self._selected, self._top = None, self._top + rows

    def lines(self, width: int, height: int, now: float) -> list[Text]:
        title, room = Text(self.title, "bold"), max(height - 1, 1)
        if self.page is None:
            return [rule(title, width), Text(" working on it…", "dim")]
        lines = [cut(Text.assemble(" ", each), width) for each in self.page.lines]
        if (line := self._line()) is not None:
            lines[line] = highlighted(lines[line], width)
            after = next((start for start in self.page.subjects if start > line), len(lines))
            self._top = min(max(self._top, after - room), line)
        self._top = max(0, min(self._top, len(lines) - room))
        if (below := len(lines) - self._top - room) > 0:
            title.append(f"  ↓ {below:,} more", "not bold yellow")
        return [rule(title, width), *lines[self._top : self._top + room]]

    def _line(self) -> int | None:
        """The line of the selected row. None if that row has left the page."""
        if self.page is None or self._selected is None:
            return None
        rows = self.page.subjects.items()
        wanted = self._selected.vm, self._selected.host
        return next((n for n, each in rows if (each.vm, each.host) == wanted), None)


def help_page(width: int) -> Page:
    page = Page(width)
    for title, keys in _HELP.items():
        page.write(Text(title, "bold"))
        page.table([(Text(f"{key:11}", "bold cyan"), what) for key, what in keys.items()])
    return page
