"""The console's commands on hosts, VMs and tenants. An unknown name is an error, not a no-op."""

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.record import VMState
from vmplan.errors import InputError
from vmplan.plan.states import UNSETTLED
from vmplan.state import maintenance, tenancy
from vmplan.state.commands.arguments import Answer, Arguments, Command
from vmplan.state.persistence.rows import vm_from
from vmplan.state.persistence.tenant_rows import application_from
from vmplan.state.state import State
from vmplan.tenants.queues import Queue, Quota
from vmplan.values import distinct, some


def _done(message: str) -> Answer:
    return {"ok": True, "message": message}


def _add_hosts(state: State, now: float, arguments: Arguments) -> Answer:
    hosts = arguments.each("hosts", lambda fields: Host(**fields))
    known = len(state.inventory.hosts)
    state.add_hosts(hosts)
    new = len(state.inventory.hosts) - known
    return _done(f"{new:,} added, {len(hosts) - new:,} known already: {some(h.id for h in hosts)}")


def _readmit(state: State, now: float, arguments: Arguments) -> Answer:
    hosts = values.names(arguments["hosts"], "hosts")
    if others := [host for host in hosts if host not in state.inventory.retired]:
        raise InputError(
            f"give --cpu, --memory or --resource for {some(others)}; "
            "only a decommissioned host needs none"
        )
    for host in hosts:
        state.inventory.readmit(host)
    return _done(f"the next inventory may add {some(hosts)} again")


def _request(state: State, now: float, arguments: Arguments) -> Answer:
    vms = arguments.each("vms", vm_from)
    known = [vm.id for vm in vms if vm.id in state.inventory.vms]
    state.request(vms, now)
    text = f"requested {some(vm.id for vm in vms)}"
    return _done(f"{text}; known already, and left as it is: {some(known)}" if known else text)


def _vms(state: State, arguments: Arguments) -> tuple[str, ...]:
    names = values.names(arguments["vms"], "vms")
    if unknown := [name for name in names if name not in state.inventory.vms]:
        raise InputError(some(map(state.inventory.unknown_vm, unknown)))
    return names


def _release(state: State, now: float, arguments: Arguments) -> Answer:
    state.release(vms := _vms(state, arguments), now)
    return _done(f"released {some(vms)}")


def _retry(state: State, now: float, arguments: Arguments) -> Answer:
    state.retry(vms := _vms(state, arguments))
    return _done(f"trying {some(vms)} again")


def _host(state: State, arguments: Arguments) -> str:
    return state.inventory.book(values.name(arguments["host"], "host")).host.id


def _adopt(state: State, now: float, arguments: Arguments) -> Answer:
    """`vms` are the IDs of known VMs, and `described` are whole VMs, known or not."""
    inventory, host = state.inventory, _host(state, arguments)
    if host in inventory.fenced:
        raise InputError(f"{host} is fenced, so its VMs are started elsewhere; undrain it first")
    described = inventory.match(arguments.each("described", vm_from))
    try:
        known = [*_vms(state, arguments), *(vm.id for vm, record in described if record)]
    except InputError as error:
        raise InputError(f"{error}; describe a new VM as for `request`") from None
    new = [vm for vm, record in described if not record]
    if busy := [r.action for vm in known for r in state.chain(vm) if r.state in UNSETTLED]:
        why = f"wait for the result of {some(map(str, busy))}, or `resolve` it"
        return {"ok": False, "message": f"nothing is adopted while an action is in flight: {why}"}
    state.adopt(new, host, now)
    for vm_id in known:
        state.rebook(vm_id, VMState.RUNNING, host, f"its VM was adopted on {host}", now)
    return _done(f"adopted on {host}: {some([*known, *(vm.id for vm in new)])}")


def _host_answer(state: State, host: str) -> Answer:
    book = state.inventory.hosts[host]
    vms = f"; VMs on it: {book.vms + len(book.status.strays):,}" * bool(book.status.unschedulable)
    return _done(f"{host} is {book.status.unschedulable or 'active'}{vms}")


def _cordon(state: State, now: float, arguments: Arguments) -> Answer:
    maintenance.cordon(state, host := _host(state, arguments), now)
    return _host_answer(state, host)


def _drain(state: State, now: float, arguments: Arguments) -> Answer:
    maintenance.drain(state, host := _host(state, arguments), now)
    return _host_answer(state, host)


def _undrain(state: State, now: float, arguments: Arguments) -> Answer:
    maintenance.undrain(state, host := _host(state, arguments), now)
    return _host_answer(state, host)


def _fence(state: State, now: float, arguments: Arguments) -> Answer:
    book = state.inventory.hosts[host := _host(state, arguments)]
    residents = list(book.residents)
    maintenance.fence(state, host, now)
    freed = some(vm for vm in residents if vm not in book.residents)
    text = f"{host} is fenced" + f"; taken off it: {freed}" * bool(freed)
    return _done(text + f"; mid-migration: {some(book.residents)}" * bool(book.residents))


def _decommission(state: State, now: float, arguments: Arguments) -> Answer:
    fenced = values.instance(arguments["fenced"], bool, "fenced")
    maintenance.decommission(state, host := _host(state, arguments), fenced, now)
    return _done(f"{host} is decommissioned")


def _configure(state: State, now: float, arguments: Arguments) -> Answer:
    queues = quotas = None
    if arguments["queues"] is not None:
        queues = arguments.each("queues", lambda fields: Queue(**fields))
    if arguments["quotas"] is not None:
        quotas = arguments.each("quotas", lambda fields: Quota(**fields))
    tenancy.configure(state, queues, quotas)
    tree = state.tenants.tree
    return _done(f"queues: {len(tree.given):,}, quotas: {len(tree.quotas):,}")


def _add_applications(state: State, now: float, arguments: Arguments) -> Answer:
    applications = distinct(arguments.each("applications", application_from), "application")
    for application in applications:
        state.tenants.check(application)
    for application in applications:
        tenancy.add_application(state, application, now)
    return _done(f"added {some(application.id for application in applications)}")


def _remove_application(state: State, now: float, arguments: Arguments) -> Answer:
    app = state.tenants.get(name := values.name(arguments["application"], "application"))
    count = len(app.vms)
    tenancy.remove_application(state, name, now)
    return _done(f"{name} is removed; VMs released: {count:,}")


COMMANDS: dict[str, Command] = {
    "add_hosts": _add_hosts,
    "readmit": _readmit,
    "request": _request,
    "adopt": _adopt,
    "release": _release,
    "retry": _retry,
    "configure": _configure,
    "add_applications": _add_applications,
    "remove_application": _remove_application,
    "cordon": _cordon,
    "drain": _drain,
    "undrain": _undrain,
    "fence": _fence,
    "decommission": _decommission,
}
