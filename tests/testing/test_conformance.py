import asyncio
import contextlib
import subprocess
import sys
from unittest import SkipTest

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
    fence_host, broken_fence_host = "spare", "no-bmc"

    def setup_method(self):
        self.driver = FakeDriver(
            1,
            slow={"slow": None},
            failing={"broken": "no such image", "no-bmc": "its BMC does not answer"},
            operations={*Operation, "snapshot"},
            can_abort=True,
        )

    async def power_on(self, host):
        self.driver.restore_host(host)


async def test_a_suite_that_lists_every_operation_sends_only_those_that_are_declared():
    suite = TestFakeDriver()
    suite.operations = frozenset(Operation) - {Operation.MIGRATE}
    suite.setup_method()
    suite.driver.operations = {*FakeDriver.operations, "snapshot", "fence"} - {"resize"}
    for name in dir(suite):
        if name.startswith("test_"):
            with contextlib.suppress(SkipTest):
                await getattr(suite, name)()
    sent = {action.operation for action in suite.driver.sent}
    assert sent == {"deploy", "poweroff", "resume", "reboot", "terminate"}


class AlwaysDone(FakeDriver):
    async def probe(self, action):
        return Outcome.DONE


class AbsentWhileRunning(FakeDriver):
    def __init__(self, seconds, failing):
        super().__init__(seconds=0.2, failing=failing)

    async def probe(self, action):
        outcome = await super().probe(action)
        return Outcome.ABSENT if outcome is Outcome.RUNNING else outcome


class DoneWhileRunning(FakeDriver):
    async def probe(self, action):
        outcome = await super().probe(action)
        return Outcome.DONE if outcome is Outcome.RUNNING else outcome


class Forgetful(FakeDriver):
    async def apply(self, action):
        return Outcome.DONE


class ReturnsNothing(FakeDriver):
    async def apply(self, action):
        await super().apply(action)


class NeverFails(FakeDriver):
    def __init__(self, seconds, failing):
        super().__init__(seconds)


class JudgesByTheGuest(FakeDriver):
    """A guest that runs is no proof of a reboot, nor of a snapshot, nor of its size."""

    operations = (*FakeDriver.operations, "snapshot")
    verdict = Outcome.DONE

    async def probe(self, action):
        if action.operation in ("reboot", "resize", "snapshot") and action.vm in self.guests:
            return self.verdict
        return await super().probe(action)


class FindsNoTrace(JudgesByTheGuest):
    verdict = Outcome.ABSENT


class KeepsOneMarkForAllReboots(FakeDriver):
    async def probe(self, action):
        if any(sent.operation == "reboot" for sent in self.sent):
            return Outcome.DONE
        return await super().probe(action)


class JudgesBySize(FakeDriver):
    async def probe(self, action):
        if action.operation != "resize":
            return await super().probe(action)
        resized = self.guests[action.vm].resources == action.spec.resources
        return Outcome.DONE if resized else Outcome.ABSENT


class TestDriverThatJudgesBySize(Suite, driver=JudgesBySize):
    pass


class StartsAtTheOldSize(JudgesBySize):
    async def apply(self, action):
        if action.operation == "resume":
            self.guests[action.vm].spec = None
        return await super().apply(action)


class FailsAfterResizing(JudgesBySize):
    async def apply(self, action):
        await super().apply(action)
        if action.operation == "resize":
            raise ActionFailed("the balloon is slow")
        return Outcome.DONE


