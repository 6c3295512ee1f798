"""What each host has allocated to its VMs, and what open actions have claimed of it.

A host's accounts always equal the sum of its VMs and its claims, and room that comes free always
wakes the scheduler.
"""

from collections import Counter

from vmplan.cluster.host import HostBook
from vmplan.cluster.host_registry import HostRegistry
from vmplan.cluster.parts import parts_of
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.terms import TermMatcher
from vmplan.cluster.tally import tally
from vmplan.cluster.wakeups import Wake, Wakeups
from vmplan.collector import untrack
from vmplan.plan.action import Action, Operation
from vmplan.plan.states import DONE, FINAL, UNSETTLED, ActionRecord

_Claim = tuple[int, str, Shape, bool]
"""The action's ID, the host, the size, and whether the action was sent.

It is a plain tuple, because the garbage collector skips those.
"""


def has_claim(record: ActionRecord) -> bool:
    """Whether an action holds room.

    A resize always does: an empty claim may grow with new facts.
    """
    return bool(record.claim) or record.action.operation is Operation.RESIZE


class HostAccounts(HostRegistry):
    def __init__(self, wakeups: Wakeups) -> None:
        super().__init__(wakeups)
        self.vms: dict[str, VMRecord] = {}
        self.matcher = TermMatcher(self.vms.keys(), self._route)
        self.affinity = self.matcher.affinity
        self._claims: dict[str, tuple[_Claim, ...]] = {}
        """Each VM's claims, in the order in which they were made."""
        self._held_images: dict[int, str] = {}

    def claim(self, record: ActionRecord) -> None:
        """Update the accounts to match an action's claim, which ends once the action is settled."""
        action = record.action
        if record.state in FINAL:
            self.unclaim(action)
            if record.state is not DONE:
                self._left(action.vm, action.host)
            return
        claims, book = self._claims.get(action.vm, ()), self.hosts[action.host]
        shape, sent = record.claim, record.state in UNSETTLED
        counted: Shape = ()
        if (index := _position(claims, action)) < len(claims):
            _, _, counted, was_sent = claims[index]
            if was_sent:
                _add(book.arriving, counted, -1)
        elif action.operation is not Operation.RESIZE:
            book.vms += 1
            if image := self.vms[action.vm].vm.image:
                self.hold_image(action, image)
            if action.after:
                book.dependent[action.id] = action
        claim = action.id, action.host, shape, sent
        self._claims[action.vm] = untrack((*claims[:index], claim, *claims[index + 1 :]))
        if counted != shape:
            self._post(book, book.claimed, shape, +1)
            if counted:
                self._post(book, book.claimed, counted, -1)
                self._left(action.vm, action.host)
        if sent:
            _add(book.arriving, shape, +1)
        self._reroute(action.vm)

    def unclaim(self, action: Action) -> None:
        """Take an action's claim out of the accounts."""
        claims, book = self._claims.pop(action.vm), self.hosts[action.host]
        _, _, shape, sent = claims[index := _position(claims, action)]
        if len(claims) > 1:
            self._claims[action.vm] = claims[:index] + claims[index + 1 :]
        self.release_image(action)
        book.dependent.pop(action.id, None)
        if action.operation is not Operation.RESIZE:
            book.vms -= 1
        self._post(book, book.claimed, shape, -1)
        if sent:
            _add(book.arriving, shape, -1)
        self._reroute(action.vm)

    def parts_on(self, vm: str, host: str) -> Shape:
        """A VM's parts on its own host, or else those that it has claimed on another."""
        if (record := self.vms[vm]).host == host:
            return record.parts
        claims = self._claims.get(vm, ())
        return next((parts_of(shape) for _, target, shape, _ in claims if target == host), ())

    def parts_before(self, vm: str, action_id: int | None = None) -> Shape:
        """A VM's parts on the host that it is on before an action, or after all of them."""
        record = self.vms[vm]
        host, parts = record.home, record.parts
        for claimer, target, shape, _ in self._claims.get(vm, ()):
            if target != host and (action_id is None or claimer < action_id):
                host, parts = target, parts_of(shape)
        return parts

    def hold_image(self, action: Action, image: str) -> None:
        """Count an image as in use on an action's host, until `release_image`."""
        if action.id not in self._held_images:
            self._held_images[action.id] = image
            self._use_image(self.hosts[action.host], image, +1)

    def release_image(self, action: Action) -> None:
        if image := self._held_images.pop(action.id, None):
            self._use_image(self.hosts[action.host], image, -1)

    def claim_for_placeholder(self, host: str, shape: Shape, sign: int) -> None:
        """Claim room on a host, or with a sign of -1 give it back."""
        _add(self.hosts[host].claimed, shape, sign)
        self._outdated.add(host)

    def _left(self, vm_id: str, host: str | None) -> None:
        """Wake the VMs that wait for room on a host, or for this VM to leave it."""
        if host is not None:
            self.wakeups.wake(Wake.ROOM, host)
        for term in self.affinity.terms.get(vm_id, ()):
            self.wakeups.wake(Wake.AFFINITY, term[1])

    def _allocate(self, record: VMRecord | None, sign: int) -> None:
        if record is not None and (home := record.home) is not None:
            book = self.hosts[home]
            self._post(book, book.allocated, record.footprint, sign)
            book.vms += sign
            if record.vm.image is not None:
                self._use_image(book, record.vm.image, sign)
            if sign > 0:
                book.residents[record.vm.id] = None
            else:
                del book.residents[record.vm.id]

    def _use_image(self, book: HostBook, image: str, sign: int) -> None:
        tally(book.images_in_use, image, sign)
        self._outdated.add(book.host.id)

    def _post(self, book: HostBook, account: Counter[str], shape: Shape, sign: int) -> None:
        _add(account, shape, sign)
        self._outdated.add(book.host.id)

    def _reroute(self, vm_id: str) -> None:
        if vm_id in self.affinity.terms:
            self.affinity.move(vm_id, self._route(vm_id))

    def _route(self, vm_id: str) -> Route:
        home = self.vms[vm_id].home
        planned: tuple[str, ...] = () if home is None else (home,)
        present = planned
        for _, host, _, sent in self._claims.get(vm_id, ()):
            if planned and planned[-1] == host:  # A resize.
                continue
            planned += (host,)
            if sent:
                present += (host,)
        return Route(planned, present, planned[-1:])


def _position(claims: tuple[_Claim, ...], action: Action) -> int:
    """Where an action's claim is among those of its VM. Past the end if it has none."""
    for index, claim in enumerate(claims):
        if claim[0] == action.id:
            return index
    return len(claims)


def _add(account: Counter[str], shape: Shape, sign: int) -> None:
    for name, units in shape:
        account[name] += sign * units
