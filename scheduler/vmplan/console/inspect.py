"""The commands that only look: `status`, `explain`, `actions` and `history`."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterable

import anyio
import attrs
import click
from rich.live import Live
from rich.text import Text

from vmplan.console import listing
from vmplan.console.output import console, json_option, print_json, seconds
from vmplan.console.remote import db_option, replicate
from vmplan.console.status_view import StatusView
from vmplan.formats.document import at
from vmplan.plan.states import LIVE, UNSENT, ActionState
from vmplan.state import rows
from vmplan.state.explain import explain as explanation
from vmplan.state.explain import why_unsent
from vmplan.state.status import Status, status_of
from vmplan.state.tables import HistoryQuery
from vmplan.stores.visitor import Visitor

_plan_option = click.option("--plan", type=int, help="Only this plan's.")
_host_option = click.option("--host", help="Only those on, to or from this host.")
_limit_option = click.option(
    "--limit", "-n", type=int, default=50, show_default=True, help="At most this many."
)


@click.command()
@db_option
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--interval", type=seconds, default=1.0, help="Seconds between updates. [default: 1]")
@json_option
def status(visitor: Visitor, watch: bool, interval: float, as_json: bool) -> None:
    """Show the controller, its plans, its slots and what waits."""
    out = console()

    async def show() -> None:
        updates = _statuses(visitor, interval if watch else None)
        if watch and out.is_interactive and not as_json:
            first = StatusView(await anext(updates))
            with Live(first, console=out, screen=True, auto_refresh=False) as live:
                async for update in updates:
                    live.update(StatusView(update), refresh=True)
        else:
            async for update in updates:
                if as_json:
                    print_json(update)
                else:
                    out.print(StatusView(update), *[""] * watch)

    with contextlib.suppress(*[KeyboardInterrupt] * watch):
        asyncio.run(show())


async def _statuses(visitor: Visitor, interval: float | None) -> AsyncIterator[Status]:
    while True:
        began = time.monotonic()
        replica = await replicate(visitor)
        snapshot = replica.snapshot
        yield status_of(replica.state, snapshot.owner, replica.now, len(snapshot.commands))
        if interval is None:
            return
        # On a large database, a watcher leaves the controller most of the processor.
        await anyio.sleep(max(interval, 2 * (time.monotonic() - began)))


@click.command()
@click.argument("vm")
@db_option
@json_option
def explain(vm: str, visitor: Visitor, as_json: bool) -> None:
    """Say where a VM stands, and why it waits."""
    replica = asyncio.run(replicate(visitor))
    with at(visitor.name):
        found = explanation(replica.state, vm, replica.now)
    if not replica.snapshot.owner.alive:
        found = attrs.evolve(found, causes=[*found.causes, "no controller is running"])
    if as_json:
        print_json(found)
    else:
        _print([Text(str(found))])


@click.command()
@db_option
@_plan_option
@_host_option
@_limit_option
@json_option
def actions(
    visitor: Visitor, plan: int | None, host: str | None, limit: int, as_json: bool
) -> None:
    """List the open actions, oldest first."""
    query = HistoryQuery(plan=plan, host=host, limit=limit)
    replica = asyncio.run(replicate(visitor))
    state, now = replica.state, replica.now
    matches = (
        record
        for record in state.ledger.records.values()
        if plan in (None, record.plan) and host in (None, record.action.host, record.action.source)
    )
    records = list(itertools.islice(matches, query.limit))
    if as_json:
        print_json(records)
        return
    reasons = (why_unsent(state, r, now)[0] if r.state in UNSENT else r.detail for r in records)
    _print(listing.open_actions(zip(records, reasons, strict=True), now))
    if more := sum(1 for _ in matches):
        click.echo(f"and {more:,} more; raise --limit to see them", err=True)


@click.command()
@click.argument("vm", required=False)
@db_option
@_plan_option
@_host_option
@click.option(
    "--state",
    type=click.Choice([str(s) for s in ActionState if s not in LIVE], case_sensitive=False),
    help="Only those that ended so.",
)
@_limit_option
@json_option
def history(
    vm: str | None,
    visitor: Visitor,
    plan: int | None,
    host: str | None,
    state: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List the actions that have ended, newest first."""
    query = HistoryQuery(vm=vm, host=host, plan=plan, state=state, limit=limit)
    entries = asyncio.run(visitor.history(query))
    with at(visitor.name):
        records = rows.history_records(entries)
    if as_json:
        print_json(records)
    else:
        _print(listing.ended_actions(records))


def _print(lines: Iterable[Text]) -> None:
    console().print(Text("\n").join(lines), soft_wrap=True)
