import asyncio
import contextlib

import attrs
import pytest

from vmplan import ActionFailed, Operation, Outcome
from vmplan.testing import DriverConformance, FakeDriver


class Suite(DriverConformance):
    def __init_subclass__(cls, driver=FakeDriver):
        cls.driver_class = driver

    def setup_method(self):
        self.driver = self.driver_class(seconds=1, failing={"broken": "no such image"})

    def open_driver(self):
        return contextlib.nullcontext(self.driver)


class TestFakeDriver(Suite):
    pass


class TestFakeDriverThatPrefetchesAndAborts(Suite):
    slow_vm = "slow"

    def setup_method(self):
        self.driver = FakeDriver(
            1,
            slow={"slow": None},
            failing={"broken": "no such image"},
            operations=set(Operation),
            can_abort=True,
        )


async def test_a_suite_that_lists_every_operation_sends_only_those_that_are_declared():
    suite = TestFakeDriver()
    suite.operations = frozenset(Operation) - {Operation.MIGRATE}
    suite.setup_method()
    for name in dir(suite):
        if name.startswith("test_"):
            await getattr(suite, name)()
    sent = {action.operation for action in suite.driver.sent}
    assert sent == {"deploy", "poweroff", "resume", "terminate"}


class AlwaysDone(FakeDriver):
    async def probe(self, action):
        return Outcome.DONE


class AbsentWhileRunning(FakeDriver):
    def __init__(self, seconds, failing):
        super().__init__(seconds=0.2, failing=failing)

    async def probe(self, action):
        outcome = await super().probe(action)
        return Outcome.ABSENT if outcome is Outcome.RUNNING else outcome


class Forgetful(FakeDriver):
    async def apply(self, action):
        return Outcome.DONE


class ReturnsNothing(FakeDriver):
    async def apply(self, action):
        await super().apply(action)


class NeverFails(FakeDriver):
    def __init__(self, seconds, failing):
        super().__init__(seconds)


@pytest.mark.parametrize(
    ("faulty", "check", "complaint"),
    [
        (AlwaysDone, "an_action_that_was_never_sent_is_absent", "must be absent"),
        (AbsentWhileRunning, "an_action_found_absent_after_a_cancelled_apply_stays_absent", "once"),
        (Forgetful, "a_new_driver_knows_what_the_last_one_did", "after a restart"),
        (ReturnsNothing, "each_operation_is_absent_before_it_is_sent_and_done_after", "is None"),
        (NeverFails, "a_definite_failure_is_told_as_one", "must be failed"),
    ],
)
async def test_the_suite_catches_a_faulty_driver(faulty, check, complaint):
    class Faulty(Suite, driver=faulty):
        pass

    suite = Faulty()
    suite.setup_method()
    with pytest.raises(AssertionError, match=complaint):
        await getattr(suite, f"test_{check}")()


class Hypervisor:
    """A driver that keeps no record of actions: its probe looks at the one VM and the images."""

    operations = ("deploy", "terminate", "prefetch")

    def __init__(self, present, jobs):
        self.present, self.jobs = present, jobs

    async def apply(self, action):
        if "broken" in (action.vm, action.image):
            raise ActionFailed("no such image")
        self.evict(action)
        seconds = 10**6 if action.vm == "slow" else 1
        self.jobs[action.id] = asyncio.get_running_loop().call_later(seconds, self.end, action)
        return Outcome.RUNNING

    async def probe(self, action):
        if action.id in self.jobs:
            return Outcome.RUNNING
        there = (action.image or action.vm) in self.present
        return Outcome.DONE if there != (action.operation == "terminate") else Outcome.ABSENT

    async def abort(self, action):
        if job := self.jobs.pop(action.id, None):
            job.cancel()

    def evict(self, action):
        self.present.difference_update(action.evict)

    def end(self, action):
        self.jobs.pop(action.id, None)
        change = self.present.discard if action.operation == "terminate" else self.present.add
        change(action.image or action.vm)


class TestHypervisor(DriverConformance):
    driver, slow_vm = Hypervisor, "slow"

    def setup_method(self):
        self.infrastructure = set(), {}

    def open_driver(self):
        return contextlib.nullcontext(self.driver(*self.infrastructure))


class NeverEvicts(Hypervisor):
    def evict(self, action):
        pass


class EvictsOnlyWhatIsThere(Hypervisor):
    def evict(self, action):
        if not self.present.issuperset(action.evict):
            raise ActionFailed("no such file")
        super().evict(action)


class RefusesAnImageThatItHas(Hypervisor):
    async def apply(self, action):
        if action.image in self.present:
            raise ActionFailed("it exists")
        return await super().apply(action)


class FetchesAnything(Hypervisor):
    async def apply(self, action):
        return await super().apply(attrs.evolve(action, image="other"))

    async def probe(self, action):
        return Outcome.DONE


class ForgetsImages(Hypervisor):
    def __init__(self, present, jobs):
        super().__init__(set(), jobs)


class AbortDoesNothing(Hypervisor):
    async def abort(self, action):
        pass


class AbortOnlyStopsWatching(Hypervisor):
    async def abort(self, action):
        if job := self.jobs.pop(action.id, None):
            job.cancel()
            asyncio.get_running_loop().call_later(0.05, self.end, action)


class AbortLeavesTheVM(Hypervisor):
    failed = ()

    async def abort(self, action):
        if action.id in self.jobs:
            await super().abort(action)
            self.end(action)
            self.failed = (action.id,)

    async def probe(self, action):
        return Outcome.FAILED if action.id in self.failed else await super().probe(action)


class AbortsOnlyItsOwn(Hypervisor):
    own = ()

    async def apply(self, action):
        self.own = (action.id,)
        return await super().apply(action)

    async def abort(self, action):
        if action.id in self.own:
            await super().abort(action)


class AbortLeavesItRunning(Hypervisor):
    async def abort(self, action):
        if job := self.jobs.get(action.id):
            job.cancel()


class AbortDestroys(Hypervisor):
    async def abort(self, action):
        await super().abort(action)
        self.present.discard(action.vm)


@pytest.mark.parametrize(
    ("faulty", "check", "complaint"),
    [
        (NeverEvicts, "a_prefetch_evicts", "after an eviction"),
        (EvictsOnlyWhatIsThere, "a_prefetch_evicts", "an image that is gone"),
        (RefusesAnImageThatItHas, "a_prefetch_of_an_image", "the second of that image"),
        (FetchesAnything, "a_failed_prefetch", "must be failed"),
        (FetchesAnything, "a_prefetch_is_absent", "must be absent"),
        (ForgetsImages, "a_prefetch_is_absent", "after a restart"),
        (AbortDoesNothing, "an_abort_stops", "^the aborted .* but is .*running"),
        (AbortsOnlyItsOwn, "an_abort_stops", "after a restart, the aborted"),
        (AbortOnlyStopsWatching, "an_aborted_action", "the probe of the aborted"),
        (AbortLeavesTheVM, "an_aborted_action", "after an abort, the unsent"),
        (AbortLeavesItRunning, "a_new_driver_can_abort", "but is .*running"),
        (AbortDestroys, "aborting_an_action_that_has_ended", "aborted after its end"),
    ],
)
async def test_the_suite_catches_a_faulty_prefetch_or_abort(faulty, check, complaint):
    suite = TestHypervisor()
    suite.driver, suite.timeout = faulty, 3
    suite.setup_method()
    [name] = [name for name in dir(suite) if name.startswith(f"test_{check}")]
    with pytest.raises(AssertionError, match=complaint):
        await getattr(suite, name)()
