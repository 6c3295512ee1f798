"""The screen of `vmplan status`. It fits the given height, however large the cloud is."""

import functools
from collections.abc import Iterator

import attrs
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from vmplan.console.action_view import progress_note
from vmplan.console.drain_view import drain_failure, drain_progress, lasting_blockers
from vmplan.console.layout import Row, bar, cut
from vmplan.console.sections import Entries, Section, Subject, laid_out, subject_of
from vmplan.console.styles import STYLES
from vmplan.plan.action import route, subject, verb
from vmplan.plan.plans import PlanState
from vmplan.plan.states import ActionRecord
from vmplan.state.persistence.tables import HEARTBEAT, Owner
from vmplan.state.queries.drain import DrainStatus
from vmplan.state.queries.images import ImageStatus
from vmplan.state.queries.longest_waits import Wait
from vmplan.state.queries.status import (
    ClusterStatus,
    PlanStatus,
    PoolStatus,
    Reservation,
    SaturatedHost,
    Status,
    Trouble,
)
from vmplan.state.queries.waits import holding
from vmplan.values import counted, some, span

_BAR = 12
_ENDED_PLANS = 2
_HOSTS_NAMED = 3
SILENCE = 3 * HEARTBEAT
"""Seconds without a commit after which a running owner is shown as silent."""


class StatusView:
    """Renders a `Status` with rich, as `vmplan status` does.

    Pass it to `rich.print` or to a `Live` display. It takes at most `height` lines: by default,
    one screen.
    """

    def __init__(self, status: Status, height: int | None = None) -> None:
        self._status = status
        self._height = height

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, ascii_only = options.max_width, options.ascii_only
        height = self._height or options.height or options.size.height - 1
        parts = StatusParts(self._status, width, ascii_only)
        lines = [parts.headline(), *parts.totals()]
        sections = [parts.alerts(), *parts.work().values(), *parts.trouble().values()]
        lines += laid_out(sections, width, height - len(lines), ascii_only)
        for line in lines[:height]:
            yield cut(line, width, ascii_only)


