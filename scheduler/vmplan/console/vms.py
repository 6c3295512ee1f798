"""`vmplan vms`: the list of the VMs of every shard, or one VM in detail."""

import asyncio
import itertools
from collections.abc import Callable, Collection
from typing import Any

import click

from vmplan.cluster.parts import allocation_of
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import amounts_of
from vmplan.cluster.rules.wording import rule_fields
from vmplan.console import action_view, completion, vm_view
from vmplan.console.names import expanded, natural
from vmplan.console.output import (
    UNCUT,
    console,
    heading,
    in_shard,
    json_option,
    print_json,
    print_listing,
    print_table,
)
from vmplan.console.remote import db_option, find, replicas_of
from vmplan.errors import at
from vmplan.state.persistence.rows import history_records
from vmplan.state.persistence.tables import HistoryQuery
from vmplan.state.queries.explain import explain
from vmplan.state.queries.vms import VMQuery
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient, Replica

_HISTORY = 10
_STATES = [str(state) for state in VMState if state is not VMState.GONE]


@click.command()
@click.argument("vm", required=False, shell_complete=completion.vms)
@db_option
@click.option(
    "--state", type=click.Choice(_STATES, case_sensitive=False), help="Only the VMs in this state."
)
@click.option(
    "--host", metavar="HOST", shell_complete=completion.hosts, help="Only the VMs on this host."
)
@click.option(
    "--application",
    metavar="APPLICATION",
    shell_complete=completion.applications,
    help="Only this application's VMs.",
)
@json_option
def vms(vm: str | None, client: DatabaseClient, as_json: bool, **filters: str | None) -> None:
    """List the VMs, or show one with its rules and its recent history."""
    if vm is not None and any(filters.values()):
        raise click.UsageError("--state, --host and --application are for the list; leave out VM")
    replicas = replicas_of(client)
    if vm is None:
        _list(replicas, as_json, **filters)
    else:
        with at(client.name):
            shard, vm = find(replicas, vm, "VM", lambda state: state.inventory.vms)
            replicas[shard].state.inventory.record(vm)  # Raises `NotFound`.
        (home,) = (each for each in asyncio.run(client.shards()) if each.shard == shard)
        _detail(home, replicas[shard], vm, as_json)


def _list(replicas: dict[str | None, Replica], as_json: bool, **filters: str | None) -> None:
    def in_full(what: str, names: Callable[[State], Collection[str]]) -> str | None:
        known = itertools.chain(*(names(replica.state) for replica in replicas.values()))
        return (name := filters[what]) and expanded(name, known, what)

    query = VMQuery(
        state=filters["state"],
        host=in_full("host", lambda state: state.inventory.hosts),
        application=in_full("application", lambda state: state.tenants.applications),
    )

    def wanted(replica: Replica) -> list[Any]:
        matches = filter(query.matches, replica.state.inventory.vms.values())
        records = sorted(matches, key=lambda record: natural(record.vm.id))
        return [_fields(replica.state, record) for record in records] if as_json else records

    narrowed = " and ".join(f"{name} {value!r}" for name, value in filters.items() if value)
    print_listing(
        replicas,
        wanted,
        lambda found, replica: vm_view.vm_table(replica.state, found, replica.now),
        f"no VM has {narrowed}" if narrowed else "no VMs",
        as_json,
    )


def _detail(client: DatabaseClient, replica: Replica, vm: str, as_json: bool) -> None:
    state, now = replica.state, replica.now
    entries = asyncio.run(client.history(HistoryQuery(vm=vm, limit=_HISTORY)))
    with at(client.name):
        history = history_records(entries)
    if as_json:
        more = {"explanation": explain(state, vm, now), "history": history}
        print_json([in_shard(client.shard, _fields(state, state.inventory.vms[vm]) | more)])
        return
    out = console(pipe_width=UNCUT)
    if client.shard is not None:
        out.print(heading(client.shard))
    out.print(*vm_view.vm_summary(state, vm, now), sep="\n")
    if history:
        out.print()
        print_table(action_view.ended_actions(history, now), optional=action_view.CAUSE)


def _fields(state: State, record: VMRecord) -> dict[str, Any]:
    vm = record.vm
    return {
        "vm": vm.id,
        "state": record.state,
        "host": record.host,
        "since": record.since,
        "resources": amounts_of(record.shape),
        "priority": vm.priority,
        "image": vm.image,
        "application": vm.application,
        "rules": rule_fields(vm),
        "soft": vm.soft,
        "breach": record.breach,
        "on_lost": vm.on_lost,
        "expires_at": record.expires_at,
        "released": record.released,
        "allocation": allocation_of(record.parts) if record.host and record.parts else {},
        "detail": record.detail,
        "note": vm_view.vm_note(state, record),
    }
