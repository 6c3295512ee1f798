"""Evening out each resource's load, from the hottest host down, by moves and swaps.

A step is between two hosts whose loads of some resource differ by more than the tolerance. It must
narrow that gap, lower the higher of the two loads, and lower the unevenness of all the resources
together. So the search ends, and a VM that would overload any host stays where it is.
"""

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance.evenness import Evenness, Gaps
from vmplan.planners.rebalance.lookahead import look_ahead
from vmplan.planners.rebalance.model import RebalanceModel

_ABOUT_EQUAL = 0.9
"""Gains of at least this part of the best count as equal, and the least memory decides."""
_COOLEST = 24
"""How many of the least loaded hosts are looked at first for a move."""
_SWAP_HOSTS = 12
_SWAPS_WEIGHED_FROM = 0.7
"""Swaps are costly to weigh, so only if their last gain was this part of the best move's."""
_SWAPS_TRIED = 12
_MAX_SWAP_PAIRS = 50_000
_SWAP_GAIN = 0.02
"""The least by which a swap, which costs two or three migrations, must narrow a gap."""
_SOURCES_ON_A_BUDGET = 4
"""With a budget of migrations, each step is the best among this many source hosts."""


def even_out(model: RebalanceModel) -> None:
    evenness = Evenness(model)
    while _Sweep(evenness).run() or look_ahead(evenness):
        pass


class _Sweep:
    """Keeps relieving the hottest host that can be relieved."""

    def __init__(self, evenness: Evenness) -> None:
        self.evenness, self.model = evenness, evenness.model
        self.too_large = np.full_like(self.model.free, np.inf)
        """For each host, the last size that N+1 kept off it. Nothing as large is tried again."""
        self.partners = self.model.schedulable.copy()
        """The hosts with which N+1 has not forbidden a swap."""
        self.swap_gain = np.inf
        """What the best swap gained for each migration, when swaps were last weighed."""

    def run(self) -> bool:
        """Returns whether anything moved."""
        model, evenness = self.model, self.evenness
        count, untried = len(model.steps), model.schedulable.copy()
        width = 1 if model.settings.budget is None else _SOURCES_ON_A_BUDGET
        evenness.refresh()
        while model.budget > 0 and (sources := evenness.hottest(untried, width)):
            offers = [_Offer(self, source) for source in sources]
            offer = max(offers, key=lambda offer: offer.best)
            if offer.take():
                evenness.refresh()
            else:
                untried[offer.gaps.source] = False
        return len(model.steps) > count


class _Offer:
    """The steps that would relieve one host."""

    def __init__(self, sweep: _Sweep, source: int) -> None:
        self._sweep, self.gaps = sweep, Gaps(sweep.evenness, source)
        self._moves = _Moves(sweep, self.gaps, self.gaps.coolest(_COOLEST))
        self._swaps, self.best = None, self._moves.best
        if sweep.swap_gain >= _SWAPS_WEIGHED_FROM * self.best:
            self._swaps = _Swaps(sweep, self.gaps)
            self.best, sweep.swap_gain = max(self.best, self._swaps.best), self._swaps.best

    def take(self) -> bool:
        """Make the step that gains most for each migration."""
        if self._moves.make(self._sweep.swap_gain * _ABOUT_EQUAL):
            return True
        swaps = self._swaps or _Swaps(self._sweep, self.gaps)
        return swaps.make() or _Moves(self._sweep, self.gaps, self.gaps.targets).make()