class StatusParts:
    """The pieces of the status screen, which `vmplan top` arranges in its own way."""

    def __init__(self, status: Status, width: int, ascii_only: bool = False) -> None:
        self._status = status
        self._width = width
        self._ascii_only = ascii_only

    def headline(self) -> Text:
        status, owner = self._status, self._status.owner
        if not owner.alive:
            state = f"NOT RUNNING, last heard {span(status.time - owner.seen_at)} ago", "bold red"
        elif warning := silence_warning(owner, status.time):
            state = warning, "bold yellow"
        else:
            state = "running", "bold green"
        return Text.assemble(
            ("vmplan  ", "bold"),
            state,
            ("  PAUSED" if status.paused else "", "bold yellow"),
            (f"  {owner.process}, epoch {owner.epoch}", "dim"),
        )

    def totals(self) -> Iterator[Text]:
        counts = {str(name): count for name, count in self._status.counts.items()}
        held = counts["held"]
        held_apart = {
            **counts,
            "actions_ready": counts["actions_ready"] - held,
            "actions_held": held,
        }
        actions = _nonzero_counts(held_apart, "actions_", "applying", "ready", "held", "waiting")
        vms = _nonzero_counts(
            counts, "vms_", "running", "paused", "off", "starting", "waiting", "parked"
        )
        parts = [f"actions: {actions or 'none open'}"]
        if vms or counts["hosts"]:
            hosts = f"hosts: {counts['hosts']:,}"
            if conditions := self._status.conditions:
                hosts += f" ({_nonzero_counts(conditions, '', *conditions)})"
            parts = [hosts, f"VMs: {vms or 'none'}", *parts]
        lines = parts[:1]
        for part in parts[1:]:
            if len(joined := f"{lines[-1]}   {part}") <= self._width:
                lines[-1] = joined
            else:
                lines.append(part)
        yield from map(Text, lines)
        if held:
            yield _held(self._status)
        if unchecked := counts["hosts_unchecked"]:
            yield Text(f"N+1 is still being checked for {counted(unchecked, 'host')}", "dim")
        if self._status.queued:
            when = "tick" if self._status.owner.alive else "start"
            yield Text(f"queued for the next {when}: {', '.join(self._status.queued)}", "yellow")

    def alerts(self) -> Section:
        alerts = self._status.alerts.items()
        entries: Entries = [(Subject(), (Text(name, "bold"), text)) for name, text in alerts]
        return Section("Alerts", entries, len(entries), STYLES["error"], optional=True)

    def work(self) -> dict[str, Section]:
        """The sections on work in progress, by short name."""
        status, counts, ascii_only = self._status, self._status.counts, self._ascii_only
        plans: Entries = [
            (Subject(), _plan(plan, status.time, ascii_only))
            for plan in status.plans[: counts["open_plans"] + _ENDED_PLANS]
        ]
        clusters: Entries = [(Subject(), _cluster(each, ascii_only)) for each in status.clusters]
        full: Entries = [(Subject(), _host(each, status.time)) for each in status.saturated]
        images: Entries = [
            (Subject(), _image(i, counts["hosts"], ascii_only)) for i in status.images
        ]
        return {
            "plans": Section("Plans", plans, max(len(plans), counts["open_plans"])),
            "slots": Section("Cluster slots", clusters, counts["clusters"]),
            "saturated": Section("Saturated hosts", full, counts["saturated"]),
            "prefetches": Section(
                "Prefetches", images, counts["images"], optional=True, low_priority=True
            ),
        }

    def trouble(self) -> dict[str, Section]:
        """The sections on what is waiting or has gone wrong, by short name."""
        status, counts, now = self._status, self._status.counts, self._status.time

        def actions(records: list[ActionRecord], *, are_open: bool) -> Entries:
            return [(subject_of(r.action, is_open=are_open), _action(r, now)) for r in records]

        def vms(troubles: list[Trouble]) -> Entries:
            return [(Subject(vm=each.vm), _trouble(each)) for each in troubles]

        waits: Entries = [
            (subject_of(w.action, is_open=True) if w.action else Subject(vm=w.vm), _wait(w, now))
            for w in status.waits
        ]
        waiting = counts["actions_waiting"] + counts["actions_ready"] + counts["vms_waiting"]
        overdue = actions(status.overdue, are_open=True)
        unknown = actions(status.unknown, are_open=True)
        failures = actions(status.recent_failures, are_open=False)
        drains: Entries = [
            (Subject(host=drain.host), _drain(drain, now, self._ascii_only))
            for drain in status.draining
        ]
        reserved: Entries = [(Subject(), _reservation(each, now)) for each in status.reservations]
        # A cluster's only host is always unprotected, so it is left out. The status has those last.
        unprotected: Entries = [
            (Subject(host=each.host), (Text(each.host, "bold"), each.reason))
            for each in status.unprotected
            if not each.alone
        ]
        at_risk = (
            counts["hosts_unprotected"]
            if len(unprotected) == len(status.unprotected)
            else len(unprotected)
        )
        error, optional = STYLES["error"], functools.partial(Section, optional=True)
        return {
            "waiting": Section("Longest waits", waits, waiting),
            "overdue": optional("Overdue actions", overdue, counts["overdue"], "yellow"),
            "unknown": Section("Unknown outcomes", unknown, counts["unknown"], STYLES["timeout"]),
            "failed": Section("Recent failures", failures, counts["recent_failures"], error),
            "draining": optional("Hosts closed to new VMs", drains, counts["hosts_draining"]),
            "reserved": optional("Reservations", reserved, counts["reservations"]),
            "parked": optional("Parked VMs", vms(status.parked), counts["vms_parked"], error),
            "paused": optional("Paused VMs", vms(status.paused_vms), counts["vms_paused"], error),
            "breach": optional("Rule breaches", vms(status.breaches), counts["breaches"], "yellow"),
            "unprotected": optional(
                "Unprotected hosts", unprotected, at_risk, "yellow", low_priority=True
            ),
        }


def silence_warning(owner: Owner, now: float) -> str:
    """The warning for a live controller that has stopped committing. Empty if it has not."""
    silent = now - owner.seen_at
    return f"running, but SILENT for {span(silent)}" if silent > SILENCE else ""


def _nonzero_counts(counts: dict[str, int], prefix: str, *words: str) -> str:
    return ", ".join(f"{n:,} {word}" for word in words if (n := counts[prefix + word]))


def _held(status: Status) -> Text:
    count, hosts = status.counts["hosts_holding"], status.held.hosts[:_HOSTS_NAMED]
    actions = ", ".join(counted(n, operation) for operation, n in status.held.operations.items())
    more = f" and {count - len(hosts):,} more" if count > len(hosts) else ""
    holds = f"{counted(count, 'unreachable host')} {'holds' if count == 1 else 'hold'}"
    return Text(f"{holds} {actions}: {', '.join(hosts)}{more}", "yellow")


