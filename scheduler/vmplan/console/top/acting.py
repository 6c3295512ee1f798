"""The path from a key to a command: preview it, ask for confirmation, send it, show the answer."""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import attrs
from rich.text import Text

from vmplan.console.top.operations import Operator
from vmplan.console.top.pages import Page
from vmplan.console.top.views import PageView
from vmplan.console.top.worker import Worker
from vmplan.errors import VmplanError
from vmplan.state.commands.base import ConsoleCommand

CommandFactory = Callable[[], ConsoleCommand[Any]]
"""Builds a command. It is called in the preview, which shows any error in its arguments."""


class Operators(NamedTuple):
    """Separate workers, so that a command never waits behind a preview."""

    previews: Worker[Operator]
    commands: Worker[Operator]


@attrs.define
class Question:
    view: PageView
    subject_state: Callable[[], str]
    """Returns the state of its VM or host. If that changes, the question is withdrawn."""
    state_when_asked: str
    command: ConsoleCommand[Any] | None = None
    """What a yes sends, once its preview is on the screen."""


class CommandFlow:
    def __init__(
        self,
        operators: Operators,
        start: Callable[[Coroutine[Any, Any, None]], Callable[[], None]],
        changed: Callable[[bool], None],
    ) -> None:
        """`start` runs a coroutine as a task, and returns a function that cancels it.

        `changed` is called with False when a preview is ready, and with True when an answer comes.
        """
        self.question: Question | None = None
        self.message = Text()
        self.unanswered = 0
        self._operators, self._start, self._changed = operators, start, changed
        self._stop_preview: Callable[[], None] = lambda: None

    def ask(
        self, title: str, command: CommandFactory, subject_state: Callable[[], str], width: int
    ) -> None:
        self.question = question = Question(PageView(f"{title}?"), subject_state, subject_state())

        async def preview() -> None:
            try:
                found = await self._operators.previews.call(Operator.preview, command(), width)
                question.view.page, question.command = found
            except VmplanError as error:
                question.view.page = Page(width).write(Text(str(error), "red"))
            self._changed(False)

        self._stop_preview = self._start(preview())

    def answer(self, key: str) -> None:
        """Take a key as the answer. Any key but y is a no, so a mistyped word cannot confirm."""
        assert self.question is not None
        if key == "y" and self.question.view.page is None:
            return
        question = self._close()
        if key == "y" and (command := question.command) is not None:
            self.send(question.view.title.removesuffix("?"), command)

    def withdraw_if_stale(self) -> None:
        if (
            self.question
            and (found := self.question.subject_state()) != self.question.state_when_asked
        ):
            title = self._close().view.title
            self.message = Text(f'"{title}" is withdrawn: it is {found or "gone"} now', "yellow")

    def send(self, title: str, command: ConsoleCommand[Any]) -> None:
        self.message = Text(f"{title}…", "dim")
        self.unanswered += 1

        async def send() -> None:
            try:
                self.message = await self._operators.commands.call(Operator.send, command)
            except VmplanError as error:
                self.message = Text(str(error), "red")
            self.unanswered -= 1
            self._changed(True)

        self._start(send())

    def _close(self) -> Question:
        question, self.question = self.question, None
        assert question is not None
        self._stop_preview()
        return question
