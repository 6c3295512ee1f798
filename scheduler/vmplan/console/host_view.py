"""Hosts as a table, and one host in detail."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from vmplan.cluster.host import HostBook, HostUsage, condition
from vmplan.cluster.host_status import Hold
from vmplan.cluster.parts import allocation_of, describe_allocation
from vmplan.cluster.resources import PART_MARK, describe, plain
from vmplan.console.action_view import progress_note
from vmplan.console.drain_view import departed, drain_line, drain_progress, failure_line
from vmplan.console.layout import Row, bar, table
from vmplan.console.names import natural
from vmplan.console.styles import load_style
from vmplan.plan.action import verb
from vmplan.plan.states import ActionRecord
from vmplan.state.queries.drain import DrainStatus, drain_as_last_judged
from vmplan.state.queries.images import open_prefetches
from vmplan.state.state import State
from vmplan.values import some

_RESOURCE_COLUMNS = 3
_BAR = 14
_IMAGES_NAMED = 20


def host_table(hosts: Sequence[HostUsage], state: State) -> list[Row]:
    """A line for each host, with its load in the resources that most hosts have."""
    names = commonest_resources(usage.capacity for usage in hosts)
    clustered = len({book.host.cluster for book in state.inventory.hosts.values()}) > 1
    caches = any(usage.images or usage.host.max_images for usage in hosts)
    rows: list[Row] = []
    for usage in hosts:
        book = state.inventory.hosts[usage.host.id]
        arriving = book.vms - len(usage.vms)
        rows.append(
            (
                Text(usage.host.id, "bold"),
                usage.host.cluster if clustered else "",
                _state(book),
                f"{len(usage.vms):,}+{arriving:,}" if arriving else f"{len(usage.vms):,}",
                *(_load_cell(load(book, name)) for name in names),
                _cache(usage) if caches else "",
                host_note(state, book),
            )
        )
    why = "why" if any(row[-1] for row in rows) else ""
    cluster, images = "cluster" if clustered else "", "images" if caches else ""
    return table(("host", cluster, "state", "VMs", *names, images, why), rows)


def load(book: HostBook, resource: str) -> float | None:
    """The share of a resource that is in use or claimed. None if the host has none of it."""
    capacity = book.capacity.get(resource)
    return 1 - book.free(resource) / capacity if capacity else None


def commonest_resources(capacities: Iterable[Iterable[str]]) -> list[str]:
    counts = Counter(itertools.chain.from_iterable(capacities))
    return sorted(name for name, _ in counts.most_common(_RESOURCE_COLUMNS))


def host_note(state: State, book: HostBook) -> str:
    """The note beside a host's `condition` in a list. It is cheap enough to make for every host."""
    if book.status.hold == Hold.DRAINED and condition(book) != "drained":
        drain = drain_as_last_judged(state, book.host.id)
        progress = f"{departed(drain)}; {drain_progress(drain)}"
        return "; ".join(filter(None, [_condition_detail(book), progress]))
    if book.status.unschedulable:
        return _condition_detail(book)
    if book.reservations or book.gangs:
        return f"reserved for {some(book.usage().reserved_for)}"
    strays = book.status.strays
    return f"unmanaged: {some(stray.vm for stray in strays)}" if strays else ""


def _condition_detail(book: HostBook) -> str:
    """Why a host is unschedulable, without the part that its `condition` already says."""
    status, also = book.status, ""
    if status.hold in (Hold.CORDONED, Hold.DRAINED):
        also = f"it is also {status.hold}" if status.out_of_reach else ""
        status = status._replace(hold=Hold.NONE)
    rest = re.sub(f"^{condition(book)}($|: |, | and )", "", status.unschedulable)
    return "; ".join(filter(None, [rest, also]))


def host_summary(state: State, usage: HostUsage, drain: DrainStatus, now: float) -> Iterator[Text]:
    host = usage.host
    book = state.inventory.hosts[host.id]
    word = _state(book)
    detail = _condition_detail(book)
    reason = f": {detail}" if detail else ""
    if usage.reason.startswith(word.plain):
        reason = usage.reason.removeprefix(word.plain)
    yield Text.assemble((host.id, "bold"), f" in cluster {host.cluster} is ", word, reason)
    if drain.progress != "none":
        yield drain_line(drain)
        yield from (Text("  ") + failure_line(each, drain, now) for each in drain.failures)
    if host.labels:
        yield Text("labels: " + ", ".join(f"{key}={value}" for key, value in host.labels.items()))
    if usage.images or host.max_images:
        room = f" (room for {host.max_images:,})" if host.max_images else ""
        yield Text(f"images{room}: {some(usage.images, _IMAGES_NAMED) or 'none'}")
    if fetches := open_prefetches(state, host.id):
        sent_first = sorted(fetches.items(), key=lambda fetch: not fetch[1].sends)
        yield Text("fetching: " + some(f"{image} ({_open_action(r)})" for image, r in sent_first))
    if usage.reserved_for:
        yield Text(f"reserved for {some(usage.reserved_for, 10)}")


