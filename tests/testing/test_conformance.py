import contextlib

import pytest

from vmplan import Outcome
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
