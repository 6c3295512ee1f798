"""Builds a cycle's `Outlook`: the actions under way on the hosts, and their remaining times."""

from collections import Counter

from vmplan.cluster.durations import ExpectedTimes, time_left
from vmplan.plan.action import Operation
from vmplan.plan.slots import Scope
from vmplan.plan.states import APPLYING, ActionRecord
from vmplan.planners.start_times import Download, Outlook
from vmplan.state.state import State

_LATE, _LATE_IF_TIMED = 2, 4


def outlook(state: State, now: float) -> Outlook:
    return _OutlookBuilder(state, now).outlook()


class _OutlookBuilder:
    def __init__(self, state: State, now: float) -> None:
        self._state = state
        self._now = now
        prefetches = Operation.PREFETCH in state.ledger.operations
        first_guess = state.settings.tuning.warm_queue
        self._slow: dict[str, float] = {}
        self._times = ExpectedTimes(state.durations.learned(), prefetches, first_guess, self._slow)
        self._usual: dict[str, float] = {}

    def outlook(self) -> Outlook:
        state, ledger = self._state, self._state.ledger
        downloads = self._downloads()
        next_free = {
            cap.name: min(self._left(ledger.records[i]) for i in cap.holders)
            for cap in ledger.caps.in_use(Scope.HOST, ledger.caps.pool_of(Operation.DEPLOY))
            if len(cap.holders) >= cap.limit
        }
        full, failing = set(state.unsent.full_clusters), state.images.failing(self._now)
        demand = state.images.demand.by_image(self._now)
        return Outlook(self._times, next_free, full, downloads, failing, demand)

    def _downloads(self) -> list[Download]:
        ledger, images = self._state.ledger, self._state.images
        entries = [(ledger.records[i], image) for i, image in images.downloads.items()]
        entries.sort(key=lambda entry: (entry[0].state is not APPLYING, entry[0].changed_at))
        # One late download may be its host's fault. Several show that the image itself is slow.
        seen: Counter[str] = Counter()
        for record, image in entries:
            seen[image] += 1
            elapsed = self._now - record.changed_at
            if (
                seen[image] == (_LATE_IF_TIMED if self._times.timed(image) else _LATE)
                and record.state is APPLYING
                and elapsed > self._times.download(image)
            ):
                self._slow[image] = elapsed
        found = []
        for record, image in entries:
            action, left = record.action, None
            if record.state is APPLYING:
                left = time_left(self._times.download(image), self._now - record.changed_at)
            if action.is_prefetch or not images.has(action.host, image):
                awaited_by = len(ledger.dependants(action.id)) if action.is_prefetch else 0
                found.append(Download(action.host, image, action.is_prefetch, left, awaited_by))
        return found

    def _left(self, record: ActionRecord) -> float:
        state, action = self._state, record.action
        if action.operation is Operation.DEPLOY:
            expected = self._times.boot(state.inventory.vms[action.vm].vm.image)
            if image := state.images.downloads.get(action.id):
                expected += self._times.download(image)
        else:
            if action.operation not in self._usual:
                seconds, samples = state.durations.estimate(action.operation)
                guess = seconds if action.operation is Operation.MIGRATE else self._times.boot()
                self._usual[action.operation] = seconds if samples else guess
            expected = self._usual[action.operation]
        return time_left(expected, self._now - record.changed_at)
