"""Record attributes as columns for rank expressions, updated as VMs are added to a plan."""

from collections.abc import Iterable, Mapping

import numpy as np

from vmplan.cluster.columns import Floats
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.expressions import Attribute

_NUMBER_WIDTH = 100
"""Texts are cut to this length to keep columns small. A rank reads only their leading number."""


class AttributeTable:
    def __init__(self, records: Iterable[Mapping[str, str]]) -> None:
        self._records = list(records)
        self._names = frozenset[str]().union(*self._records)
        self._given: dict[str, Attribute] = {}
        self._numbers: dict[str, Floats] = {}
        self._changes: dict[str, Floats] = {}

    def given(self, name: str) -> Attribute | None:
        """The attribute as oned sent it, without this plan's changes."""
        if name in self._names and name not in self._given:
            self._given[name] = Attribute.of_texts([record.get(name) for record in self._records])
        return self._given.get(name)

    def change(self, row: int, **amounts: float) -> None:
        for name, amount in amounts.items():
            if name not in self._changes:
                self._changes[name] = np.zeros(len(self._records))
            self._changes[name][row] += amount

    def scores(self, rank: str) -> Floats:
        """Evaluate a rank expression for every record, including this plan's changes."""
        return expressions.rank(rank).score(self._current, len(self._records))

    def _current(self, name: str) -> Attribute | None:
        if name not in self._names:
            return None
        if name not in self._numbers:
            starts = [record.get(name, "")[:_NUMBER_WIDTH] for record in self._records]
            self._numbers[name] = Attribute.of_texts(starts).numbers
        return Attribute.of_numbers(self._numbers[name] + self._changes.get(name, 0))


class Ranking(AttributeTable):
    """An attribute table of datastores or networks, which can be sorted by rank."""

    def __init__(self, records: Mapping[int, Mapping[str, str]]) -> None:
        super().__init__(records.values())
        self.rows = {record: row for row, record in enumerate(records)}

    def best_first(self, ids: Iterable[int], rank: str) -> list[int]:
        """Sort IDs by rank, dropping unknown ones. Ties go to the higher ID, as in OpenNebula."""
        known = [record for record in ids if record in self.rows]
        if len(known) > 1:
            scores = self.scores(rank).tolist()
            known.sort(key=lambda record: (scores[self.rows[record]], record), reverse=True)
        return known