def _plan(plan: PlanStatus, now: float, ascii_only: bool) -> Row:
    actions = plan.actions
    ended = [(actions[state], STYLES[state]) for state in ("done", "error", "timeout", "cancelled")]
    total = sum(actions.values())
    notes = [_nonzero_counts(actions, "", "error", "timeout", "cancelled")]
    if plan.state is PlanState.PROPOSED and plan.expires_at is not None:
        notes.append(f"expires in {span(plan.expires_at - now)}")
    elif plan.ended_at is not None:
        notes.append(f"{span(now - plan.ended_at)} ago")
    return (
        Text(
            f"{plan.id} {f'optimize {plan.optimizes}' if plan.optimizes else 'placement'}", "bold"
        ),
        Text(plan.state, STYLES[plan.state]),
        bar(ended, total, _BAR, ascii_only),
        f"{actions['done']:,}/{total:,} done",
        ", ".join(filter(None, notes)),
    )


def _cluster(cluster: ClusterStatus, ascii_only: bool) -> Row:
    used, cap = cluster.applying, cluster.cap
    full = cap is not None and used >= cap
    return (
        Text(cluster.cluster, "bold"),
        bar([(used, "yellow" if full else "cyan")], cap, _BAR, ascii_only) if cap else "no cap",
        f"{used}/{cap}" if cap else str(used),
        f"{cluster.ready:,} ready" if cluster.ready else "",
        Text("PAUSED" if cluster.paused else "at its cap" if full else "", "yellow"),
        "; ".join(_pool(pool, cap) for pool in cluster.pools),
    )


def _pool(pool: PoolStatus, cap: int | None) -> str:
    used = f"{pool.applying}/{cap}" if cap else str(pool.applying)
    return f"{pool.operation} {used}" + (f", {pool.ready:,} ready" if pool.ready else "")


def _image(image: ImageStatus, hosts: int, ascii_only: bool) -> Row:
    return (
        Text(image.image, "bold"),
        bar([(image.cached, STYLES["cached"])], hosts, _BAR, ascii_only),
        f"on {image.cached:,}/{hosts:,} hosts",
        _nonzero_counts(attrs.asdict(image), "", "downloading", "queued", "unknown"),
    )


def _host(host: SaturatedHost, now: float) -> Row:
    holders = [holding(record, now) for record in host.holders]
    if host.kept_for is not None:
        holders.append(f"a slot is kept for {host.kept_for}")
    return (
        Text(host.host, "bold"),
        f"{len(host.holders)}/{host.cap}" + (f" for {host.operation}" if host.operation else ""),
        f"{host.ready:,} ready" if host.ready else "",
        ", ".join(holders),
    )


def _wait(wait: Wait, now: float) -> Row:
    action = Text(f"#{wait.action.id}" if wait.action else "", "dim")
    if wait.action and not wait.vm:
        name, why = (
            subject(wait.action),
            f"{verb(wait.action)} {route(wait.action)}: {wait.reason}",
        )
    else:
        name, why = wait.vm or "", wait.reason
    return Text(name, "bold"), span(now - wait.since), action, why


def _drain(drain: DrainStatus, now: float, ascii_only: bool) -> Row:
    host, gone = Text(drain.host, "bold"), drain.total - drain.left
    if drain.progress == "none":
        return host, f"{drain.reason}; VMs on it: {drain.left:,}"
    text = bar([(gone, "green")], drain.total, _BAR, ascii_only) + f"  {gone:,}/{drain.total:,}  "
    text.append(drain_progress(drain))
    if blockers := lasting_blockers(drain, now):
        more = f" (+{len(blockers) - 1})" if len(blockers) > 1 else ""
        text.append(f"; {blockers[0].vm}{more} stays: {blockers[0].reason}")
    # A VM that is out of tries is a blocker, whose reason already names its failure.
    named = blockers[0].vm if blockers else None
    if failures := [each for each in drain.failures if each.record.action.vm != named]:
        more = f" (+{len(failures) - 1})" if len(failures) > 1 else ""
        text.append(f"; {drain_failure(failures[0], drain, now)}{more}", STYLES["error"])
    return host, text


def _reservation(reservation: Reservation, now: float) -> Row:
    hosts, left = reservation.hosts, span(max(reservation.until - now, 0))
    where = f"on {some(hosts)}" if hosts else f"under the limit of {reservation.limit}"
    return Text(reservation.vm, "bold"), f"holds room {where} for {left} more"


def _trouble(trouble: Trouble) -> Row:
    return Text(trouble.vm, "bold"), f"on {trouble.host}" if trouble.host else "", trouble.reason


def _action(record: ActionRecord, now: float) -> Row:
    action = record.action
    return (
        Text(subject(action), "bold"),
        span(now - record.changed_at),
        Text(f"#{action.id}", "dim"),
        ": ".join(filter(None, [f"{verb(action)} {route(action)}", progress_note(record)])),
    )
