"""Adds the dependencies that keep N+1 wherever a plan stops, whichever of its moves have failed.

As in `order.py`, a move is judged as if every earlier move had begun, and none had ended except
those that it follows. If that is not safe, it and all later moves follow more of the first ones.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.rebalance.model import RebalanceModel, Step
from vmplan.planners.rebalance.protection import Protection

_MAX_AWAITED = 16
"""If a step must follow more legs than this, later steps follow it. That keeps plans small."""


class Leg(NamedTuple):
    """One VM's part in a step."""

    step: Step
    member: int
    record: VMRecord
    """The VM as it is before the move."""
    parts: Shape
    after: frozenset[int]
    """The positions of the legs that must be done first."""


def safe_in_any_order(model: RebalanceModel, protection: Protection, legs: Sequence[Leg]) -> bool:
    """Whether N+1 holds with no further dependencies. It may err towards no."""
    with model.snapshot.trial():
        _PlanProgress(model, protection, legs).begin(len(legs))
        return protection.holds()


def staged(model: RebalanceModel, protection: Protection, legs: Sequence[Leg]) -> list[Leg]:
    """The legs with those dependencies, up to the first step that none would make safe."""
    done: list[Leg] = []
    # What the next step must follow, and how many of the first legs have ended once those have.
    awaited, implied = frozenset[int](), 0
    with model.snapshot.trial():
        progress = _PlanProgress(model, protection, legs)
        while (start := len(done)) < len(legs):
            step = legs[start].step
            end, stride = start + len(step.group), 1
            progress.begin(end)
            if step.forced:  # Waiting would not make it safe.
                progress.end(end)
                protection.give_up_lost()
                done += legs[start:end]
                continue
            while not (safe := protection.holds()) and progress.ended < start:
                progress.end(min(start, progress.ended + stride))
                stride *= 2
            needed = progress.ended
            if not safe:
                # The step has to run alone, and then only its end counts.
                progress.end(end)
                if not protection.holds():
                    break
            if needed > implied:
                followed = (leg.after for leg in done[:needed])
                awaited, implied = frozenset(range(needed)).difference(*followed), needed
            done += [leg._replace(after=leg.after | awaited) for leg in legs[start:end]]
            if len(awaited) > _MAX_AWAITED:
                awaited = frozenset([start])
    return done


class _PlanProgress:
    """Books in the snapshot that the first legs have begun, and that some of those have ended."""

    def __init__(self, model: RebalanceModel, protection: Protection, legs: Sequence[Leg]) -> None:
        self._model, self._protection, self._legs = model, protection, legs
        self._begun = self.ended = 0
        # A move that follows another, or is followed, shares its room with that one.
        followed = {position for leg in legs for position in leg.after}
        self._covered = [
            not (leg.after or position in followed or model.tied[leg.member])
            and protection.may_return(leg.record)
            for position, leg in enumerate(legs)
        ]
        self._visits = Counter[tuple[int, int]]()
        """By VM and host, the arrivals that have begun and not ended."""

    def begin(self, count: int) -> None:
        for position in range(self._begun, count):
            step, index, record, parts, _ = self._legs[position]
            self._model.snapshot.arrive(record, step.target, parts)
            self._protection.begin(record, step.target, covered=self._covered[position])
            self._visits[index, step.target] += 1
        self._begun = count

    def end(self, count: int) -> None:
        snapshot, survival = self._model.snapshot, self._protection.survival
        for step, index, record, parts, _ in self._legs[self.ended : count]:
            snapshot.depart(record)
            # A later move that has begun may take it back there.
            if not self._visits[index, step.source]:
                survival.remove(record.vm.id, step.source)
            survival.add(
                record._replace(host=snapshot.hosts.ids[step.target], parts=parts), step.target
            )
            self._visits[index, step.target] -= 1
        self.ended = count
