"""The Textual app: the screen's frame, and what each key does."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType

from vmplan.console.layout import cut, hanging, side_by_side
from vmplan.console.sections import Subject
from vmplan.console.top import operations
from vmplan.console.top.acting import CommandFlow, Operators, Question
from vmplan.console.top.canvas import COLOURS, Canvas
from vmplan.console.top.feed import Feed, FeedUpdate, Viewport
from vmplan.console.top.frame import key_lines, tab_line
from vmplan.console.top.list_view import EventLog, ListView
from vmplan.console.top.operations import Shortcut
from vmplan.console.top.prompt import Prompt
from vmplan.console.top.trends import SPANS
from vmplan.console.top.views import Overview, PageView, help_page
from vmplan.console.top.worker import Worker
from vmplan.errors import VmplanError
from vmplan.state.commands.moves import Move

_INTERVAL = 1.0
_FRAME = 3
"""The lines above and below the body, when the keys take one."""
_MIN_WIDTH = 12
"""On a narrower screen, lines are drawn at this width and cut."""
_SIDE_PANE_WIDTH = 180
_TABS_WITH_SIDE_PANE = "hosts", "vms", "queues"
_ALL = 10**9
_STEPS = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -_ALL, "g": -_ALL, "end": _ALL, "G": _ALL}


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", priority=True),
        Binding("ctrl+z", "suspend_process", priority=True),
    ]

    def __init__(self, feed: Worker[Feed], operators: Operators | None, name: str) -> None:
        """Without `operators`, the console is read-only."""
        super().__init__()
        self.ansi_theme_dark = COLOURS
        self._feed, self._database = feed, name
        self._commands = operators and CommandFlow(
            operators, lambda task: self.run_worker(task).cancel, self._on_command_change
        )
        log = EventLog("Events")
        self._overview = Overview(log)
        self._lists: dict[str, ListView] = {
            "overview": self._overview,
            "hosts": ListView("Hosts"),
            "vms": ListView("VMs"),
            "actions": ListView("Actions"),
            "queues": ListView("Queues"),
            "events": log,
        }
        self._tab = "overview"
        self._pages: list[PageView] = []
        self._side: PageView | None = None
        self._prompt: Prompt | None = None
        self._update: FeedUpdate | None = None
        self._outage = ""
        self._hint = Text()
        """Why the last key did nothing."""
        self._quitting = False
        self._seconds: int | None = None
        self._look_now, self._stale_page = asyncio.Event(), asyncio.Event()
        self._canvas = Canvas(self._draw)

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        self.run_worker(self._follow())
        self.run_worker(self._fill_pages())

    async def on_load(self) -> None:
        if not self.is_headless:  # Exit cleanly on a signal, to restore the terminal's modes.
            for number in signal.SIGTERM, signal.SIGHUP:
                asyncio.get_running_loop().add_signal_handler(number, self.exit)

    def on_resize(self) -> None:
        self._look_now.set()

    async def _follow(self) -> None:
        while True:
            began = time.monotonic()
            self._look_now.clear()
            await self.look()
            with contextlib.suppress(TimeoutError):
                # On a large cloud, leave the controller most of the processor.
                pause = min(max(_INTERVAL, 3 * (time.monotonic() - began)), 3 * _INTERVAL)
                await asyncio.wait_for(self._look_now.wait(), pause)

    async def look(self) -> None:
        """Catch up with the database."""
        visible: Any = self._lists[self._tab].on_screen
        opened = [page.opened.vm for page in self._pages if page.opened and page.opened.vm]
        viewport = Viewport(
            max(self.size.width, _MIN_WIDTH),
            max(self.size.height - _FRAME, _MIN_WIDTH // 2),
            self._seconds,
            vms=[*opened, *(visible if self._tab == "vms" else ())],
            actions=visible if self._tab == "actions" else (),
        )
        try:
            self._update = update = await self._feed.call(Feed.look, viewport)
        except VmplanError as error:
            cause = str(error).removeprefix(f"{self._database}: ")
            self._outage = f"out of date, and trying again: {cause}"
        else:
            self._outage = ""
            self._overview.upper, self._overview.totals = update.overview, update.troubles
            for name, delta in update.lists.items():
                self._lists[name].apply(delta)
            self._stale_page.set()
            if self._commands:
                self._commands.withdraw_if_stale()
        self._canvas.redraw()

    def _on_command_change(self, sent: bool) -> None:
        if sent:
            self._look_now.set()
        if self._quitting and self._commands and not self._commands.unanswered:
            self.exit(message=self._commands.message)
        self._canvas.redraw()

    async def _fill_pages(self) -> None:
        """Keep the open page up to date, or else the side pane."""
        while True:
            await self._stale_page.wait()
            self._stale_page.clear()
            view, width = self._pages[-1] if self._pages else self._side, self.size.width
            if view is not None and view.opened is not None:
                room = width if self._pages else width - _list_width(width) - 3
                with contextlib.suppress(VmplanError):  # The next `look` reports the error.
                    view.page = await self._feed.call(Feed.page, view.opened, room - 1)
                self._canvas.redraw()

    def _body(self, width: int, height: int, now: float) -> list[Text]:
        """The current list or page. On a wide screen, a side pane shows the selected row."""
        about = self._openable()
        if (
            self._pages
            or width < _SIDE_PANE_WIDTH
            or self._tab not in _TABS_WITH_SIDE_PANE
            or about is None
        ):
            self._side = None
            return self._view.lines(width, height, now)
        if self._side is None or self._side.opened != about:
            self._side = PageView.of(about)
            self._stale_page.set()
        own = _list_width(width)
        side = self._side.lines(width - own - 3, height, now)
        return side_by_side(self._view.lines(own, height, now), side, own + 3)

    @property
    def _view(self) -> ListView | PageView:
        return self._pages[-1] if self._pages else self._lists[self._tab]

    @property
    def _question(self) -> Question | None:
        return self._commands.question if self._commands else None

    def _draw(self, width: int, height: int) -> list[Text]:
        update, now = self._update, self._update.now if self._update else 0
        head = update.headline if update else Text.assemble(("vmplan  ", "bold"), "loading…")
        if self._outage:
            head = Text(self._outage, "bold red")
        if self._commands is None:
            head = Text.assemble((" read-only ", "bold black on yellow"), " ", head)
        top = [head, tab_line(list(self._lists).index(self._tab), self._database, width)]
        message = self._message()
        message_lines = hanging(message, 0, width, 3) if message else []
        self._lists[self._tab].clamp_cursor()
        foot = [*message_lines, *key_lines(list(self._key_hints()), width)]
        room = max(height - len(top) - len(foot), 0)
        asked = self._question.view.lines(width, room, now) if self._question else []
        body = self._body(width, room, now) if update else []
        body = [*body, *[Text()] * room][: room - len(asked)]
        if asked:
            body = [Text(line.plain, "bright_black") for line in body]
        return [cut(line, width) for line in (*top, *body, *asked, *foot)]

    def _message(self) -> Text:
        """The line above the keys: a prompt, a command's answer, or why a key did nothing."""
        if self._prompt is not None:
            return self._prompt.line()
        if self._commands is not None and self._commands.message:
            return self._commands.message
        return self._hint

    def _key_hints(self) -> Iterator[tuple[str, str]]:
        """The keys that work at present, each with a word for what it does."""
        if self._prompt is not None:
            if self._prompt.choices:
                yield "tab", "complete"
            yield from (("enter", "accept"), ("esc", "cancel"))
        elif self._question is not None:
            yield from (("y", "yes"), ("n", "no")) if self._question.command else [("esc", "close")]
        else:
            if self._openable():
                yield "enter", "open"
            yield from ((key.key, key.verb) for key in self._keys())
            yield from [("esc", "back")] if self._pages else (("/", "filter"), ("< >", "sort"))
            yield from (("?", "help"), ("q", "quit"))

    def _keys(self) -> list[Shortcut]:
        if self._commands is None or self._update is None:
            return []
        subjects = self._view.subjects
        pause = operations.RESUME if self._update.paused else operations.PAUSE
        return [*(key for key in operations.KEYS if key.target(subjects)), pause]

    def _openable(self) -> Subject | None:
        """What Enter would open."""
        about = next(iter(self._view.subjects), Subject())
        if about.vm or about.host:
            found = Subject(vm=about.vm, host=about.host)
        else:
            found = Subject(plan=about.plan, queue=about.queue)
        is_open = self._pages and self._pages[-1].opened == found
        return found if any(found) and not is_open else None

    def on_key(self, event: events.Key) -> None:
        event.prevent_default()
        key = event.character if event.is_printable and event.character else event.key
        self._hint = Text()
        if commands := self._commands:
            commands.message = Text()
        page = max(self.size.height - 2 * _FRAME, 1)
        if self._prompt is not None:
            if self._prompt.press(key):
                self._prompt = None
        elif step := {**_STEPS, "pageup": -page, "pagedown": page}.get(key):
            (self._question.view if self._question else self._view).move(step)
        elif commands and commands.question:
            commands.answer(key)
        elif commands and (found := next((k for k in self._keys() if k.key == key), None)):
            self._act(commands, found)
        elif why := operations.why_unavailable(key, read_only=commands is None):
            self._hint = Text(why, "yellow")
        else:
            self._navigate(key)
        self._canvas.redraw()

    def on_paste(self, event: events.Paste) -> None:
        if self._prompt is not None:
            self._prompt.paste(event.text)
            self._canvas.redraw()

    def _navigate(self, key: str) -> None:
        tabs, view = list(self._lists), self._view
        numbers = {str(number): tab for number, tab in enumerate(tabs, 1)}
        step = {"tab": 1, "right": 1, "shift+tab": -1, "left": -1}.get(key, 0)
        if step or key in numbers:
            self._go_to(numbers.get(key) or tabs[(tabs.index(self._tab) + step) % len(tabs)])
        elif key == ":":
            self._prompt = Prompt(":", ", ".join(tabs), self._go_to, choices=tabs)
        elif key == "q" and self._commands and self._commands.unanswered:
            self._quitting = True
            self._commands.message = Text("quitting once the command is answered; Ctrl-C quits now")
        elif key == "q":
            self.exit()
        elif key == "t" and self._update is not None:
            shown = self._seconds or self._update.seconds
            self._seconds = SPANS[(SPANS.index(shown) + 1) % len(SPANS)]
            self._look_now.set()
        elif key == "?" and view.title != "Keys":
            self._pages.append(PageView("Keys", page=help_page(self.size.width - 1)))
        elif key == "enter" and (about := self._openable()):
            self._pages.append(PageView.of(about))
            self._stale_page.set()
        elif isinstance(view, PageView):
            if key in ("escape", "backspace"):
                self._pages.pop()
                self._stale_page.set()
        elif key == "/":
            self._prompt = _filter_prompt(view)
        elif key == "escape":
            view.set_filter("")
        elif key in ("<", ">"):
            view.sort_by_next(1 if key == ">" else -1)
        elif key == "I":
            view.invert()

    def _go_to(self, start: str | None) -> None:
        if start and (tab := next((tab for tab in self._lists if tab.startswith(start)), None)):
            self._tab, self._pages = tab, []

    def _act(self, commands: CommandFlow, key: Shortcut) -> None:
        view, width = self._view, self.size.width - 1
        if key.field and isinstance(view, ListView) and view.take_cursor_shift():
            commands.message = Text("another row has come under the cursor; press again", "yellow")
            return
        target: Any = key.target(view.subjects) if key.field else None
        name = f"#{target}" if key.field == "action" else target or "all dispatch"
        verb = "Approve plan" if key.verb == "approve" else key.verb.capitalize()
        title = f"{verb} {name}"

        def subject_state() -> str:
            rows = self._lists.get(f"{key.field}s")
            return rows.state_of(target) if rows and key.field != "action" else ""

        if key is operations.MOVE:

            def move(host: str | None) -> None:
                if host is not None:
                    where = f" to {host}" if host else ""
                    commands.ask(
                        title + where, lambda: Move(target, host or None), subject_state, width
                    )

            hint, hosts = "a host, or nothing to let vmplan choose", self._lists["hosts"].names()
            self._prompt = Prompt(f"{title} to: ", hint, move, choices=hosts)
        # With no controller running, a command is queued and runs much later, so always confirm it.
        elif key.asks or not (self._update and self._update.alive):
            commands.ask(title, lambda: key.command(target), subject_state, width)
        else:
            commands.send(title, key.command(target))


def _list_width(width: int) -> int:
    return width - max(width * 2 // 5, 82)


def _filter_prompt(view: ListView) -> Prompt:
    before = view.filter

    def done(text: str | None) -> None:
        view.set_filter(before if text is None else text)

    return Prompt("/", "words, !word or column=value", done, changed=view.set_filter)
