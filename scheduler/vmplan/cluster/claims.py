"""The cells and devices that an action claims, and that a VM is allocated on its host."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import attrs

from vmplan.cluster.hardware import CELLS
from vmplan.cluster.host import HostBook
from vmplan.cluster.parts import Need, Room, allocation_of, parts_of, under
from vmplan.cluster.record import ARRIVALS, VMRecord, VMState
from vmplan.cluster.resources import Shape, excess, shape_of, total
from vmplan.plan.action import Operation


def claim_for(
    record: VMRecord, operation: str, book: HostBook, held: Shape, had: Shape = ()
) -> Shape:
    """The room that an action on a VM holds on its host until it is settled.

    `held` is the VM's parts there before a resize, and `had` the claim that this one replaces. A
    resize stays on the VM's cells and devices, since a running guest cannot leave them.
    """
    own = parts_of(had)
    if operation in ARRIVALS:
        return record.shape + book.layout.choose(record.need, book.room_with(own), keep=own)
    if operation is not Operation.RESIZE or record.resizing is None:
        return ()
    keep = total([held, own])
    parts = book.layout.choose(_resized(record), book.room_with(keep), keep=keep)
    return record.growth + excess(parts, held)


def parts_after(record: VMRecord, operation: str, book: HostBook, claim: Shape) -> Shape:
    """A VM's parts once its next action has succeeded."""
    if operation in ARRIVALS:
        return parts_of(claim)
    if operation is not Operation.RESIZE or record.resizing is None:
        return record.parts
    keep = total([record.parts, parts_of(claim)])
    return book.layout.choose(_resized(record), book.room_with(keep), keep=keep)


def with_fitting_parts(
    old: VMRecord | None, new: VMRecord, books: Mapping[str, HostBook]
) -> VMRecord:
    """Give a VM's new record parts that suit its size and its host.

    An allocation in its facts is dropped once the VM leaves the host that it was observed on.
    """
    if (facts := new.facts) is not None and facts.allocation and old is not None:
        has_left = old.host not in (None, new.host) and old.facts is facts
        if has_left or new.state is VMState.STARTING:
            new = new._replace(facts=attrs.evolve(facts, allocation={}))
    if (home := new.home) is None:
        holds_some = not new.parts or new.host or new.reserved
        return new if holds_some else new._replace(parts=(), guessed=())
    book, resized = books[home], old is not None and old.shape != new.shape
    if old is None or old.home != home:
        return with_observed_parts(new, book, book.free, resized=resized)
    if (old.need, old.parts) == (new.need, new.parts) and old.facts is new.facts:
        return new
    return with_observed_parts(new, book, book.room_with(old.parts), resized=resized)


def with_observed_parts(
    record: VMRecord, book: HostBook, room: Room, *, resized: bool = False
) -> VMRecord:
    """Give a VM on a host the parts that its facts state, or else its earlier ones, or a guess.

    It keeps parts that the host seems not to have, since the host's description may be wrong.
    """
    layout, need, keep, guessed = book.layout, record.need, record.parts, set(record.guessed)
    if record.facts is not None and (real := record.facts.allocation):
        need = record.shape, len(real.get(CELLS, ())) or record.vm.cells
        stated = layout.given(need, real)
        keep = stated + excess(keep, under(keep, allocation_of(stated)))
        guessed -= allocation_of(stated).keys()
    parts, had = layout.choose(need, room, keep=keep), allocation_of(keep)
    gone = allocation_of(tuple(part for part in keep if part[0] not in layout.capacity))
    if lost := set() if resized else gone.keys() - guessed:
        parts = total([excess(parts, under(parts, lost)), under(keep, lost)])
    now = allocation_of(parts)
    keys = tuple(key for key in now if key in guessed or not {*now[key]} <= {*had.get(key, ())})
    same = (parts, keys) == (record.parts, record.guessed)
    return record if same else record._replace(parts=parts, guessed=keys)


def reassign_guessed(records: Sequence[VMRecord], book: HostBook) -> Iterator[VMRecord]:
    """Reassign the guessed parts of some VMs on one host, the largest VM first."""

    def size(record: VMRecord) -> tuple[int, float]:
        shares = (n / book.capacity[name] for name, n in record.shape if book.capacity[name])
        devices = (n for name, n in record.shape if name in book.layout.devices)
        return max(devices, default=0), max(shares, default=0)

    free = Counter({part: book.free(part) for part in book.layout.capacity})
    free.update(dict(total(under(record.parts, record.guessed) for record in records)))
    for record in sorted(records, key=size, reverse=True):
        known = excess(record.parts, under(record.parts, record.guessed))
        dealt = with_observed_parts(record._replace(parts=known), book, free.__getitem__)
        free.subtract(dict(excess(dealt.parts, known)))
        yield dealt


def _resized(record: VMRecord) -> Need:
    return shape_of(record.resizing or {}), record.vm.cells
