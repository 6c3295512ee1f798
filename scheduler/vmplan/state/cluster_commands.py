"""The console's commands on hosts and VMs. A name that is not known is an error, not a no-op."""

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.errors import InputError
from vmplan.state import maintenance
from vmplan.state.arguments import Answer, Arguments, Command
from vmplan.state.rows import vm_from
from vmplan.state.state import State
from vmplan.values import some


def _done(message: str) -> Answer:
    return {"ok": True, "message": message}


def _add_hosts(state: State, now: float, arguments: Arguments) -> Answer:
    hosts = arguments.each("hosts", lambda fields: Host(**fields))
    known = len(state.inventory.hosts)
    state.add_hosts(hosts)
    new = len(state.inventory.hosts) - known
    return _done(f"{new:,} added, {len(hosts) - new:,} known already: {some(h.id for h in hosts)}")


def _request(state: State, now: float, arguments: Arguments) -> Answer:
    state.request(vms := arguments.each("vms", vm_from), now)
    return _done(f"requested {some(vm.id for vm in vms)}")


def _vms(state: State, arguments: Arguments) -> tuple[str, ...]:
    names = values.names(arguments["vms"], "vms")
    if unknown := [name for name in names if name not in state.inventory.vms]:
        raise InputError(f"unknown VM {some(map(repr, unknown))}")
    return names


def _release(state: State, now: float, arguments: Arguments) -> Answer:
    state.release(vms := _vms(state, arguments), now)
    return _done(f"released {some(vms)}")


def _retry(state: State, now: float, arguments: Arguments) -> Answer:
    state.retry(vms := _vms(state, arguments))
    return _done(f"trying {some(vms)} again")


def _host(state: State, arguments: Arguments) -> str:
    return state.inventory.book(values.name(arguments["host"], "host")).host.id


def _standing(state: State, host: str) -> Answer:
    book = state.inventory.hosts[host]
    vms = f"; VMs on it: {book.vms:,}" * bool(book.standing.closed)
    return _done(f"{host} is {book.standing.closed or 'active'}{vms}")


def _cordon(state: State, now: float, arguments: Arguments) -> Answer:
    maintenance.cordon(state, host := _host(state, arguments), now)
    return _standing(state, host)


def _drain(state: State, now: float, arguments: Arguments) -> Answer:
    maintenance.drain(state, host := _host(state, arguments), now)
    return _standing(state, host)


def _undrain(state: State, now: float, arguments: Arguments) -> Answer:
    maintenance.undrain(state, host := _host(state, arguments), now)
    return _standing(state, host)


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


COMMANDS: dict[str, Command] = {
    "add_hosts": _add_hosts,
    "request": _request,
    "release": _release,
    "retry": _retry,
    "cordon": _cordon,
    "drain": _drain,
    "undrain": _undrain,
    "fence": _fence,
    "decommission": _decommission,
}
