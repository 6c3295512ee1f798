"""Commands that add hosts, and take them out of service and back. Asking twice is harmless."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import attrs

from vmplan import fields, values
from vmplan.cluster.host import Host
from vmplan.cluster.host_status import Hold
from vmplan.cluster.record import VMRecord
from vmplan.errors import Conflict, InputError
from vmplan.plan.action import Operation, Outcome
from vmplan.plan.states import TIMEOUT, UNSENT, UNSETTLED
from vmplan.state.commands.base import Answer, ConsoleCommand, R, done, lines, sentence
from vmplan.state.commands.breaches import breaches
from vmplan.state.commands.dismissals import supersede
from vmplan.state.commands.harms import outcomes_if_fenced
from vmplan.state.commands.host_changes import differences, harm_to_vms
from vmplan.state.commands.totals import totals
from vmplan.state.persistence.shards import check_clusters
from vmplan.state.stale_actions import cancel_arrivals, cancel_unapproved, needless_drain_moves
from vmplan.state.state import State
from vmplan.values import some


def _hosts(hosts: Iterable[Host]) -> tuple[Host, ...]:
    return values.list_of(hosts, Host, "hosts")


def _host_ids(hosts: Iterable[str]) -> tuple[str, ...]:
    return values.names(hosts, "hosts")


@attrs.frozen
class Added:
    """What `AddHosts` did. `changed` has the `new` hosts, and those with a new description."""

    new: list[str]
    changed: list[str]
    before: dict[str, Host]
    """The old descriptions of the known hosts that changed."""


@attrs.frozen
class AddHosts(ConsoleCommand[Added]):
    """Add hosts, or replace the descriptions of known ones."""

    kind = "add_hosts"
    hosts: tuple[Host, ...] = attrs.field(converter=_hosts)

    def run(self, state: State, now: float) -> Added:
        books = state.inventory.hosts
        before = {h.id: books[h.id].host if h.id in books else None for h in self.hosts}
        add_hosts(state, self.hosts)
        changed = {host: old for host, old in before.items() if old != books[host].host}
        return Added(
            new=[host for host, old in changed.items() if old is None],
            changed=list(changed),
            before={host: old for host, old in changed.items() if old is not None},
        )

    def size(self, state: State) -> int:
        return sum(_host_size(state, host.id) for host in self.hosts)

    def harm(self, state: State) -> str:
        return harm_to_vms(state, self.hosts)

    def answer(self, state: State, added: Added) -> Answer:
        books, given = state.inventory.hosts, {host.id: host for host in self.hosts}
        changed = set(added.changed)
        same = [host for host in given if host not in changed]
        kinds = {"added": added.new, "changed": list(added.before), "unchanged": same}
        report = [
            sentence(*(f"{len(ids):,} {kind}: {some(ids)}" for kind, ids in kinds.items() if ids)),
            lines(differences((old, books[h].host) for h, old in added.before.items()), "  "),
            totals(given, "host"),
            breaches(state, (vm for host in added.before for vm in books[host].residents)),
        ]
        return done("\n".join(filter(None, report)) or "no hosts are given")


@attrs.frozen
class Readmit(ConsoleCommand[None]):
    """Let the next inventory add decommissioned hosts again."""

    kind = "readmit"
    hosts: tuple[str, ...] = attrs.field(converter=_host_ids)

    def run(self, state: State, now: float) -> None:
        if others := [host for host in self.hosts if host not in state.inventory.retired]:
            raise InputError(
                f"give --cpu, --memory or --resource for {some(others)}; "
                "only a decommissioned host needs none"
            )
        for host in self.hosts:
            state.inventory.readmit(host)

    def answer(self, state: State, result: None) -> Answer:
        return done(f"the next inventory may add {some(self.hosts)} again")


@attrs.frozen(field_transformer=fields.checked())
class _HostCommand(ConsoleCommand[R]):
    """A command on one host, which may touch every VM on that host or on its way there."""

    host: str

    def size(self, state: State) -> int:
        return _host_size(state, self.host)

    def check_names(self, state: State) -> None:
        state.inventory.book(self.host)


@attrs.frozen
class _ManyHostsCommand(_HostCommand[bool]):
    """A command on one host or several. It changes all of them in one batch, or none."""

    others: tuple[str, ...] = attrs.field(default=(), converter=_host_ids)

    @classmethod
    def of(cls, hosts: str | Iterable[str]) -> Self:
        """The command for one host, or for a list of them."""
        if isinstance(hosts, str) or not isinstance(hosts, Iterable):
            return cls(hosts)
        if not (ids := _host_ids(hosts)):
            raise InputError(f"hosts is empty; name a host to {cls.kind}")
        return cls(ids[0], ids[1:])

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys([self.host, *self.others]))

    def size(self, state: State) -> int:
        return sum(_host_size(state, host) for host in self.hosts)

    def answer(self, state: State, result: bool) -> Answer:
        return done("\n".join(_host_summary(state, host) for host in self.hosts))


@attrs.frozen
class Cordon(_ManyHostsCommand):
    """Place no new VMs on hosts. Returns False if all are cordoned, drained or fenced already."""

    kind = "cordon"

    def run(self, state: State, now: float) -> bool:
        new = [host for host in self.hosts if not state.inventory.book(host).status.hold]
        for host in new:
            state.inventory.set_status(host, hold=Hold.CORDONED)
            cancel_arrivals(state, host, now)
        return bool(new)


@attrs.frozen
class Drain(_ManyHostsCommand):
    """Cordon hosts, and have the cycles move their VMs away. False if all are drained or fenced.

    The hosts are cordoned together, so that no cycle sends a VM to one of them.
    """

    kind = "drain"

    def run(self, state: State, now: float) -> bool:
        inventory = state.inventory
        books = {host: inventory.book(host) for host in self.hosts}
        new = [h for h, book in books.items() if book.status.hold in (Hold.NONE, Hold.CORDONED)]
        for host in new:
            inventory.set_status(host, hold=Hold.DRAINED)
            cancel_unapproved(state, host, now)
            cancel_arrivals(state, host, now)
        for host in new:
            inventory.set_status(host, evacuees=books[host].vms + len(books[host].status.strays))
            reset_search(state, host)
            _forget_failed_moves(state, host)
        if new:
            _let_others_make_way(state, {books[host].host.cluster for host in new})
        return bool(new)


@attrs.frozen
class Undrain(_ManyHostsCommand):
    """End hosts' cordons, drains, fences and rests. Returns False if there was none.

    Migrations and fences in flight are followed to their end. A timed-out fence is given up.
    """

    kind = "undrain"

    def run(self, state: State, now: float) -> bool:
        for host in self.hosts:
            book = state.inventory.book(host)
            # A migration to a fenced host may yet turn out to have ended before the host went down.
            if book.status.hold == Hold.FENCED and (book.residents or state.ledger.on_host(host)):
                raise _migrations_unsettled(state, host)
        drained = [host for host in self.hosts if host in state.inventory.draining]
        were_held = [_reopen(state, host, now) for host in self.hosts]
        if drained:
            why = f"the drain of {some(drained)} was called off"
            for action in needless_drain_moves(state):
                state.ledger.cancel(action.id, now, why)
        for host in drained:
            _forget_failed_moves(state, host)
        return any(were_held)


@attrs.frozen(field_transformer=fields.checked())
class Fence(_HostCommand[list[str]]):
    """Record that a host is confirmed down, so that its VMs may start elsewhere.

    Returns the VMs that lost their host. A migrating VM may be alive on its other host, so it stays
    until the migration has a result.
    """

    kind = "fence"
    force: bool = False
    """Whether an operator overrules the check that follows a restore."""

    def check_names(self, state: State) -> None:
        """After a restore, refuse a fence that may only be a repeat of one that is long over.

        Dispatch is paused then, so the refusal delays no restart.
        """
        book = state.inventory.book(self.host)
        settled = book.status.out_of_reach or book.status.hold == Hold.FENCED
        if self.force or settled or not state.why_paused or state.settings.driver.no_fence:
            return
        if to_run := [vm for vm in book.residents if state.meant_to_run(vm)]:
            raise Conflict(
                f"the database was restored, and nothing reports {self.host} as down. Fencing it "
                f"would start {some(to_run)} again. `adopt` those that run, on any host; "
                f"if {self.host} is off now and the others run nowhere, give --force"
            )

    def run(self, state: State, now: float) -> list[str]:
        host = self.host
        book = state.inventory.book(host)
        if why := state.settings.driver.no_fence:
            raise InputError(f"{host} cannot be fenced: {why}")
        intents = {vm: state.meant_to_run(vm) for vm in book.residents}
        state.inventory.set_status(
            host, hold=Hold.FENCED, evacuees=0, fenced_at=now, strays=(), unseen=(), returned=False
        )
        state.images.distrust(host)
        state.fences.review_soon()
        cancel_unapproved(state, host, now)
        why = f"{host} was fenced"
        for record in state.ledger.on_host(host):
            action = record.action
            if record.state in UNSENT:
                state.ledger.cancel(action.id, now, why)
            elif action.source is None:
                ends = action.operation is Operation.TERMINATE
                state.ledger.report(action.id, Outcome.DONE if ends else Outcome.FAILED, now, why)
        state.clear_fenced(now, intents)
        return [vm for vm in intents if vm not in book.residents]

    def harm(self, state: State) -> str:
        effect = outcomes_if_fenced(state, self.host) if self.host in state.inventory.hosts else ""
        if effect and not state.inventory.hosts[self.host].status.out_of_reach:
            effect += f". Nothing has reported {self.host} as unreachable"
        return f"{self.host} is assumed to be powered off: {effect}" if effect else ""

    def answer(self, state: State, freed: list[str]) -> Answer:
        message = f"{self.host} is fenced"
        if freed:
            message += f"; VMs that lost their host: {some(freed)}"
        if migrating := state.inventory.hosts[self.host].residents:
            message += f"; mid-migration: {some(migrating)}"
        return done(message)


@attrs.frozen(field_transformer=fields.checked())
class Decommission(_HostCommand[bool]):
    """Forget a host. A host that has VMs must be fenced. Returns False for an unknown host."""

    kind = "decommission"
    fenced: bool

    def run(self, state: State, now: float) -> bool:
        host = self.host
        if (book := state.inventory.hosts.get(host)) is None:
            return False
        sent = [r.action for r in state.ledger.on_host(host) if r.state in UNSETTLED]
        sent = [action for action in sent if action.vm]
        if not (self.fenced or book.status.hold == Hold.FENCED):
            strays = (stray.vm for stray in book.status.strays)
            if vms := sorted({*book.residents, *strays, *(action.vm for action in sent)}):
                otherwise = (
                    "If it is powered off, confirm that it is fenced, "
                    "which restarts its VMs on other hosts"
                )
                if why := state.settings.driver.no_fence:
                    otherwise = f"It cannot be fenced: {why}"
                raise Conflict(f"{host} still has {some(vms)}; drain it. {otherwise}")
        elif any(action.source for action in sent):
            raise _migrations_unsettled(state, host)
        if book.residents or book.status.strays or sent:
            Fence(host).run(state, now)
        if host in state.images.prefetches:  # So that their images are not blamed for failing.
            Cordon(host).run(state, now)
        why = f"{host} was decommissioned"
        for record in state.ledger.on_host(host):
            state.ledger.cancel(record.action.id, now, why)
            state.ledger.report(record.action.id, Outcome.FAILED, now, why)  # It has no VM.
        state.ledger.set_unreachable(host, False)
        state.inventory.remove_host(host, now)
        state.fences.review_soon()
        return True

    def harm(self, state: State) -> str:
        if self.host not in state.inventory.hosts:
            return ""
        fences = self.fenced or self.host in state.inventory.fenced
        return sentence(
            Fence(self.host).harm(state) if fences else "",
            f"{self.host} is forgotten, and the driver's inventories do not bring it back",
        )

    def answer(self, state: State, known: bool) -> Answer:
        return done(f"{self.host} is decommissioned")


def add_hosts(state: State, hosts: Sequence[Host], as_of: float = math.inf) -> None:
    """Store hosts as they were at `as_of`, unless another shard owns one of their clusters."""
    check_clusters(state.elsewhere, (host.cluster for host in hosts))
    state.inventory.add_hosts(hosts, as_of)


def reset_search(state: State, host: str) -> None:
    """Clear the failed searches for moves off a host, so that the next cycle searches again."""
    inventory = state.inventory
    state.wakeups.search_at = 0
    for record in [inventory.vms[vm] for vm in inventory.hosts[host].residents]:
        if record.veto:
            inventory.put(record._replace(veto=""))


def _reopen(state: State, host: str, now: float) -> bool:
    """End a host's hold, its rest and its timed-out fences. Returns whether it had any."""
    status = state.inventory.hosts[host].status
    was_held = bool(status.hold or status.resting_until)
    state.inventory.set_status(host, hold=Hold.NONE, evacuees=0, returned=False)
    for fence, fence_state in list(state.fences.open.get(host, {}).items()):
        if fence_state is TIMEOUT:
            was_held = state.ledger.report(fence, Outcome.FAILED, now, f"{host} was undrained")
    state.fences.review_soon()
    state.lifecycle.health.clear_failures(host)
    return was_held


