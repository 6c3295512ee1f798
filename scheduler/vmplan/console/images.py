"""The commands that show which hosts have an image, and that prefetch it."""

import click

from vmplan.console import completion, image_view
from vmplan.console.decorators import sends_command
from vmplan.console.names import expanded, natural
from vmplan.console.output import json_option, print_listing
from vmplan.console.remote import db_option, replicas_of
from vmplan.errors import InputError, at
from vmplan.state.commands.images import Prefetch
from vmplan.state.queries.images import image_copies, image_statuses
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient


@click.command()
@click.argument("image", required=False)
@db_option
@json_option
def images(image: str | None, client: DatabaseClient, as_json: bool) -> None:
    """List the images and how many hosts have each, or show one image's state on every host."""
    replicas = replicas_of(client)
    if image is None:
        print_listing(
            replicas,
            lambda replica: image_statuses(replica.state),
            lambda found, replica: image_view.image_table(found, replica.state),
            "no host is known to have an image",
            as_json,
        )
        return
    known = {name for replica in replicas.values() for name in _known_images(replica.state)}
    with at(client.name):
        if (name := expanded(image, known, "image")) not in known:
            raise InputError(f"unknown image {name!r}: no host, VM or recent action has it")
    print_listing(
        replicas,
        lambda replica: sorted(image_copies(replica.state, name), key=lambda c: natural(c.host)),
        lambda found, replica: image_view.copy_table(found, replica.state, replica.now),
        "no hosts",
        as_json,
    )


def _known_images(state: State) -> set[str]:
    return {
        *(each.image for each in image_statuses(state)),
        *(
            record.action.image
            for record in state.ledger.recent.records.values()
            if record.action.image
        ),
        *(record.vm.image for record in state.inventory.vms.values() if record.vm.image),
    }


@sends_command
@click.argument("image")
@click.option(
    "--host",
    "hosts",
    multiple=True,
    metavar="HOST",
    shell_complete=completion.hosts,
    help="Only on this host. Repeat it for several. [default: all that take new VMs]",
)
def prefetch(image: str, hosts: tuple[str, ...]) -> Prefetch:
    """Have hosts download an image before VMs ask for it."""
    return Prefetch(image, hosts or None)
