"""`vmplan rebalance`: plan from a replica of the state, and hand the plan over as `apply` does."""

import asyncio

import click

from vmplan import values
from vmplan.console import completion
from vmplan.console.decorators import print_answer, wait_option
from vmplan.console.output import console, json_option
from vmplan.console.rebalance_view import PreviewView
from vmplan.console.remote import db_option
from vmplan.console.sending import send
from vmplan.errors import InputError
from vmplan.planners.rebalance.preview import Preview
from vmplan.state.commands.base import Answer
from vmplan.state.commands.plans import Rebalance, Submit
from vmplan.state.commands.queue import run_pending
from vmplan.state.rebalancing import prepare
from vmplan.state.state import State
from vmplan.stores.client import DatabaseClient


@click.command()
@click.argument("cluster", required=False, shell_complete=completion.clusters)
@db_option
@click.option("--dry-run", is_flag=True, help="Show the preview, and change nothing.")
@wait_option
@json_option
def rebalance(
    cluster: str | None, client: DatabaseClient, dry_run: bool, wait: float, as_json: bool
) -> None:
    """Even out or pack a cluster's load, and repair its broken rules.

    CLUSTER may be left out if all hosts are in one.
    """
    named = None if cluster is None else values.name(cluster, "cluster")
    preview, answer = asyncio.run(_run(client, named, dry_run, wait))
    if as_json:
        answer = {"plan": None, "accepted": [], "refused": [], **answer, "preview": preview}
    elif preview is not None:
        console().print(PreviewView(preview))
    print_answer(answer, as_json)
    click.get_current_context().exit(0 if answer["ok"] else 1)


def plan_on_replica(state: State, cluster: str, now: float) -> Preview | None:
    """Plan a rebalancing. None if that needs the controller's own filters or usage reports."""
    if not state.places:
        raise InputError("rebalance needs a Controller; an Executor knows no hosts or VMs")
    if state.settings.filtered or state.settings.rebalancing.load == "usage":
        return None
    return prepare(state, cluster, now, {})()


def _only_cluster(state: State) -> str:
    clusters = sorted({book.host.cluster for book in state.inventory.hosts.values()})
    if len(clusters) > 1:
        raise InputError(f"name the cluster to rebalance: {values.some(clusters)}")
    if not clusters:
        raise InputError("there are no hosts to rebalance")
    return clusters[0]


async def _run(
    client: DatabaseClient, cluster: str | None, dry_run: bool, wait: float
) -> tuple[Preview | None, Answer]:
    replica = await client.replica()
    state, settings = replica.state, replica.state.settings
    run_pending(state, replica.now, replica.commands)
    cluster = cluster or _only_cluster(state)
    if (preview := plan_on_replica(state, cluster, replica.now)) is None:
        if dry_run:
            lacking = "its filters" if settings.filtered else "the usage reports"
            raise InputError(f"there is no dry run here, since only the controller has {lacking}")
        return None, await send(client, Rebalance(cluster), wait)
    earlier = state.ledger.plans.open.get(cluster)
    if earlier is not None and earlier.expires_at is None:
        return preview, {"ok": False, "queued": False, "message": "try again when it has ended"}
    if dry_run or not (preview.moves or earlier):
        message = "dry run: nothing was changed" if dry_run else "nothing was changed"
        return preview, {"ok": True, "queued": False, "message": message}
    return preview, await send(client, Submit.of_replica(preview, state), wait)