def _forget_failed_moves(state: State, host: str) -> None:
    """Clear the failed migrations of a host's VMs, so that each drain starts afresh."""
    for vm in list(state.inventory.hosts[host].residents):
        _renew_attempts(state, state.inventory.vms[vm])
        supersede(state, vm, lambda failed: failed.source)


def _let_others_make_way(state: State, clusters: set[str]) -> None:
    """Reset the failed migrations of other hosts' VMs, which a new drain may need to move."""
    inventory, attempts = state.inventory, state.settings.tuning.attempts
    for record in [record for record in inventory.vms.values() if record.failures >= attempts]:
        stays = record.home is not None and record.home not in inventory.draining
        if stays and inventory.hosts[record.home or ""].host.cluster in clusters:
            _renew_attempts(state, record)


def _renew_attempts(state: State, record: VMRecord) -> None:
    if record.failed_moves:
        state.inventory.put(record._replace(failures=0, retry_at=0))


def _host_summary(state: State, host: str) -> str:
    book = state.inventory.hosts[host]
    if not book.status.unschedulable:
        return f"{host} is active"
    vms = book.vms + len(book.status.strays)
    status = book.status
    if status.hold == Hold.DRAINED and not vms:
        status = status._replace(hold="drained")
    return f"{host} is {status.unschedulable}; VMs on it: {vms:,}"


def _host_size(state: State, host: str) -> int:
    book = state.inventory.hosts.get(host)
    return 1 if book is None else 1 + book.vms + len(book.status.strays)


def _migrations_unsettled(state: State, host: str) -> Conflict:
    moves = some(str(r.action) for r in state.ledger.on_host(host) if r.action.source)
    return Conflict(f"{host} must wait for the result of {moves}; see `vmplan resolve`")
