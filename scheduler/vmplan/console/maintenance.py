"""The commands that show hosts, take them out of service and put them back."""

import asyncio
from typing import Any

import click
from rich.text import Text

from vmplan.cluster.host import HostBook, condition
from vmplan.console import completion, drain_view, host_view
from vmplan.console.decorators import (
    print_answer,
    sends_command,
    sends_harmful_command,
    wait_option,
)
from vmplan.console.follow import follow_drains
from vmplan.console.names import natural
from vmplan.console.output import (
    UNCUT,
    console,
    in_shard,
    json_option,
    print_json,
    print_listing,
    print_table,
    seconds,
)
from vmplan.console.remote import db_option, find, replicas_of
from vmplan.console.sending import send
from vmplan.errors import at
from vmplan.simulation.preview import DrainPreview, forecast
from vmplan.state.commands.hosts import Cordon, Decommission, Drain, Fence, Undrain
from vmplan.state.persistence.rows import shown_fields
from vmplan.state.queries.drain import drain_status
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient, Replica

_STATES = (
    "active", "cordoned", "draining", "drained", "unreachable", "missing", "disabled",
    "set aside", "fencing", "fenced",
)  # fmt: skip
"""The values of `condition`."""

_hosts_argument = click.argument(
    "hosts", nargs=-1, required=True, metavar="HOST...", shell_complete=completion.hosts
)


@click.command()
@click.argument("host", required=False, shell_complete=completion.hosts)
@db_option
@click.option("--cluster", shell_complete=completion.clusters, help="Only this cluster's hosts.")
@click.option(
    "--state",
    type=click.Choice(_STATES, case_sensitive=False),
    metavar="STATE",
    help="Only the hosts in this state, such as fenced. `draining` is every state but active.",
)
@json_option
def hosts(
    host: str | None, client: DatabaseClient, cluster: str | None, state: str | None, as_json: bool
) -> None:
    """List the hosts with their load, or show one in detail."""
    if host is not None and (cluster or state):
        raise click.UsageError("--cluster and --state are for the list; leave out HOST")
    replicas = replicas_of(client)
    if host is not None:
        with at(client.name):
            _detail(replicas, host, as_json)
        return

    def wanted(replica: Replica) -> list[Any]:
        books = replica.state.inventory.hosts
        return [
            _fields(replica.state, book) if as_json else book.usage()
            for book in map(books.__getitem__, sorted(books, key=natural))
            if cluster in (None, book.host.cluster)
            and state in (None, book.status.state, condition(book))
        ]

    nothing = f"no {state} hosts" if state else "no hosts"
    if cluster:
        nothing += f" in cluster {cluster!r}"
    print_listing(
        replicas,
        wanted,
        lambda found, replica: host_view.host_table(found, replica.state),
        nothing,
        as_json,
    )


def _fields(state: State, book: HostBook) -> dict[str, Any]:
    return {**shown_fields(book.usage()), "note": host_view.host_note(state, book)}


def _detail(replicas: dict[str | None, Replica], host: str, as_json: bool) -> None:
    shard, host = find(replicas, host, "host", lambda state: state.inventory.hosts)
    state = replicas[shard].state
    usage = state.inventory.book(host).usage()
    drain = drain_status(state, host, replicas[shard].now)
    if as_json:
        print_json(in_shard(shard, {**_fields(state, state.inventory.hosts[host]), "drain": drain}))
        return
    out = console(pipe_width=UNCUT)
    out.print(*host_view.host_summary(state, usage, drain, replicas[shard].now), "", sep="\n")
    print_table(host_view.resource_table(usage, out.options.ascii_only))
    out.print()
    if parts := host_view.part_table(state.inventory.hosts[host], out.options.ascii_only):
        print_table(parts)
        out.print()
    print_table(host_view.vm_table(state, drain))


@sends_command
@_hosts_argument
def cordon(hosts: tuple[str, ...]) -> Cordon:
    """Stop placing new VMs on hosts. The VMs that are there stay."""
    return Cordon.of(hosts)


@click.command()
@_hosts_argument
@db_option
@click.option("--dry-run", is_flag=True, help="Simulate the drain, and change nothing.")
@click.option(
    "--migration-time",
    type=seconds,
    metavar="SECONDS",
    help="The time that --dry-run assumes for a migration. [default: the median of the history]",
)
@click.option(
    "--follow", "-f", is_flag=True, help="Print progress until each host is empty or blocked."
)
@wait_option
@json_option
def drain(
    hosts: tuple[str, ...],
    client: DatabaseClient,
    dry_run: bool,
    migration_time: float | None,
    follow: bool,
    wait: float,
    as_json: bool,
) -> None:
    """Cordon hosts and move their VMs away. Several hosts are planned together.

    With --follow the exit status is 0 only once every host is empty, and with --dry-run only if it
    would be. Ctrl-C stops following, but the drain goes on; `undrain` cancels it.
    """
    if dry_run and follow:
        raise click.UsageError("a dry run cannot be followed")
    if migration_time is not None and not dry_run:
        raise click.UsageError("--migration-time is for --dry-run")
    command = Drain.of(hosts)
    if dry_run:
        snapshot = asyncio.run(client.snapshot())
        with at(client.name):
            preview = forecast(
                snapshot.rows, snapshot.commands, hosts, snapshot.now, migration_time
            )
        if as_json:
            print_json(preview)
        else:
            _print_preview(preview)
        ok = preview.ok
    else:
        answer = asyncio.run(send(client, command, wait))
        ok = answer["ok"] and not (follow and answer["queued"])
        if ok and follow:
            ok = follow_drains(client, command.hosts, wait, as_json)
        else:
            print_answer(answer, as_json)
    click.get_current_context().exit(0 if ok else 1)


def _print_preview(preview: DrainPreview) -> None:
    print_table(drain_view.move_table(preview))
    console(pipe_width=UNCUT).print(
        *map(drain_view.blocker_line, preview.blockers),
        drain_view.preview_verdict(preview),
        *(Text(f"  {note}", "dim") for note in preview.notes),
        sep="\n",
    )


@sends_command
@_hosts_argument
def undrain(hosts: tuple[str, ...]) -> Undrain:
    """Put hosts back in service, and cancel the unsent moves of their drains."""
    return Undrain.of(hosts)


@sends_harmful_command
@click.argument("hosts", nargs=-1, required=True, metavar="HOST", shell_complete=completion.hosts)
@click.option(
    "--force", is_flag=True, help="After a restore, fence a host that nothing reports as down."
)
def fence(hosts: tuple[str, ...], force: bool) -> Fence:
    """Confirm that a host is down, so that its VMs start elsewhere.

    Cut its power or its storage first. If it still runs its VMs, each of them will run twice.
    """
    if len(hosts) > 1:
        raise click.UsageError(
            "fence takes one host, so that you confirm for each that it is off. If several are "
            "down, `cordon` them all first, so that no VM is restarted on one of them"
        )
    return Fence(hosts[0], force)


@sends_harmful_command
@click.argument("host", shell_complete=completion.hosts)
@click.option(
    "--fenced", is_flag=True, help="Confirm that the host is down, so that its VMs start elsewhere."
)
def decommission(host: str, fenced: bool) -> Decommission:
    """Forget a host that is empty, or fenced."""
    return Decommission(host, fenced)
