"""The list on the first screen: what is waiting or has gone wrong, the most urgent first."""

from collections.abc import Hashable

from vmplan.cluster.host import HostBook, condition, gang_name
from vmplan.cluster.resources import describe
from vmplan.console.host_view import host_note
from vmplan.console.layout import Row
from vmplan.console.sections import Entries, Section, Subject
from vmplan.console.status_view import StatusParts
from vmplan.console.tenant_view import remarks
from vmplan.console.top.lists import action_subject
from vmplan.console.top.tables import CellType, Column, Entry, entry
from vmplan.console.vm_view import vm_note
from vmplan.plan.plans import PlanRecord
from vmplan.state.commands.base import sentence
from vmplan.state.queries.status import SHOWN
from vmplan.state.queries.tenancy import application_status
from vmplan.state.state import State
from vmplan.values import counted, span

ATTENTION = (
    Column("what", CellType.STATE),
    Column("of", CellType.NAME),
    Column("why", CellType.TEXT),
)

_KINDS = {
    "alert": "alert",
    "down": "down",
    "approve": "to approve",
    "draining": "closed",
    **{word: word for word in ("parked", "paused", "failed", "unknown", "overdue", "waiting")},
    "overfull": "overfull",
    "breach": "in breach",
    "unprotected": "unprotected",
}
"""The kinds of row, the most urgent first, each with the label of its count in the title."""


def attention(
    state: State, parts: StatusParts, now: float
) -> tuple[dict[Hashable, Entry], dict[str, int]]:
    """The list's rows, and the total of each kind, which may be more than is listed."""
    sections, entries = _sections(state, parts, now), dict[Hashable, Entry]()
    for rank, kind in enumerate(_KINDS):
        for index, (about, row) in enumerate(sections[kind].entries):
            word, (name, *rest) = kind, map(str, row)
            if about.action is not None:
                about = action_subject(state, state.ledger.records[about.action])
            elif about.host is not None and kind != "failed":
                book = state.inventory.hosts[about.host]
                about = about._replace(cluster=book.host.cluster)
                word = condition(book) if kind in ("down", "draining") else kind
                if kind == "draining" and about.host not in state.inventory.draining:
                    rest = [_unschedulable_note(state, book)]
            elif kind == "parked":
                rest = [vm_note(state, state.inventory.vms[name])]
            cells = word, name, "  ".join(filter(None, rest))
            entries[kind, name, about.action] = entry(cells, about, (rank, index))
    return entries, {word: total for k, word in _KINDS.items() if (total := sections[k].total)}


def proposal_in_words(plan: PlanRecord, now: float) -> str:
    actions, left = counted(plan.live, "action"), span((plan.expires_at or now) - now)
    return f"it would optimize cluster {plan.optimizes} in {actions}, and expires in {left}"


def _unschedulable_note(state: State, book: HostBook) -> str:
    return sentence(host_note(state, book), f"VMs on it: {book.vms + len(book.status.strays):,}")


def _overfull(state: State) -> Entries:
    """The hosts that hold more than their capacity. Claims are ignored: they may await room."""
    found: Entries = []
    for host, book in state.inventory.hosts.items():
        excess = [
            (name, units)
            for name in book.capacity
            if (units := book.allocated[name] - book.usable[name]) > 0
        ]
        if excess and not book.status.out_of_reach:
            found.append((Subject(host=host), (host, f"over its capacity by {describe(excess)}")))
    return found


def _sections(state: State, parts: StatusParts, now: float) -> dict[str, Section]:
    """The status's sections and those that only `top` has, without repeats between them."""
    found = parts.trouble() | {"alert": parts.alerts()}
    proposed = [plan for plan in state.ledger.plans.open.values() if not plan.approved]
    plans: Entries = [
        (Subject(plan=plan.id), (f"plan {plan.id}", proposal_in_words(plan, now)))
        for plan in proposed
    ]
    down: dict[str | None, Row] = {
        host: (host, _unschedulable_note(state, book))
        for host, book in state.inventory.hosts.items()
        if book.status.out_of_reach
    }
    parked = {about.vm for about, _ in found["parked"].entries}
    failed = [each for each in found["failed"].entries if each[0].vm not in parked]
    waits = [
        (about, row)
        for about, row in found["waiting"].entries
        if not (about.action and action_subject(state, state.ledger.records[about.action]).plan)
    ]
    gangs: Entries = [
        (
            Subject(queue=app.application.queue),
            (gang_name(name), remarks(application_status(state, app), now)),
        )
        for name in sorted(state.tenants.unplaced_gangs)[:SHOWN]
        if not (app := state.tenants.applications[name]).waiting
    ]
    closed = [each for each in found["draining"].entries if each[0].host not in down]
    overfull = _overfull(state)

    def reduced(kind: str, entries: Entries, fewer: int) -> Section:
        return Section(kind, entries, max(found[kind].total - fewer, len(entries)))

    return found | {
        "approve": Section("approve", plans, len(plans)),
        "down": Section("down", [(Subject(host=h), row) for h, row in down.items()], len(down)),
        "overfull": Section("overfull", overfull[:SHOWN], len(overfull)),
        "draining": reduced("draining", closed, len(down)),
        "failed": reduced("failed", failed, len(found["failed"].entries) - len(failed)),
        "waiting": reduced("waiting", gangs + waits, sum(p.live for p in proposed) - len(gangs)),
    }
