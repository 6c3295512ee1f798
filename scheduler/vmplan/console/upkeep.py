"""The commands that look after a database: `backup`, `copy`, `restore` and `check`."""

import asyncio
import time
from pathlib import Path

import click

from vmplan.console.output import json_option, print_json
from vmplan.console.remote import db_option
from vmplan.errors import InputError, at
from vmplan.state.persistence import staleness
from vmplan.state.persistence.event_rows import check_pages
from vmplan.state.persistence.tables import ACTIONS, EVENTS, HISTORY, HOSTS, VMS, Rows
from vmplan.state.queries.recount import mismatches
from vmplan.stores import schema, transfer
from vmplan.stores.client import DatabaseClient
from vmplan.stores.location import client_at, is_postgres

_RESTORED = "it starts paused; compare it with the hosts, then run `vmplan resume`"


@click.command()
@click.argument("file")
@db_option
def backup(file: str, client: DatabaseClient) -> None:
    """Save the database as a new SQLite file, while its controller runs.

    To restore it, start a controller on the file, or `copy` it into PostgreSQL. It starts paused.
    """
    if is_postgres(file):
        raise InputError("a backup is a file; `vmplan copy` writes to PostgreSQL")
    snapshot = asyncio.run(transfer.back_up(client, Path(file), time.time()))
    click.echo(f"saved in {file}: {_contents(snapshot.rows)}")


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--shard", metavar="NAME", help="The shard, on whichever side is PostgreSQL.")
def copy(source: str, target: str, shard: str | None) -> None:
    """Copy a stopped database into an unused one: from SQLite to PostgreSQL, or back.

    No controller starts on the source afterwards, unless it is a backup.
    """
    from_server, to_server = is_postgres(source), is_postgres(target)
    client = client_at(source, shard if from_server or not to_server else None)
    shard = shard if to_server else None
    snapshot = asyncio.run(transfer.copy(client, target, shard, time.time()))
    click.echo(f"copied to {client_at(target, shard).name}: {_contents(snapshot.rows)}")
    if staleness.starts_paused(snapshot.rows):
        click.echo(_RESTORED)
    else:
        click.echo(f"{client.name} is retired: no controller starts on it again")


@click.command()
@db_option
def restore(client: DatabaseClient) -> None:
    """Put an outdated database back in use: it starts paused, and reuses no ID.

    Use it on a database that another tool has restored, or on the source of an abandoned `copy`.
    """
    copied_to = asyncio.run(transfer.restore(client))
    click.echo(f"{client.name}: {_RESTORED}")
    if copied_to:
        click.echo(
            f"its copy, {copied_to}, can still send to the same hosts: before you resume, stop its "
            "controllers and drop it, which loses what it has recorded since"
        )


@click.command()
@db_option
@json_option
def check(client: DatabaseClient, as_json: bool) -> None:
    """Look for damage in the database. It changes nothing, and the controller may run."""
    sound = True
    for shard in asyncio.run(client.shards()):
        problems, contents = asyncio.run(_examine(shard))
        if problems:
            sound = False
        if as_json:
            print_json({"database": shard.name, "ok": not problems, "problems": problems})
        else:
            click.echo("\n".join(problems) or f"{shard.name}: sound; {contents}")
    click.get_current_context().exit(0 if sound else 1)


async def _examine(client: DatabaseClient) -> tuple[list[str], str]:
    """The database's problems, and a summary of its contents."""
    damaged = f"{client.name}: it is damaged: "
    try:
        if found := await client.integrity_errors():
            return [damaged + line for line in found], ""
        replica = await client.replica(whole=True)
        with at(client.name):
            check_pages(replica.rows[EVENTS])
    except InputError as error:
        # A file that is not a vmplan database is bad input, not a finding.
        if not str(error).startswith(damaged):
            raise
        return [str(error)], ""
    notes = [_contents(replica.rows), staleness.refusal(replica.rows)]
    if replica.format < len(schema.MIGRATIONS):
        notes.append(f"format {replica.format}, which a start of this version upgrades")
    return [damaged + line for line in mismatches(replica.state)], "; ".join(filter(None, notes))


def _contents(stored: Rows) -> str:
    names = {HOSTS: "hosts", VMS: "VMs", ACTIONS: "open actions", HISTORY: "ended actions"}
    return ", ".join(f"{name} {len(stored[table]):,}" for table, name in names.items())
