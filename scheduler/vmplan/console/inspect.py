"""The commands that only look: `status`, `explain`, `actions` and `history`."""

import asyncio
import functools
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import anyio
import attrs
import click
from rich.live import Live

from vmplan import values
from vmplan.console import listing
from vmplan.console.layout import Row, fitted
from vmplan.console.names import expanded
from vmplan.console.output import UNCUT, console, json_option, print_json, seconds
from vmplan.console.remote import db_option, replicate
from vmplan.console.status_view import StatusView
from vmplan.errors import at
from vmplan.plan.states import FINAL, LIVE, UNSENT, ActionState
from vmplan.state import rows
from vmplan.state.commands import waiting
from vmplan.state.explain import explain as explanation
from vmplan.state.explain import why_unsent
from vmplan.state.status import Status, status_of
from vmplan.state.tables import HistoryQuery
from vmplan.stores.visitor import Visitor


def _listing(states: Iterable[ActionState]) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command of a function that lists the actions which a query matches."""
    words = {str(state): state for state in states}
    if ActionState.ERROR in words:
        words["failed"] = ActionState.ERROR

    def decorate(show: Callable[..., None]) -> click.Command:
        @click.command()
        @click.argument("vm", required=False)
        @db_option
        @click.option("--plan", type=int, help="Only this plan's.")
        @click.option("--host", help="Only those on, to or from this host.")
        @click.option("--state", type=click.Choice(list(words), case_sensitive=False))
        @click.option("--limit", "-n", type=int, default=50, show_default=True)
        @json_option
        @functools.wraps(show)
        def command(visitor: Visitor, as_json: bool, state: str | None, **filters: Any) -> None:
            show(visitor, HistoryQuery(state=state and words[state], **filters), as_json)

        return command

    return decorate


@click.command()
@db_option
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--interval", type=seconds, default=1.0, help="Seconds between updates. [default: 1]")
@json_option
def status(visitor: Visitor, watch: bool, interval: float, as_json: bool) -> None:
    """Show the controller, its plans, its slots and what waits."""
    out = console(pipe_width=UNCUT)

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

    try:
        asyncio.run(show())
    except KeyboardInterrupt:
        if not watch:
            raise


async def _statuses(visitor: Visitor, interval: float | None) -> AsyncIterator[Status]:
    while True:
        began = time.monotonic()
        replica = await replicate(visitor)
        snapshot = replica.snapshot
        yield status_of(replica.state, snapshot.owner, replica.now, waiting(snapshot.commands))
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
        ledger = replica.state.ledger
        known = itertools.chain(replica.state.inventory.vms, ledger.chains, ledger.last)
        found = explanation(replica.state, expanded(vm, known), replica.now)
    if not replica.snapshot.owner.alive:
        found = attrs.evolve(found, causes=[*found.causes, "no controller is running"])
    if as_json:
        print_json(found)
    else:
        click.echo(str(found))


@_listing(state for state in ActionState if state not in FINAL)
def actions(visitor: Visitor, query: HistoryQuery, as_json: bool) -> None:
    """List the open actions, oldest first."""
    replica = asyncio.run(replicate(visitor))
    state, now = replica.state, replica.now
    matches = [
        record
        for record in state.ledger.records.values()
        if query.vm in (None, record.action.vm)
        and query.host in (None, record.action.host, record.action.source)
        and query.plan in (None, record.plan)
        and query.state in (None, record.state)
    ]
    records = matches[: query.limit]
    if as_json:
        print_json(records)
    else:
        whys = (why_unsent(state, r, now)[0] if r.state in UNSENT else r.detail for r in records)
        _print(listing.open_actions(zip(records, whys, strict=True), now))
    _footnote("open", len(matches), query)


@_listing(state for state in ActionState if state not in LIVE)
def history(visitor: Visitor, query: HistoryQuery, as_json: bool) -> None:
    """List the actions that have ended, newest first."""
    one_more = attrs.evolve(query, limit=min(query.limit + 1, values.MAX_NUMBER))
    entries = asyncio.run(visitor.history(one_more))
    with at(visitor.name):
        records = rows.history_records(entries[: query.limit])
    if as_json:
        print_json(records)
    else:
        _print(listing.ended_actions(records, time.time()))
    _footnote("ended", len(entries), query)


def _print(table: list[Row]) -> None:
    out = console(pipe_width=UNCUT)
    for line in fitted(table, out.width, out.options.ascii_only):
        out.print(line, soft_wrap=True)


def _footnote(kind: str, found: int, query: HistoryQuery) -> None:
    if found > query.limit:
        click.echo(f"there are more than these {query.limit:,}; raise --limit", err=True)
    elif not found:
        wanted = " and ".join(f"{columns[0]} {value!r}" for columns, value in query.filters())
        click.echo(f"no {kind} action" + (f" has {wanted}" if wanted else "s"), err=True)
