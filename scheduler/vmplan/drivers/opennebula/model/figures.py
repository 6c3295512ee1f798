"""The attributes of one pool as columns for expressions, kept up to date as a plan grows."""

from collections.abc import Iterable, Mapping

import numpy as np

from vmplan.cluster.columns import Floats
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.expressions import Attribute

_NUMBER_WIDTH = 100
"""A rank reads only the number that a text starts with, and a column is as wide as its widest."""


class Figures:
    def __init__(self, records: Iterable[Mapping[str, str]]) -> None:
        self._records = list(records)
        self._names = frozenset[str]().union(*self._records)
        self._given: dict[str, Attribute] = {}
        self._numbers: dict[str, Floats] = {}
        self._changes: dict[str, Floats] = {}

    def given(self, name: str) -> Attribute | None:
        """An attribute as oned sent it."""
        if name in self._names and name not in self._given:
            self._given[name] = Attribute.of_texts([record.get(name) for record in self._records])
        return self._given.get(name)

    def change(self, row: int, **amounts: float) -> None:
        for name, amount in amounts.items():
            if name not in self._changes:
                self._changes[name] = np.zeros(len(self._records))
            self._changes[name][row] += amount

    def scores(self, rank: str) -> Floats:
        """A whole number for each record, counting every change so far."""
        return expressions.rank(rank).score(self._current, len(self._records))

    def _current(self, name: str) -> Attribute | None:
        if name not in self._names:
            return None
        if name not in self._numbers:
            starts = [record.get(name, "")[:_NUMBER_WIDTH] for record in self._records]
            self._numbers[name] = Attribute.of_texts(starts).numbers
        return Attribute.of_numbers(self._numbers[name] + self._changes.get(name, 0))


class Ranking(Figures):
    """The figures of datastores or networks, which are chosen by ID from a VM's candidates."""

    def __init__(self, records: Mapping[int, Mapping[str, str]]) -> None:
        super().__init__(records.values())
        self.rows = {record: row for row, record in enumerate(records)}

    def best_first(self, ids: Iterable[int], rank: str) -> list[int]:
        """Those that are known. A tie goes to the higher ID, as it does in rank."""
        known = [record for record in ids if record in self.rows]
        if len(known) > 1:
            scores = self.scores(rank).tolist()
            known.sort(key=lambda record: (scores[self.rows[record]], record), reverse=True)
        return known
