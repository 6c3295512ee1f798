"""Keeps two plans from using the same spare room under `headroom`.

A cycle and a rebalancing each check N+1 on a snapshot, and a resize checks it on the live state.
Repeating the search in the applier would cost too much. So whichever takes room first invalidates
the others' snapshots, and those plan again.
"""


class SpareRoom:
    def __init__(self) -> None:
        # After a reload, every earlier snapshot is invalid.
        self._cycle_is_current = self.rebalancing_is_current = False
        self._requests_wait = False

    def begin_cycle(self) -> None:
        self._cycle_is_current = True

    def begin_rebalancing(self, *, requests_wait: bool) -> None:
        """Start a rebalancing. A retry sets `requests_wait`, or new requests could starve it."""
        self.rebalancing_is_current, self._requests_wait = True, requests_wait

    def end_rebalancing(self) -> None:
        self._requests_wait = False

    def take_for_request(self) -> bool:
        """Take room for a cycle's request, or return False. Restarts never need to ask."""
        if self._requests_wait or not self._cycle_is_current:
            return False
        self.rebalancing_is_current = False
        return True

    def taken_outside_cycles(self) -> None:
        self._cycle_is_current = self.rebalancing_is_current = False