@pytest.mark.parametrize(
    ("faulty", "check", "complaint"),
    [
        (DoneWhileRunning, "an_action_that_is_going_to_fail", "failing .* but is .*done"),
        (JudgesByTheGuest, "a_reboot", "the unsent .* reboot .* but is .*done"),
        (JudgesByTheGuest, "own_operations", "the unsent .* snapshot .* but is .*done"),
        (JudgesByTheGuest, "a_resize_of_a_vm_that_is_off", "the unsent .* must be absent"),
        (FindsNoTrace, "a_reboot", "after a restart.* but is .*absent"),
        (FindsNoTrace, "own_operations", "after a restart.* but is .*absent"),
        (FindsNoTrace, "a_resize_of_a_running_vm", "after a restart.* must be done"),
        (KeepsOneMarkForAllReboots, "a_reboot", "the second of its kind"),
        (StartsAtTheOldSize, "a_resize_of_a_vm_that_is_off", "after a start of its VM"),
        (FailsAfterResizing, "a_resize_of_a_running_vm", "the probe of the failed"),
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
        await check_named(suite, check)()


def check_named(suite, start):
    [name] = [name for name in dir(suite) if name.startswith(f"test_{start}")]
    return getattr(suite, name)


async def test_an_operation_of_the_drivers_own_gets_its_data():
    suite = TestFakeDriverThatPrefetchesAndAborts()
    suite.setup_method()
    suite.data = {"snapshot": {"name": "monday"}}
    await check_named(suite, "own_operations")()
    assert [a.data for a in suite.driver.sent if a.operation == "snapshot"] == [
        {"name": "monday"}
    ] * 2


USERS_TESTS = """
import contextlib
from vmplan.testing import DriverConformance, FakeDriver

class TestRight(DriverConformance):
    def open_driver(self):
        return contextlib.nullcontext(FakeDriver(failing={"broken": "no"}))

class TestWrong(DriverConformance):
    def open_driver(self):
        return contextlib.nullcontext(FakeDriver())
"""


@pytest.mark.parametrize("plugins", ["-pasyncio", "-pno:asyncio"])
def test_the_checks_run_and_can_fail_where_no_plugin_takes_them(tmp_path, plugins, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", plugins, "-k", "definite_failure"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in printed
    assert "must be failed" in printed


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
    with pytest.raises(AssertionError, match=complaint):
        await check_named(suite, check)()


NEEDED_BY = {
    "broken_vm": ["a_definite_failure", "an_action_that_is_going_to_fail"],
    "slow_vm": ["an_abort_stops"],
    "images": ["a_prefetch_is_absent", "a_prefetch_of_an_image", "a_prefetch_evicts"],
    "broken_image": ["a_failed_prefetch"],
    "fence_host": ["a_fence_is_done"],
    "broken_fence_host": ["a_failed_fence"],
    "sizes": ["a_resize_of_a_vm_that_is_off", "a_resize_of_a_running_vm"],
}


@pytest.mark.parametrize("attribute", NEEDED_BY)
async def test_an_attribute_that_is_none_skips_only_the_checks_that_need_it(attribute):
    suite, skipped = TestFakeDriverThatPrefetchesAndAborts(), {}
    setattr(suite, attribute, None)
    for name in (name for name in dir(suite) if name.startswith("test_")):
        suite.setup_method()
        try:
            await getattr(suite, name)()
        except SkipTest as skip:
            skipped[getattr(suite, name)] = str(skip)
    why = f"the suite has no {attribute}"
    assert skipped == {check_named(suite, check): why for check in NEEDED_BY[attribute]}


@pytest.mark.parametrize(
    ("attribute", "value", "check"),
    [
        ("vm", "broken", "each_operation"),
        ("broken_vm", "sound", "a_definite_failure"),
        ("slow_vm", "quick", "an_abort_stops"),
        ("images", ("broken", "sound"), "a_prefetch_is_absent"),
        ("broken_image", "sound", "a_failed_prefetch"),
        ("fence_host", "no-bmc", "a_fence_is_done"),
        ("broken_fence_host", "sound", "a_failed_fence"),
    ],
)
async def test_a_failure_names_the_attribute_that_may_not_suit_the_driver(attribute, value, check):
    suite = TestFakeDriverThatPrefetchesAndAborts()
    setattr(suite, attribute, value)
    suite.setup_method()
    suite.driver.slow["quick"] = 0
    with pytest.raises(AssertionError) as failure:
        await check_named(suite, check)()
    assert f"has {attribute} = {value!r}" in "".join(failure.value.__notes__)
