"""Describes the effect of disruptive operations on VMs and hosts, for `ConsoleCommand.harm`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from vmplan.cluster.admission import projected
from vmplan.cluster.record import VMState
from vmplan.plan.action import Operation
from vmplan.plan.states import UNSETTLED
from vmplan.state.chains import chain_to_follow
from vmplan.state.commands.base import clause, sentence
from vmplan.state.fence_outcomes import FenceOutcome, outcome_of_fence
from vmplan.state.queries.protection import restart_placement
from vmplan.state.state import State

HARMS: dict[str, tuple[str, str]] = {
    Operation.TERMINATE: (
        "is terminated for good, and its disks stay only if the driver keeps them",
        "are terminated for good, and their disks stay only if the driver keeps them",
    ),
    Operation.POWEROFF: (
        "is powered off, perhaps by force if it does not shut down",
        "are powered off, perhaps by force if they do not shut down",
    ),
    Operation.REBOOT: ("is rebooted", "are rebooted"),
    Operation.FENCE: ("loses its power, with its VMs", "lose their power, with their VMs"),
}
"""The operations that destroy or interrupt, each with a singular and a plural predicate."""

_OUTCOME_TEXTS = {
    "stranded": (
        "stays down, since no other host could take it",
        "stay down, since no other host could take them",
    ),
    "homeless": (
        "stays down until another host has room that its rules allow",
        "stay down until other hosts have room that their rules allow",
    ),
    "crowded": (
        "may stay down, since the other hosts cannot take every VM",
        "may stay down, since the other hosts cannot take them all",
    ),
    "twin": (
        "stays down while a second copy of it may run",
        "stay down while second copies of them may run",
    ),
    "restarted": (
        "starts on another host, and runs twice if {host} is still up",
        "start on other hosts, and run twice if {host} is still up",
    ),
    "migrating": (
        "is being migrated, and nothing restarts it until that has a result",
        "are being migrated, and nothing restarts them until that has a result",
    ),
    "preempted": ("is preempted, and waits for a host", "are preempted, and wait for hosts"),
    "forgotten": ("is forgotten for good", "are forgotten for good"),
    "parked": ("stays off, and is parked", "stay off, and are parked"),
}
"""What may become of the VMs of a fenced host, in the order in which a warning says it."""
_OUTCOME_KEYS = {
    FenceOutcome.MIGRATING: "migrating",
    FenceOutcome.ENDED: "forgotten",
    FenceOutcome.PREEMPTED: "preempted",
    FenceOutcome.FORGOTTEN: "forgotten",
    FenceOutcome.PARKED: "parked",
    FenceOutcome.TWIN: "twin",
    FenceOutcome.RESTARTED: "restarted",
}


def harm_of(operation: str, names: Iterable[str]) -> str:
    return clause(names, *HARMS[operation]) if operation in HARMS else ""


def harm_to(state: State, operation: str, names: Sequence[str]) -> str:
    """Like `harm_of`, but also warns that a paused guest cannot shut itself down."""

    def is_paused(vm: str) -> bool:
        record = state.inventory.vms.get(vm)
        return bool(record and projected(record, chain_to_follow(state, vm))[0] is VMState.PAUSED)

    if operation != Operation.POWEROFF:
        return harm_of(operation, names)
    paused = dict.fromkeys(filter(is_paused, names))
    return sentence(
        harm_of(operation, (name for name in names if name not in paused)),
        clause(
            paused,
            "is paused, so it may be forced off, and lose what is in its memory",
            "are paused, so they may be forced off, and lose what is in their memory",
        ),
    )


def outcomes_if_fenced(state: State, host: str) -> str:
    """What becomes of each VM that is on a host, or was sent to it. Empty if there is none."""
    actions = [r.action for r in state.ledger.on_host(host) if r.state in UNSETTLED]
    records = state.inventory.vms
    sent = (action.vm for action in actions if action.vm in records)
    vms = sorted({*state.inventory.hosts[host].residents, *sent})
    outcomes = {vm: _OUTCOME_KEYS[outcome_of_fence(state, records[vm], host)] for vm in vms}
    if to_restart := [vm for vm in vms if outcomes[vm] == "restarted"]:
        found = restart_placement(state, host, to_restart)
        if not found.found:
            outcomes.update((record.vm.id, "crowded") for record, _ in found.hard)
            outcomes.update(dict.fromkeys(found.homeless, "homeless"))
        outcomes.update(dict.fromkeys(found.stranded, "stranded"))
    by_outcome = defaultdict(list)
    for vm, outcome in outcomes.items():
        by_outcome[outcome].append(vm)
    return sentence(
        *(
            clause(by_outcome[outcome], of_one.format(host=host), of_many.format(host=host))
            for outcome, (of_one, of_many) in _OUTCOME_TEXTS.items()
        )
    )
