"""What Enter opens: a VM, a host, a plan or a queue, as lines that fit the screen's width."""

import itertools
from collections.abc import Iterable, Sequence

from rich.text import Text

from vmplan.console import action_view, host_view, tenant_view
from vmplan.console.layout import Row, hanging, without_columns, wrapped
from vmplan.console.sections import Subject, rule
from vmplan.console.top.attention import proposal_in_words
from vmplan.console.top.lists import action_subject, vm_subject
from vmplan.console.vm_view import vm_summary
from vmplan.plan.states import ActionRecord
from vmplan.state.queries import tenancy
from vmplan.state.queries.drain import drain_status
from vmplan.state.state import State
from vmplan.tenants.queues import ancestry

_MAX_ROWS = 200


class Page:
    """Lines of text. Some of them begin a row that the cursor can select."""

    def __init__(self, width: int) -> None:
        self.lines: list[Text] = []
        self.subjects: dict[int, Subject] = {}
        """By the number of the line."""
        self.about = Subject()
        self.width = max(width, 4)

    def write(self, *sentences: Text | str) -> "Page":
        for each in sentences:
            text = Text(each) if isinstance(each, str) else each
            indent = len(text) - len(text.plain.lstrip()) + 2
            self.lines += hanging(text, indent, self.width, None)
        return self

    def heading(self, title: str) -> None:
        self.lines += [Text(), rule(Text(title, "bold"), self.width)]

    def table(
        self, rows: Sequence[Row], subjects: Iterable[Subject] = (), omitted: int = 0
    ) -> None:
        """Add a table. `subjects` go with its rows, and `omitted` counts further rows."""
        drawn = wrapped(rows[: _MAX_ROWS + 1], self.width, None)
        subject_of_row = dict(enumerate(itertools.islice(subjects, _MAX_ROWS), 1))
        for number, lines in enumerate(drawn):
            if number in subject_of_row:
                self.subjects[len(self.lines)] = subject_of_row[number]
            self.lines += lines
        if more := omitted + len(rows) - len(drawn):
            self.write(Text(f"and {more:,} more", "dim"))


def vm_page(state: State, vm: str, history: Sequence[ActionRecord], now: float, width: int) -> Page:
    page = Page(width).write(*vm_summary(state, vm, now))
    page.about = vm_subject(state, vm)
    if history:
        page.heading("History")
        page.table(without_columns(action_view.ended_actions(history, now), "plan", "vm"))
    return page


def host_page(state: State, host: str, now: float, width: int) -> Page:
    book, page = state.inventory.book(host), Page(width)
    usage, drain = book.usage(), drain_status(state, host, now)
    page.about = Subject(host=host, cluster=book.host.cluster)
    page.write(*host_view.host_summary(state, usage, drain, now), "")
    page.table(host_view.resource_table(usage))
    if parts := host_view.part_table(book):
        page.write("").table(parts)
    page.heading("VMs")
    rows = host_view.vm_table(state, drain)
    names = (str(row[0]) for row in rows[1:])
    page.table(rows, (vm_subject(state, vm) for vm in names))
    return page


def plan_page(state: State, plan_id: int, now: float, width: int) -> Page:
    page, plan = Page(width), state.ledger.plans.records.get(plan_id)
    if plan is not None and not plan.approved:
        page.about = Subject(plan=plan_id)
        page.write(Text.assemble((f"plan {plan_id}", "bold"), f": {proposal_in_words(plan, now)}"))
    else:
        page.write(
            Text.assemble((f"plan {plan_id}", "bold"), f": {plan.state if plan else 'ended'}")
        )
    records = [record for record in state.ledger.records.values() if record.plan == plan_id]
    if records:
        rows = action_view.open_actions(state, records[:_MAX_ROWS], now)
        rows = without_columns(rows, "plan", "cause", "for")
        subjects = (action_subject(state, record) for record in records)
        page.write("").table(rows, subjects, omitted=max(len(records) - _MAX_ROWS, 0))
    return page


def queue_page(state: State, queue: str, now: float, width: int) -> Page:
    page = Page(width)
    below = [each for each in tenancy.queues(state) if queue in ancestry(each.name)]
    page.table(tenant_view.queue_table(below))
    inside = [
        tenancy.application_status(state, app)
        for app in sorted(state.tenants.applications.values(), key=lambda app: app.order)
        if queue in ancestry(app.application.queue)
    ]
    if inside:
        page.heading("Applications")
        page.table(tenant_view.application_table(inside, now))
    return page
