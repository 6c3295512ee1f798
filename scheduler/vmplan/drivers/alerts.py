"""The alerts that a driver's polling shows in `vmplan status`."""

from vmplan.runtime.controller import Controller


class AlertCache:
    """Sends an alert only when its text changes, so that a poll with no news writes nothing.

    A source's first text is always sent, which clears what an earlier process left.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._texts: dict[str, str] = {}

    def last(self, source: str) -> str | None:
        """The text that was last sent for a source, if any was."""
        return self._texts.get(source)

    async def show(self, source: str, text: str) -> None:
        """Replace a source's alert. An empty text clears it."""
        if self.last(source) != text:
            await self._controller.alert(source, text)
            self._texts[source] = text
