"""What queries and commands have found out about N+1, kept from one question to the next."""

import copy
import functools
from collections.abc import Callable

import attrs

from vmplan.cluster.placed import PlacedVMs
from vmplan.planners.losses.roster import Roster
from vmplan.planners.losses.screen import hosts_to_search
from vmplan.planners.losses.survey import Survey, Verdicts
from vmplan.planners.snapshot import Snapshot


@attrs.define
class _Latest:
    verdicts: Verdicts = attrs.Factory(Verdicts)


class Watch:
    def __init__(self) -> None:
        self.roster = Roster()
        """For the queries and commands that ask what `headroom` allows."""
        self._latest = _Latest()

    def copy(self) -> "Watch":
        """The copy shares the verdicts: no batch reads them, and they suit any later snapshot."""
        other = copy.copy(self)
        other.roster = self.roster.copy(updatable=True)
        return other

    def check(self, snapshot: Snapshot, placed: PlacedVMs, effort: float) -> Verdicts:
        """The verdicts after at most about `effort`. None of it is spent if it cannot suffice."""
        if not (doubtful := hosts_to_search(snapshot, placed)).any():
            return self.keep(Verdicts())
        survey = Survey(snapshot, doubtful, self._latest.verdicts)
        if survey.least_effort() <= effort:
            survey.advance(effort)
        return self.keep(survey.verdicts())

    def prepare(self, snapshot: Snapshot, placed: PlacedVMs) -> Callable[[], Survey]:
        """Returns a function that begins a survey, and shares nothing with the state."""
        doubtful = hosts_to_search(snapshot, placed)
        return functools.partial(Survey, snapshot, doubtful, self._latest.verdicts)

    def keep(self, verdicts: Verdicts) -> Verdicts:
        """Have the next check start from some verdicts, which may be of an older snapshot."""
        self._latest.verdicts = verdicts
        return verdicts
