"""Taking in what a back end sees, trusting it no further than it goes.

An inventory may be late, partial or contradictory:

- It takes time to gather, so it undoes nothing that happened after it began: an action, a fence, a
  decommission, an `occupy`, or what a newer inventory showed, even if that changed nothing.
- It speaks only of the hosts that it lists VMs for. Nothing is forgotten on the others.
- A VM's data and facts cannot be had back, so a VM that has any is not forgotten on a guess.
- A host or a VM that makes no sense is set aside, and the rest is taken in. A VM that is set aside,
  and each further copy of a VM, stays on its host as a *stray*, which takes room.
"""

from vmplan.cluster.host import Host
from vmplan.state.commands.alerts import set_alert
from vmplan.state.commands.hosts import add_hosts, cancel_arrivals
from vmplan.state.state import State
from vmplan.state.sync.report import MISSING, InventoryReport, Synced, accept_valid
from vmplan.state.sync.vms import VMSync
from vmplan.values import some

_ALERT = "inventory"
_RETIRED = "it was decommissioned"


def sync(state: State, report: InventoryReport, now: float) -> Synced:
    result = Synced()
    overtaken = report.dated and state.watermarks.supersedes(report.began_at, now)
    if not overtaken:
        _sync_hosts(state, report, now, result)
    listed = {*report.running, *report.off, *(report.unmanaged or ())}
    watermarks = state.watermarks.after(report.began_at, now, state.inventory.hosts, listed)
    vms = VMSync(state, report, watermarks, now, result)
    vms.run()
    state.watermarks = watermarks
    if not overtaken:
        if report.running:
            state.inventory.set_astray(vms.astray)
        # A stray raises an alert on its host. These have no host to do so.
        odd = [f"host {h} ({why})" for h, why in result.hosts_set_aside.items() if why != _RETIRED]
        homeless = {vm: f"it is on {host}" for vm, host in state.inventory.astray.items()}
        homeless |= {vm: result.set_aside[vm] for vm in vms.homeless}
        odd += [f"VM {vm} ({why})" for vm, why in homeless.items()]
        set_alert(state, _ALERT, f"set aside: {some(odd)}" if odd else "")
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
    sound = [host for host in listed.values() if host.id not in aside]
    aside |= accept_valid(
        sound, lambda hosts: add_hosts(state, hosts, report.began_at), lambda host: host.resources
    )

    for name, book in inventory.hosts.items():
        lost = "" if name in listed else MISSING
        if name in report.unreachable:
            lost = f"unreachable: {report.unreachable[name]}".removesuffix(": ")
        disabled = (report.disabled[name] or "disabled") if name in report.disabled else ""
        news = (lost, disabled) != (book.status.lost, book.status.disabled)
        if news:
            inventory.set_status(name, lost=lost, disabled=disabled)
            if lost or disabled:
                cancel_arrivals(state, name, now)
        if name not in before:
            result.hosts_added.append(name)
        elif news or (book.host is not before[name] and book.host != before[name]):
            result.hosts_changed.append(name)
