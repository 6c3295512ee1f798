"""Decides an action's outcome from the observed state of its domain.

Nothing here depends on remembering what was sent, so a probe works just as well after a restart.
"""

from typing import assert_never

from vmplan.drivers.libvirt import gpus
from vmplan.drivers.libvirt.observation import Domain, Extra, Phase
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation, Outcome


def outcome(action: Action, domain: Domain | None) -> Outcome:
    """The outcome of an action on one host. `domain` is None if the host does not have it."""
    if domain is None and action.operation not in (Operation.DEPLOY, Operation.TERMINATE):
        raise ActionFailed(f"{action.host} has no domain called {action.vm}")
    phase = domain.phase if domain else None
    match operation := Operation(action.operation):
        case Operation.DEPLOY:
            in_progress, done = phase is Phase.STARTING, phase not in (None, Phase.OFF)
        case Operation.RESUME:
            in_progress = phase is Phase.STARTING
            done = domain is not None and domain.active and not (domain.crash or domain.why_paused)
        case Operation.RESIZE:
            in_progress, done = False, domain is not None and _has_new_size(action, domain)
        case Operation.POWEROFF:
            in_progress, done = phase is Phase.STOPPING, phase is Phase.OFF
        case Operation.TERMINATE:
            in_progress, done = phase is Phase.STOPPING, domain is None
        case Operation.MIGRATE:
            raise AssertionError("a migration involves two hosts; use migration_outcome")
        case Operation.REBOOT:
            raise AssertionError("a reboot leaves no trace in a domain's state; use DomainReboot")
        case Operation.PREFETCH | Operation.FENCE:
            raise AssertionError(f"a {operation} has no domain")
        case _:
            assert_never(operation)
    if in_progress:
        return Outcome.RUNNING
    return Outcome.DONE if done else Outcome.ABSENT


def check_uuid(action: Action, host: str, found: object, on_source: object = None) -> None:
    """Fail the action if the domain `found` on `host` has the VM's name but another UUID.

    The expected UUID is that of the domain on a migration's source, or else the stored one.
    """
    known = on_source if isinstance(on_source, Domain) else StoredDomain.of(action.facts)
    if isinstance(found, Domain) and known is not None and found.uuid != known.uuid:
        raise ActionFailed(f"{host} has another domain called {action.vm}", blame="vm")


def _has_new_size(action: Action, domain: Domain) -> bool:
    """Whether both the guest and the definition have it. This needs a domain from a poll."""
    if action.spec is None or domain.definition is None or Extra.SAVE in domain.extras:
        return False
    if gpus.shortfall(action, len(domain.definition.with_devices(domain.plugged).gpus)):
        return False
    wanted = domain.definition.matching_size(action.spec.resources)
    sizes = domain.definition.resources, domain.live_size or {}
    return all(wanted.get(name, had) == had for size in sizes for name, had in size.items())


def migration_outcome(
    action: Action, source: Domain | Exception | None, target: Domain | Exception | None
) -> Outcome:
    """The outcome of a migration. An exception stands for a host that could not be queried.

    Query the source first, so that a domain that has left the source is found on the target.
    """
    on_source = source if isinstance(source, Domain) else None
    on_target = target if isinstance(target, Domain) else None
    if on_source and on_source.migrating:
        return Outcome.RUNNING
    source_runs = on_source is not None and on_source.phase is Phase.RUNNING
    if on_target and on_target.phase in (Phase.MOVING, Phase.STARTING):
        # If the source sends nothing, the target may be waiting for a migration that is dead.
        return Outcome.UNKNOWN if source_runs else Outcome.RUNNING
    if on_target and on_target.active:
        # The target runs a guest only once the source has stopped it for good.
        return Outcome.UNKNOWN if source_runs else Outcome.DONE
    if source_runs:
        return Outcome.ABSENT
    for host in (source, target):
        if isinstance(host, Exception):
            raise host
    if on_source and on_source.phase is Phase.MOVING:
        raise ActionFailed(f"{action.vm} was left paused on {action.source}")
    if on_source:
        return Outcome.ABSENT
    if on_target:
        return Outcome.DONE
    raise ActionFailed(f"neither {action.source} nor {action.host} has {action.vm}")
