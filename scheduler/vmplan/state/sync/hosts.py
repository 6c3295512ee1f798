"""The entry point of `sync`, and its reconciliation of hosts.

An inventory may be late, partial or contradictory, so these rules hold:

- An inventory takes time to gather, so it undoes nothing that happened after it began: an action, a
  fence, a decommission, an `occupy`, or a newer inventory, even one that changed nothing.
- It covers only the hosts whose VMs it lists. No VM is forgotten on any other host.
- A VM's data and facts cannot be recovered, so a VM that has any is never forgotten on a guess.
- A host that may be powered off at any moment keeps its VMs, so that the fence restarts them.
- An invalid host or VM is set aside, and the rest is accepted. A VM that is set aside, and each
  extra copy of a VM, is recorded on its host as a *stray*, which takes up capacity.
"""

from vmplan.cluster.host import Host
from vmplan.cluster.host_status import UNREACHABLE, Hold, HostStatus
from vmplan.cluster.record import POWERED
from vmplan.state import failover
from vmplan.state.commands.alerts import set_alert
from vmplan.state.commands.hosts import add_hosts
from vmplan.state.stale_actions import cancel_arrivals, follow_reachability
from vmplan.state.state import State
from vmplan.state.sync.report import MISSING, InventoryReport, Synced, accept_valid
from vmplan.state.sync.vms import VMSync
from vmplan.values import some

_ALERT = "inventory"
_RETIRED = "it was decommissioned"


def sync(state: State, report: InventoryReport, now: float) -> Synced:
    result = Synced()
    superseded = report.dated and state.watermarks.supersedes(report.began_at, now)
    if not superseded:
        _sync_hosts(state, report, now, result)
        failover.note_inventory(state, report, now)
    listed = {*report.running, *report.off, *(report.unmanaged or ())}
    watermarks = state.watermarks.after(report.began_at, now, state.inventory.hosts, listed)
    vms = VMSync(state, report, watermarks, now, result)
    vms.run()
    state.watermarks = watermarks
    if not superseded:
        if report.running:
            state.inventory.set_astray(vms.astray)
        # A stray raises its alert on its host. These have no known host, so they share one alert.
        problems = [
            f"host {h} ({why})" for h, why in result.hosts_set_aside.items() if why != _RETIRED
        ]
        reasons = {vm: f"it is on {host}" for vm, host in state.inventory.astray.items()}
        reasons |= {vm: result.set_aside[vm] for vm in vms.on_unknown_hosts}
        problems += [f"VM {vm} ({why})" for vm, why in reasons.items()]
        set_alert(state, _ALERT, f"set aside: {some(problems)}" if problems else "")
    return result


def _sync_hosts(state: State, report: InventoryReport, now: float, result: Synced) -> None:
    inventory, aside = state.inventory, result.hosts_set_aside
    before = {host: book.host for host, book in inventory.hosts.items()}
    listed: dict[str, Host] = {}
    for host in report.hosts:
        retired_at = inventory.retired.get(host.id)
        if retired_at is not None and (report.began_at <= retired_at or not report.readmit):
            aside[host.id] = _RETIRED
        elif (first := listed.setdefault(host.id, host)) is not host and first != host:
            aside[host.id] = "it is given twice, in two different ways"
    valid = [host for host in listed.values() if host.id not in aside]
    aside |= accept_valid(
        valid, lambda hosts: add_hosts(state, hosts, report.began_at), lambda host: host.resources
    )

    for name, book in inventory.hosts.items():
        lost = "" if name in listed else MISSING
        if name in report.unreachable:
            why = report.unreachable[name].removeprefix(f"{name}: ")  # It follows the host's name.
            lost = f"{UNREACHABLE}: {why}".removesuffix(": ")
        disabled = (report.disabled[name] or "disabled") if name in report.disabled else ""
        status_changed = (lost, disabled) != (book.status.lost, book.status.disabled)
        if lost or book.status.lost:
            _update_lost_at(state, name, book.status._replace(lost=lost), now)
        if status_changed:
            old = book.status
            returned = old.hold == Hold.FENCED and not lost and bool(old.lost or old.returned)
            inventory.set_status(name, lost=lost, disabled=disabled, returned=returned)
            if old.unreachable and not book.status.unreachable and state.settings.fence_after:
                ran = (vm for vm in book.residents if inventory.vms[vm].state in POWERED)
                inventory.set_status(name, unseen=tuple(sorted(ran)))
            follow_reachability(state, name, bool(book.status.out_of_reach), now)
            if lost or disabled:
                cancel_arrivals(state, name, now)
        if name not in before:
            result.hosts_added.append(name)
        elif status_changed or (book.host is not before[name] and book.host != before[name]):
            result.hosts_changed.append(name)


def mark_missing(state: State, host: str, now: float) -> None:
    """Do at once what the next inventory would, for a host that has no VM and no open action."""
    if (book := state.inventory.hosts.get(host)) is not None:
        _update_lost_at(state, host, book.status._replace(lost=MISSING), now)
        state.inventory.set_status(host, lost=MISSING)
        follow_reachability(state, host, True, now)


def _update_lost_at(state: State, host: str, new: HostStatus, now: float) -> None:
    """Keep `lost_at`. It starts anew with any break, and if the clock has been set back past it."""
    old = state.inventory.hosts[host].status
    same = (bool(old.lost), old.unreachable) == (bool(new.lost), new.unreachable)
    if not same or old.lost_at is None or old.lost_at > now:
        state.inventory.set_status(host, lost_at=now if new.lost else None, spared_until=0)
