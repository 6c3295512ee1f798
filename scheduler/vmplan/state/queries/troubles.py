"""Which hosts are in trouble, by kind. It reads the state, and searches for nothing."""

from collections.abc import Iterable, Iterator
from enum import StrEnum, auto

from vmplan.cluster.host import HostBook
from vmplan.cluster.host_status import Hold
from vmplan.state.queries.explain import in_doubt
from vmplan.state.state import State


class HostTrouble(StrEnum):
    UNREACHABLE = auto()
    MISSING = auto()
    FENCED = auto()
    FENCE_FAILED = auto()
    SET_ASIDE = auto()
    STRAY_VMS = auto()
    DRAIN_BLOCKED = auto()
    OVERDUE_ACTION = auto()
    UNKNOWN_OUTCOME = auto()
    UNPROTECTED = auto()


def troubled_hosts(
    state: State, now: float, unprotected: Iterable[str]
) -> dict[HostTrouble, set[str]]:
    """The known hosts for each kind. `unprotected` is given, since it does take a search."""
    ledger, books = state.ledger, state.inventory.hosts
    found: dict[HostTrouble, set[str]] = {trouble: set() for trouble in HostTrouble}
    for host, book in books.items():
        for trouble in _in_status(book):
            found[trouble].add(host)
    found[HostTrouble.DRAIN_BLOCKED] = {h for h, how in state.drains.items() if how == "blocked"}
    found[HostTrouble.UNPROTECTED] = set(unprotected)
    for action_id in ledger.unsettled:
        record = ledger.records[action_id]
        hosts = record.action.host, record.action.source or record.action.host
        if ledger.watchdog.overdue(record, now):
            found[HostTrouble.OVERDUE_ACTION].update(hosts)
        if in_doubt(record):
            found[HostTrouble.UNKNOWN_OUTCOME].update(hosts)
    return {trouble: hosts & books.keys() for trouble, hosts in found.items()}


def _in_status(book: HostBook) -> Iterator[HostTrouble]:
    status = book.status
    # An operator who has emptied a host and taken it out of service may well switch it off.
    expected = status.hold == Hold.FENCED or (status.hold and not book.vms)
    if status.lost and not expected:
        yield HostTrouble.UNREACHABLE if status.unreachable else HostTrouble.MISSING
    if status.hold == Hold.FENCED:
        yield HostTrouble.FENCED
    if status.fence_error:
        yield HostTrouble.FENCE_FAILED
    if status.resting_until:
        yield HostTrouble.SET_ASIDE
    if status.strays and any(stray.alerts for stray in status.strays):
        yield HostTrouble.STRAY_VMS
