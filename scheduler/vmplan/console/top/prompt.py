"""A one-line input. It gets its keys from the app's own handler, so fast typing loses none."""

from collections.abc import Callable, Sequence

import attrs
from rich.text import Text

from vmplan import values


@attrs.define
class Prompt:
    label: str
    hint: str
    done: Callable[[str | None], None]
    """Gets the text at enter, and None at escape."""
    text: str = ""
    changed: Callable[[str], None] = lambda _: None
    choices: Sequence[str] = ()
    """What tab completes."""

    def press(self, key: str) -> bool:
        """Returns whether the input is over."""
        if key in ("enter", "escape"):
            self.done(self.text.strip() if key == "enter" else None)
            return True
        if key == "tab":
            self._set(self._completed())
        elif key == "backspace":
            self._set(self.text[:-1])
        elif key == "ctrl+u":
            self._set("")
        elif len(key) == 1:
            self._set(self.text + key)
        return False

    def paste(self, text: str) -> None:
        self._set(self.text + values.printable(text.strip()))

    def line(self) -> Text:
        rest = self._completed()[len(self.text) :] if self.text else self.hint
        return Text.assemble((self.label, "bold yellow"), self.text, ("▏", "bold"), (rest, "dim"))

    def _completed(self) -> str:
        return min((c for c in self.choices if c.startswith(self.text)), default=self.text)

    def _set(self, text: str) -> None:
        if text != self.text:
            self.text = text[: values.MAX_NAME]
            self.changed(self.text)
