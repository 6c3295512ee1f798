"""The commands that show and change queues, quotas and applications."""

from pathlib import Path
from typing import Any

import click

from vmplan.console import completion, tenant_view
from vmplan.console.decorators import sends_command, sends_harmful_command
from vmplan.console.flags import amount, pairs, size, used
from vmplan.console.output import console, json_option, print_listing
from vmplan.console.remote import db_option, replicas_of
from vmplan.formats.tenants_file import read_applications, read_tenancy
from vmplan.state.commands.tenants import AddApplications, Configure, RemoveApplication
from vmplan.state.queries import tenancy
from vmplan.stores.client import DatabaseClient, Replica
from vmplan.tenants.application import EXPIRED, FINISHED, Application, ApplicationState, Gang
from vmplan.tenants.queues import ancestry, queue_name

_FILE = click.Path(path_type=Path, readable=False)


@click.command()
@db_option
@json_option
def queues(client: DatabaseClient, as_json: bool) -> None:
    """Show the tree of queues, with what each uses and may use."""
    ascii_only = console().options.ascii_only
    print_listing(
        replicas_of(client),
        lambda replica: tenancy.queues(replica.state) if replica.state.places else [],
        lambda found, replica: tenant_view.queue_table(found, ascii_only),
        "no queues",
        as_json,
    )


@click.command()
@click.argument("name", required=False, metavar="[USER|GROUP]")
@db_option
@json_option
def usage(name: str | None, client: DatabaseClient, as_json: bool) -> None:
    """Show what users and groups use, against their limits."""
    named = "" if name is None else f" {name!r}"
    ascii_only = console().options.ascii_only
    print_listing(
        replicas_of(client),
        lambda replica: [
            s for s in tenancy.users_and_groups(replica.state) if name in (None, s.name)
        ],
        lambda found, replica: tenant_view.usage_table(found, ascii_only),
        f"no user or group{named} has a quota or an application",
        as_json,
    )


@click.command()
@click.argument("application", required=False, shell_complete=completion.applications)
@db_option
@click.option("--user", help="Only this user's applications.")
@click.option("--queue", help="Only the applications in or below this queue.")
@click.option(
    "--state",
    type=click.Choice([str(s) for s in ApplicationState if s is not EXPIRED], case_sensitive=False),
    help="Only the applications in this state.",
)
@json_option
def applications(
    application: str | None,
    client: DatabaseClient,
    user: str | None,
    queue: str | None,
    state: str | None,
    as_json: bool,
) -> None:
    """List the applications, oldest first. To see a finished one, name it or give --state."""
    queue = None if queue is None else queue_name(queue)

    def wanted(replica: Replica) -> list[tenancy.ApplicationStatus]:
        return [
            each
            for each in tenancy.applications(replica.state)
            if application in (None, each.application.id)
            and user in (None, each.application.user)
            and queue in (None, *ancestry(each.application.queue))
            and state in (None, each.state)
            and (state or application or each.state not in FINISHED)
        ]

    narrowed = application or user or queue or state
    print_listing(
        replicas_of(client),
        wanted,
        lambda found, replica: tenant_view.application_table(found, replica.now),
        "no application matches" if narrowed else "no unfinished applications",
        as_json,
    )


@sends_command
@click.argument("file", type=_FILE)
def configure(file: Path) -> Configure:
    """Replace the queues, the quotas or both, from TOML or JSON.

    What the file leaves out stays: `quotas = []` removes the quotas.
    """
    given = read_tenancy(file)
    return Configure(given.queues, given.quotas)


@sends_command
@click.argument("name", required=False, metavar="[ID]")
@click.option("--file", type=_FILE, help="Read applications from TOML or JSON instead.")
@click.option("--user", metavar="USER", help="The user that it is charged to.")
@click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="GROUP",
    help="A group of that user. Repeat it for several.",
)
@click.option("--queue", metavar="QUEUE", help="The leaf queue that it goes in.")
@click.option(
    "--gang",
    "count",
    type=int,
    metavar="COUNT",
    help="Make it a gang of COUNT VMs, which start together or not at all.",
)
@pairs(
    "--member", "resources", size, metavar="NAME=AMOUNT", help="A resource of each VM of the gang."
)
@click.option("--timeout", type=amount, metavar="SECONDS", help="How long the gang waits for room.")
@click.option(
    "--hard", is_flag=True, default=None, help="Fail the application if the gang times out."
)
def add_application(name: str | None, file: Path | None, **flags: Any) -> AddApplications:
    """Add an application, for which VMs can then be requested."""
    given = used(flags)
    if (name is None) == (file is None) or (file is not None and given):
        raise click.UsageError("give an ID and its flags, or else --file alone")
    if file is not None:
        added = read_applications(file)
    else:
        gang = {k: given.pop(k) for k in ("count", "resources", "timeout", "hard") if k in given}
        if gang and not {"count", "resources"} <= gang.keys():
            raise click.UsageError(
                "a gang needs --gang and --member, as in --gang 3 --member cpu=2"
            )
        added = [Application(name or "", gang=Gang(**gang) if gang else None, **given)]
    return AddApplications(added)


@sends_harmful_command
@click.argument("application", shell_complete=completion.applications)
def remove_application(application: str) -> RemoveApplication:
    """Terminate an application's VMs, and forget it."""
    return RemoveApplication(application)