def resource_table(usage: HostUsage, ascii_only: bool = False) -> list[Row]:
    accounts = usage.capacity, usage.occupied, usage.allocated, usage.claimed, usage.free
    rows: list[Row] = []
    for name, capacity in usage.capacity.items():
        parts = [(usage.occupied[name], "yellow"), (usage.allocated[name], "green")]
        rows.append(
            (
                Text(name, "bold"),
                bar([*parts, (usage.claimed[name], "cyan")], capacity, _BAR, ascii_only),
                *(f"{account[name]:,}" for account in accounts),
            )
        )
    return table(("resource", "", "capacity", "occupied", "allocated", "claimed", "free"), rows)


def part_table(book: HostBook, ascii_only: bool = False) -> list[Row]:
    """A line for each resource of each NUMA cell, and for each device."""
    rows: list[Row] = []
    for part, capacity in book.layout.capacity.items():
        resource, _, slot = part.partition(PART_MARK)
        occupied, free = capacity - book.usable[part], book.free(part)
        taken = [
            (occupied, "yellow"),
            (book.allocated[part], "green"),
            (book.claimed[part], "cyan"),
        ]
        rows.append(
            (
                Text(slot if slot.startswith("cell") else f"{resource} {slot.split()[1]}", "bold"),
                resource if slot.startswith("cell") else "",
                bar(taken, capacity or 1, _BAR, ascii_only),
                f"{plain(capacity):,}",
                Text(f"{plain(free):,}", "red" if free < 0 else ""),
            )
        )
    return table(("hardware", "", "", "capacity", "free"), rows) if rows else []


def vm_table(state: State, drain: DrainStatus) -> list[Row]:
    """The VMs that are on a host or on their way to it, with each one's next action."""
    inventory, host = state.inventory, drain.host
    arriving = (
        r.action.vm for r in state.ledger.on_host(host) if r.action.vm and r.action.host == host
    )
    blocked = {blocker.vm: f"stays: {blocker.reason}" for blocker in drain.blockers}
    rows: list[Row] = []
    for vm in sorted({*inventory.hosts[host].residents, *arriving}, key=natural):
        record = inventory.vms[vm]
        note = _next_action(state, vm) or blocked.get(vm) or record.breach
        note = "; ".join(filter(None, [record.why_paused, note]))
        uses = describe_allocation(allocation_of(inventory.parts_on(vm, host)))
        rows.append((Text(vm, "bold"), record.state, describe(record.shape), uses, note))
    for stray in inventory.hosts[host].status.strays:
        style = "bold red" if stray.alerts else "bold"
        rows.append((Text(stray.vm, style), "unmanaged", describe(stray.shape), "", stray.reason))
    on = "on" if any(row[3] for row in rows) else ""
    return table(("vm", "state", "size", on, ""), rows) if rows else [["no VMs"]]


def _next_action(state: State, vm: str) -> str:
    if not (chain := state.chain(vm)):
        return ""
    action = chain[0].action
    held = f", held for {state.ledger.lost_host(action)}" if action.id in state.ledger.held else ""
    return f"{verb(action)} {_open_action(chain[0])}{held}"


def _open_action(record: ActionRecord) -> str:
    action = record.action
    move = f"{action.source} -> {action.host}" if action.source else ""
    return ", ".join(filter(None, [f"#{action.id} {record.state}", move, progress_note(record)]))


def _state(book: HostBook) -> Text:
    return Text(condition(book), "yellow" if book.status.unschedulable else "green")


def _cache(usage: HostUsage) -> str:
    room = f"/{usage.host.max_images:,}" if usage.host.max_images else ""
    return f"{len(usage.images):,}{room}"


def _load_cell(share: float | None) -> Text:
    return Text("-", "dim") if share is None else Text(f"{share:4.0%}", load_style(share, ""))
