"""A drain's progress, blockers and failures, and its preview. All views use this wording."""

from typing import TYPE_CHECKING

from rich.text import Text

from vmplan.console.action_view import progress_note
from vmplan.console.layout import Row, table
from vmplan.console.styles import STYLES
from vmplan.state.queries.drain import Blocker, DrainFailure, DrainStatus
from vmplan.state.queries.explain import failed
from vmplan.values import counted, some, span

if TYPE_CHECKING:  # It imports the whole runtime, which `vmplan status` does not need.
    from vmplan.simulation.preview import DrainPreview


def drain_progress(drain: DrainStatus) -> Text:
    """What a drain is doing. It does not read `blockers`, which take a search to find."""
    word, what = str(drain.progress), drain_moves(drain)
    if word == "moving" and not what:
        again = some({f.record.action.vm: None for f in drain.failures if f.retry_at is not None})
        word, what = "waiting", f"to try {again} again" if again else ""
    elif word == "blocked" and what:
        what = f"with {what} unfinished"
    return Text.assemble((word, STYLES[drain.progress]), f" {what}" if what else "")


def lasting_blockers(drain: DrainStatus, now: float) -> list[Blocker]:
    """A drain's blockers, except the VMs in a backoff, which are shown as failures."""
    backing_off = {f.record.action.vm for f in drain.failures if (f.retry_at or 0) > now}
    return [blocker for blocker in drain.blockers if blocker.vm not in backing_off]


def drain_failure(failure: DrainFailure, drain: DrainStatus, now: float) -> str:
    """A failed action with the driver's message, and whether it will be retried."""
    vm = failure.record.action.vm
    if any(move.vm == vm for move in drain.moves):
        then = "it is being tried again"
    elif failure.retry_at is None:
        then = f"no more tries until `vmplan retry {vm}`"
    elif failure.retry_at > now:
        then = f"next try in {span(max(1, failure.retry_at - now))}"
    else:
        then = "it may be tried again now"
    return f"{failed(failure.record, now)}; {then}"


def drain_moves(drain: DrainStatus) -> str:
    """A drain's first few moves. Those with a progress note come first."""
    notes = {record.action.id: note for record in drain.applying if (note := progress_note(record))}
    reporting = [f"{m.vm} to {m.host} ({notes[m.id]})" for m in drain.moves if m.id in notes]
    others = [f"{m.vm} to {m.host}" for m in drain.moves if m.id not in notes]
    return some(reporting + others)


def drain_line(drain: DrainStatus) -> Text:
    return Text.assemble(f"{departed(drain)} {drain.host}; ", drain_progress(drain))


def departed(drain: DrainStatus) -> str:
    """How many VMs have left a host since its drain began."""
    return f"{drain.total - drain.left:,} of {drain.total:,} VMs have left"


def blocker_line(blocker: Blocker) -> Text:
    return Text.assemble((blocker.vm, "bold"), f" stays: {blocker.reason}")


def failure_line(failure: DrainFailure, drain: DrainStatus, now: float) -> Text:
    return Text(drain_failure(failure, drain, now), STYLES["error"])


def move_table(preview: "DrainPreview") -> list[Row]:
    rows = [
        (
            "under way" if move.start < 0 else f"+{span(move.start)}",
            f"+{span(move.end)}",
            Text(move.vm, "bold"),
            move.source,
            move.host,
            "makes way" if move.source not in preview.hosts else "",
        )
        for move in preview.moves
    ]
    return table(("starts", "ends", "vm", "from", "to", ""), rows) if rows else []


def preview_verdict(preview: "DrainPreview") -> Text:
    hosts, moves, time = some(preview.hosts), len(preview.moves), span(preview.seconds)
    after = f" after {counted(moves, 'move')}, in about {time}"
    if preview.ended:
        after += f"; {counted(len(preview.ended), 'VM')} would end without moving"
    if preview.ok:
        idle = not (moves or preview.seconds)
        none = "has no VMs" if len(preview.hosts) == 1 else "have no VMs"
        return Text(f"dry run: {hosts} " + (none if idle else f"would be empty{after}"), "bold")
    stay = f"dry run: {counted(len(preview.blockers), 'VM')} would stay on {some(preview.blocked)}"
    return Text(stay + after if moves else stay, "bold red")