class _Moves:
    """The moves from a source to some targets."""

    def __init__(self, sweep: _Sweep, gaps: Gaps, targets: Ints) -> None:
        self._sweep, model, evenness = sweep, sweep.model, sweep.evenness
        self._groups, self._targets = model.groups_on(gaps.source), targets
        self._size = size = model.total(model.size, self._groups)[:, :, None]
        self._gains = gaps.gains(model.total(evenness.demand, self._groups)[:, :, None], targets)
        self._gains[((model.free[:, None, targets] < size) & (size > 0)).any(axis=0)] = 0
        self._drop_too_large()
        self.best = self._gains.max(initial=0)

    def make(self, least: float = 0) -> bool:
        """Make the best move that is allowed, if it gains more than `least`."""
        model, groups, gains = self._sweep.model, self._groups, self._gains
        memory = model.total(model.memory[None], groups)[0]
        # Rules are costly to check, so check only the group that would be the best without them.
        best, checked = gains.max(axis=1, initial=0), set()
        while best.max(initial=0) > least:
            pick = _cheapest(best, memory)
            if pick in checked:
                column, refusals = gains[pick].argmax(), model.refusals
                if model.move(groups[pick], target := self._targets.item(column), "evens the load"):
                    return True
                gains[pick, column] = 0
                if model.refusals > refusals:
                    self._sweep.too_large[:, target] = self._size[:, pick, 0]
                    self._drop_too_large()
            else:
                gains[pick] *= model.targets(groups[pick])[self._targets]
                checked.add(pick)
            best = gains.max(axis=1)
        return False

    def _drop_too_large(self) -> None:
        if self._sweep.model.refusals:
            too_large = self._sweep.too_large[:, None, self._targets]
            self._gains[(self._size >= too_large).all(axis=0)] = 0


class _Swaps:
    """The exchanges of a VM of the source for one of the hosts that differ most from it."""

    def __init__(self, sweep: _Sweep, gaps: Gaps) -> None:
        self._sweep, model, evenness = sweep, sweep.model, sweep.evenness
        partners = np.zeros(len(model.schedulable), dtype=np.bool_)
        if model.budget >= 2:
            partners[gaps.furthest(_SWAP_HOSTS)] = True
        partners &= sweep.partners
        ours = ((model.host_of == gaps.source) & ~model.tied).nonzero()[0]
        theirs = (partners[model.host_of] & ~model.tied).nonzero()[0]
        theirs = theirs[: _MAX_SWAP_PAIRS // max(len(ours), 1) + 1]
        targets = model.host_of[theirs]
        size = model.size[:, ours, None] - model.size[:, None, theirs]
        demand = evenness.demand[:, ours, None] - evenness.demand[:, None, theirs]
        gains = gaps.gains(demand, targets, _SWAP_GAIN)
        short = size > np.maximum(model.free[:, None, targets], 0)
        short |= size < -np.maximum(model.free[:, gaps.source, None, None], 0)
        picks, columns = np.nonzero((gains > 0) & ~short.any(axis=0))
        self._gains, self._ours, self._theirs = gains[picks, columns], ours[picks], theirs[columns]
        self.best = self._gains.max(initial=0) / 2
        """The most that a swap gains for each of its migrations."""

    def make(self) -> bool:
        model, gains, ours, theirs = self._sweep.model, self._gains, self._ours, self._theirs
        memory, hosts = model.memory[ours] + model.memory[theirs], model.host_of[theirs]
        for _ in range(_SWAPS_TRIED):
            if not gains.any():
                break
            pick, refusals = _cheapest(gains, memory), model.refusals
            if _exchange(model, ours.item(pick), theirs.item(pick)):
                return True
            gains[pick] = 0
            if model.refusals > refusals:  # The next best would mostly be with the same host.
                gains[hosts == hosts[pick]] = 0
                self._sweep.partners[hosts[pick]] = False
        return False


def _cheapest(gains: Floats, memory: Floats) -> int:
    """The position of the least memory among the gains that are about the best."""
    near = (gains >= _ABOUT_EQUAL * gains.max()).nonzero()[0]
    return int(near[np.lexsort((-gains[near], memory[near]))[0]])


def _exchange(model: RebalanceModel, one: int, other: int) -> bool:
    """Swap two VMs: directly if either host has room for both, or else through a third."""
    refusals = model.refusals
    for detour in False, True:
        if model.refusals > refusals:  # A detour would take even more of the spare room.
            break
        for first, second in (other, one), (one, other):
            here, there = model.host_of.item(first), model.host_of.item(second)
            moves = [
                ((first,), there, f"swaps with {model.vms[second]}"),
                ((second,), here, f"swaps with {model.vms[first]}"),
            ]
            with model.snapshot.trial() as keep:
                if detour:
                    thirds, why = model.targets((first,)), f"makes room for {model.vms[second]}"
                    thirds[there] = False
                    if not model.move_to_best((first,), thirds, -model.load, why):
                        continue
                    moves.reverse()
                if all(model.try_move(*move) for move in moves):
                    keep()
                    return True
    return False
