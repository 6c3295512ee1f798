"""The checks that come before a call to oned. Each raises `ActionFailed` to refuse the action."""

from vmplan import values
from vmplan.drivers.opennebula.controller import mobility, queries
from vmplan.drivers.opennebula.controller.outcome import Observation, unreadable_record
from vmplan.drivers.opennebula.controller.rpc import Oned, Unreadable
from vmplan.drivers.opennebula.model.fields import NO_ID, parse_id
from vmplan.drivers.opennebula.model.records import PENDING, OneHost, OneVM
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action, Operation


def check_vm(action: Action, observed: Observation, *, live: bool) -> None:
    """Fail a deploy or a migration that the VM's state no longer allows.

    `observed` must not show a `resched` flag that vmplan set. `live` is the driver's setting.
    """
    match action.operation:
        case Operation.MIGRATE:
            if why := mobility.why_immovable(observed, live=live):
                raise blameless(why)
            if is_for_resched(action) and not observed.vm.resched:
                raise blameless("it is no longer flagged `resched` in oned")
        case Operation.DEPLOY:
            if observed.fault:
                raise blameless(unreadable_record(observed.fault))
            if observed.vm.state != PENDING:
                raise blameless(f"VM {action.vm} is not pending in oned")


async def check_host(oned: Oned, host: str) -> None:
    """Fail unless a host takes VMs. oned would accept a candidate that was disabled since."""
    if not (await fresh_host(oned, host)).usable:
        raise blameless(f"host {host} takes no VMs in oned")


async def fresh_host(oned: Oned, host: str) -> OneHost:
    try:
        return await queries.read_host(oned, checked_id(host, "host"))
    except (InputError, Unreadable) as error:
        raise blameless(f"the record of host {host} cannot be read: {error}") from None


def checked_id(name: str, what: str) -> int:
    if (number := parse_id(name)) == NO_ID:
        why = f"{what} {values.shown(name)} is not one of oned's IDs, which are numbers"
        raise ActionFailed(why, blame="vm")
    return number


def size_template(action: Action, vm: OneVM) -> str:
    """The argument of `vm.resize`. Fails for a size that oned would store as another one."""
    size = action.spec.resources if action.spec else {}
    cpu, memory = size.get("cpu", 0), size.get("memory", 0)
    if size.keys() != {"cpu", "memory"}:
        why = "a VM's size in oned is its cpu and its memory, no more and no less"
    elif memory != int(memory):
        why = f"oned takes memory in whole MiB, not {memory:.15g}"
    elif cpu != round(cpu, 0 if vm.pinned else 2):
        unit = "whole cores for a pinned VM" if vm.pinned else "hundredths of a core"
        why = f"oned takes cpu in {unit}, not {cpu:.15g}"
    else:  # oned ignores a pinned VM's CPU, and sets it to its VCPU.
        return f'{"VCPU" if vm.pinned else "CPU"}="{cpu:.15g}"\nMEMORY="{int(memory)}"'
    raise ActionFailed(why, blame="vm", retry=False)


def is_for_resched(action: Action) -> bool:
    """Whether someone else's flag caused the move. Only then does `hosts` omit the source."""
    spec = action.spec
    return spec is not None and spec.hosts is not None and action.source not in spec.hosts


def blameless(why: str) -> ActionFailed:
    """A failure that counts against neither the VM nor its host."""
    return ActionFailed(why, blame="nobody")
