"""The read-only commands `explain`, `actions` and `history`.

They read every shard of a database, unless `--shard` names one.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import attrs
import click

from vmplan import values
from vmplan.console import action_view, completion
from vmplan.console.layout import Row
from vmplan.console.output import (
    console,
    heading,
    in_shard,
    json_option,
    note,
    print_json,
    print_table,
)
from vmplan.console.remote import db_option, find, replica_of, why_stale
from vmplan.errors import at
from vmplan.plan.states import FINAL, LIVE, ActionState
from vmplan.state.persistence import rows
from vmplan.state.persistence.tables import HistoryQuery
from vmplan.state.queries.explain import explain as explanation
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient


class Listed(NamedTuple):
    """One shard's matching actions. Both forms are lazy, since only one of them is printed."""

    records: Iterable[object]
    """For `--json`."""
    table: Callable[[], list[Row]]
    matched: int


Lister = Callable[[DatabaseClient, HistoryQuery], Listed]


def _listing(kind: str, states: Iterable[ActionState]) -> Callable[[Lister], click.Command]:
    """Turn a function that lists the actions matching a query into a click command."""
    words = {str(state): state for state in states}
    if ActionState.ERROR in words:
        words["failed"] = ActionState.ERROR

    def decorate(lister: Lister) -> click.Command:
        @click.command()
        @click.argument("vm", required=False, shell_complete=completion.vms)
        @db_option
        @click.option("--plan", type=int, help="Only this plan's actions.")
        @click.option(
            "--host",
            shell_complete=completion.hosts,
            help="Only the actions on, to or from this host.",
        )
        @click.option("--image", help="Only the prefetches of this image.")
        @click.option(
            "--state",
            type=click.Choice(list(words), case_sensitive=False),
            help="Only the actions in this state.",
        )
        @click.option(
            "--limit",
            "-n",
            type=int,
            default=50,
            show_default=True,
            help="The most actions to list.",
        )
        @json_option
        @functools.wraps(lister)
        def command(
            client: DatabaseClient, as_json: bool, state: str | None, **filters: Any
        ) -> None:
            query = HistoryQuery(state=state and words[state], **filters)
            found = {each.shard: lister(each, query) for each in asyncio.run(client.shards())}
            if as_json:
                print_json([in_shard(s, r) for s, listed in found.items() for r in listed.records])
            else:
                for shard, listed in found.items():
                    if listed.matched and len(found) > 1:
                        console().print(heading(shard))
                    print_table(listed.table(), optional=action_view.CAUSE)
            _footnote(kind, max(listed.matched for listed in found.values()), query)

        return command

    return decorate


@click.command()
@click.argument("vm", shell_complete=completion.vms)
@db_option
@json_option
def explain(vm: str, client: DatabaseClient, as_json: bool) -> None:
    """Show a VM's state, and why it is waiting."""
    replicas = {each.shard: asyncio.run(each.replica()) for each in asyncio.run(client.shards())}
    with at(client.name):
        shard, vm = find(replicas, vm, "VM", _known_vms)
        replica = replicas[shard]
        found = explanation(replica.state, vm, replica.now)
    if cause := why_stale(replica):
        found = attrs.evolve(found, causes=[*found.causes, cause])
    if as_json:
        print_json(in_shard(shard, found))
    elif len(replicas) > 1:
        click.echo(f"shard {shard}: {found}")
    else:
        click.echo(str(found))


def _known_vms(state: State) -> set[str]:
    return {
        *state.inventory.vms,
        *state.inventory.strays,
        *state.ledger.chains,
        *state.ledger.recent.last,
    }


@_listing("open", [state for state in ActionState if state not in FINAL])
def actions(client: DatabaseClient, query: HistoryQuery) -> Listed:
    """List the open actions, oldest first."""
    replica = replica_of(client)
    state, now = replica.state, replica.now
    matches = [
        record
        for record in state.ledger.records.values()
        if query.vm in (None, record.action.vm)
        and query.image in (None, record.action.image)
        and query.host in (None, record.action.host, record.action.source)
        and query.plan in (None, record.plan)
        and query.state in (None, record.state)
    ]
    records = [state.ledger.watchdog.current(record) for record in matches[: query.limit]]
    noted = (rows.shown_fields(r) | {"note": action_view.why_open(state, r, now)} for r in records)
    return Listed(noted, lambda: action_view.open_actions(state, records, now), len(matches))


@_listing("ended", [state for state in ActionState if state not in LIVE])
def history(client: DatabaseClient, query: HistoryQuery) -> Listed:
    """List the actions that have ended, newest first."""
    one_more = attrs.evolve(query, limit=min(query.limit + 1, values.MAX_NUMBER))
    entries = asyncio.run(client.history(one_more))
    with at(client.name):
        records = rows.history_records(entries[: query.limit])
    return Listed(records, lambda: action_view.ended_actions(records, time.time()), len(entries))


def _footnote(kind: str, found: int, query: HistoryQuery) -> None:
    if found > query.limit:
        note(f"there are more than these {query.limit:,}; raise --limit")
    elif not found:
        wanted = " and ".join(f"{columns[0]} {value!r}" for columns, value in query.filters())
        note(f"no {kind} action" + (f" has {wanted}" if wanted else "s"))
