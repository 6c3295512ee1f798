"""Queues, users, groups and applications as tables."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from vmplan.cluster.resources import describe, shape_of
from vmplan.console.layout import Row, bar, table
from vmplan.state.queries.tenancy import ApplicationStatus, Usage
from vmplan.tenants.queues import ROOT, ancestry
from vmplan.values import span

_BAR = 10
_STYLES = {"running": "green", "completed": "dim", "failing": "red", "failed": "red"}


def queue_table(queues: Sequence[Usage], ascii_only: bool = False) -> list[Row]:
    rows: list[Row] = []
    for queue in queues:
        name = "  " * (len(ancestry(queue.name)) - 1) + queue.name.rpartition(".")[2]
        for index, (resource, *cells) in enumerate(_resources(queue, ascii_only)):
            head = (Text(name, "bold"), _applications(queue)) if index == 0 else ("", "")
            guarantee = _amount(queue.guarantee.get(str(resource)))
            rows.append((*head, resource, *cells[:2], guarantee, *cells[2:]))
    return table(
        ("queue", "apps", "resource", "assumed", "pending", "guarantee", "maximum", ""), rows
    )


def usage_table(subjects: Sequence[Usage], ascii_only: bool = False) -> list[Row]:
    rows: list[Row] = []
    for subject in subjects:
        name = Text.assemble(f"{subject.kind} ", (subject.name, "bold"))
        head = name, "" if subject.queue == ROOT else subject.queue, _applications(subject)
        for index, cells in enumerate(_resources(subject, ascii_only)):
            rows.append((*(head if index == 0 else ("", "", "")), *cells))
    within = "in queue" if any(subject.queue != ROOT for subject in subjects) else ""
    return table(("who", within, "apps", "resource", "assumed", "pending", "limit", ""), rows)


def application_table(applications: Sequence[ApplicationStatus], now: float) -> list[Row]:
    rows: list[Row] = [
        (
            Text(each.application.id, "bold"),
            each.application.user or "-",
            each.application.queue,
            Text(each.state, _STYLES.get(each.state, "yellow")),
            span(now - each.added_at),
            f"{len(each.vms):,}",
            remarks(each, now),
        )
        for each in applications
    ]
    return table(("application", "user", "queue", "state", "age", "VMs", "resources"), rows)


def remarks(status: ApplicationStatus, now: float) -> str:
    return "; ".join(_remarks(status, now))


def _remarks(status: ApplicationStatus, now: float) -> Iterator[str]:
    placeholders = status.placeholders
    if status.detail:
        yield status.detail
    if placeholders["pending"]:
        size = placeholders["pending"] + placeholders["held"]
        until = f", {span(status.gang_until - now)} left" if status.gang_until else ""
        yield f"gang lacks room for its {size:,}{until}"
    # A waiting member and its placeholder are both pending, which would read as twice the need.
    awaited = {} if placeholders["pending"] and status.vms else status.usage.pending
    for verb, amounts in ("has", status.usage.assumed), ("awaits", awaited):
        if amounts:
            yield f"{verb} {describe(shape_of(amounts))}"
    if placeholders["held"] and not placeholders["pending"]:
        yield f"unused places in its gang: {placeholders['held']:,}"


def _resources(usage: Usage, ascii_only: bool) -> list[Row]:
    """For each resource: its name, assumed, pending, the limit, and a bar against the limit."""
    rows: list[Row] = []
    for name in sorted({*usage.assumed, *usage.pending, *usage.guarantee, *usage.maximum}):
        used, pending, limit = usage.assumed[name], usage.pending[name], usage.maximum.get(name)
        gauge = Text()
        if limit is not None:
            style = "red" if used > limit else "yellow" if used == limit else "green"
            gauge = bar([(used, style)], limit, _BAR, ascii_only)
            if used > limit:
                gauge.append(" over", style)
        rows.append((name, _amount(used), _amount(pending or None), _amount(limit), gauge))
    return rows or [("",) * 5]


def _amount(amount: float | None) -> str:
    return "" if amount is None else f"{amount:,}"


def _applications(usage: Usage) -> Text:
    count, limit = usage.applications, usage.max_applications
    if not limit:
        return Text(f"{count:,}")
    return Text(f"{count:,}/{limit:,}", "yellow" if count >= limit else "")
