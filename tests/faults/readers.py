"""The copy that queries read during a large batch must not change when the state does."""

from tests.faults.injector import FaultInjector
from tests.faults.replica import contrasts, shown_by
from vmplan.state.copying import prepare_copy
from vmplan.state.state import State

_PERIOD, _COPY_AT, _COMPARE_AT = 200, 30, 45
"""In commits."""


class ReadersCopyChecker:
    def __init__(self, injector: FaultInjector) -> None:
        self._injector = injector
        self._commits = 0
        self._kept: tuple[State, float, dict[str, object]] | None = None
        """A copy, when it was made, and what the original showed then."""

    def before_commit(self, state: State) -> None:
        self._commits += 1
        if self._commits % _PERIOD == _COPY_AT:
            now = self._injector.clock()
            self._kept = prepare_copy(state)(), now, shown_by(state, now)
        elif self._commits % _PERIOD == _COMPARE_AT and self._kept:
            copy, then, shown = self._kept
            for fault in contrasts(shown_by(copy, then), shown):
                self._injector.fail(f"the readers' copy has changed: {fault}")
