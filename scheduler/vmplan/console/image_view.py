"""The images as a table, and the hosts' copies of one image."""

from collections.abc import Sequence

from rich.text import Text

from vmplan.console.action_view import why_open
from vmplan.console.layout import Row, table
from vmplan.console.styles import STYLES
from vmplan.plan.states import FINAL
from vmplan.state.queries.images import ImageCopy, ImageStatus
from vmplan.state.state import State
from vmplan.values import span


def image_table(images: Sequence[ImageStatus], state: State) -> list[Row]:
    timed_out = any(image.unknown for image in images)
    rows = [
        (
            Text(image.image, "bold"),
            f"{image.cached:,}/{len(state.inventory.hosts):,}",
            f"{image.downloading:,}",
            f"{image.queued:,}",
            f"{image.unknown:,}" if timed_out else "",
        )
        for image in images
    ]
    return table(("image", "hosts", "downloading", "queued", "unknown" if timed_out else ""), rows)


def copy_table(copies: Sequence[ImageCopy], state: State, now: float) -> list[Row]:
    rows = [
        (
            Text(copy.host, "bold"),
            Text(copy.state, STYLES.get(copy.state, "")),
            _note(copy, state, now),
        )
        for copy in copies
    ]
    return table(("host", copies[0].image, ""), rows)


def _note(copy: ImageCopy, state: State, now: float) -> str:
    if (record := copy.prefetch) is None:
        unschedulable = state.inventory.hosts[copy.host].status.unschedulable
        return f"{copy.host} is {unschedulable}" if unschedulable and copy.state == "absent" else ""
    age = span(now - record.changed_at)
    if record.state in FINAL:
        return f"#{record.action.id} ended in {record.state} {age} ago: {record.detail}"
    return f"#{record.action.id} for {age}: {why_open(state, record, now)}"
