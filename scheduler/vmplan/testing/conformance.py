"""What the executor relies on in a driver, as tests that a driver's author inherits."""

import itertools
import time
from contextlib import AbstractAsyncContextManager

import anyio
import attrs

from vmplan.cluster.vm import VM
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.runtime.driver import Driver

# Drivers may remember an action by its ID, so these differ from one test run to the next.
_ids = itertools.count(int(time.time() * 100))


class DriverConformance:
    """Subclass this as `class TestMyDriver(DriverConformance)`, under any asyncio test runner.

    Write `open_driver`, and set the attributes to suit. The driver needs a `probe`. The tests
    start real VMs on `hosts`, and terminate them again.
    """

    hosts: tuple[str, str] = ("h1", "h2")
    vm = "conformance"
    """A VM that the driver can deploy."""
    broken_vm = "broken"
    """A VM whose deploy is sure to fail."""
    operations: frozenset[Operation] = frozenset(Operation)
    """The operations that the driver supports: deploy and terminate at least."""
    timeout: float = 60
    poll: float = 0.05

    def open_driver(self) -> AbstractAsyncContextManager[Driver]:
        """A new driver. Within one test, all of them reach the same infrastructure."""
        raise NotImplementedError("a subclass of DriverConformance must write open_driver")

    def describe(self, vm: str) -> VM | None:
        """What the driver gets as `action.spec` for `vm` or `broken_vm`."""
        return None

    async def test_an_action_that_was_never_sent_is_absent(self) -> None:
        async with self.open_driver() as driver:
            found = await _probe(driver, self._action(Operation.DEPLOY))
        _expect(found, "the probe of an action that was never sent", Outcome.ABSENT)

    async def test_each_operation_is_absent_before_it_is_sent_and_done_after(self) -> None:
        first, second = self.hosts
        steps = [self._action(Operation.DEPLOY)]
        if {Operation.POWEROFF, Operation.RESUME} <= self.operations:
            steps += [self._action(Operation.POWEROFF), self._action(Operation.RESUME)]
        if Operation.MIGRATE in self.operations:
            migrate = Action.migrate(self.vm, source=first, host=second)
            steps.append(attrs.evolve(migrate, id=next(_ids), spec=self.describe(self.vm)))
        steps.append(attrs.evolve(self._action(Operation.TERMINATE), host=steps[-1].host))
        async with self.open_driver() as driver:
            for action in steps:
                _expect(await _probe(driver, action), f"the unsent {action}", Outcome.ABSENT)
                _expect(await self._run(driver, action), str(action), Outcome.DONE)
                _expect(await _probe(driver, action), f"the probe after {action}", Outcome.DONE)

    async def test_a_new_driver_knows_what_the_last_one_did(self) -> None:
        deploy = self._action(Operation.DEPLOY)
        async with self.open_driver() as driver:
            _expect(await self._run(driver, deploy), str(deploy), Outcome.DONE)
        async with self.open_driver() as driver:
            found = await _probe(driver, deploy)
            await self._terminate(driver)
        _expect(found, f"after a restart, the probe of {deploy}", Outcome.DONE)

    async def test_an_action_found_absent_after_a_cancelled_apply_stays_absent(self) -> None:
        deploy = self._action(Operation.DEPLOY)
        async with self.open_driver() as driver:
            with anyio.move_on_after(self.poll / 10):
                await driver.apply(deploy)
        async with self.open_driver() as driver:
            if await _probe(driver, deploy) is Outcome.ABSENT:
                await anyio.sleep(self.poll * 10)
                _expect(await _probe(driver, deploy), f"the once absent {deploy}", Outcome.ABSENT)
                found = await self._run(driver, deploy)
            else:
                found = await self._settle(driver, deploy)
            _expect(found, f"the interrupted {deploy}", Outcome.DONE, Outcome.FAILED)
            if found is Outcome.DONE:
                await self._terminate(driver)

    async def test_a_definite_failure_is_told_as_one(self) -> None:
        deploy = self._action(Operation.DEPLOY, self.broken_vm)
        async with self.open_driver() as driver:
            _expect(await self._run(driver, deploy), str(deploy), Outcome.FAILED)
            found = await _probe(driver, deploy)
        _expect(found, f"the probe of the failed {deploy}", Outcome.FAILED, Outcome.ABSENT)

    def _action(self, operation: Operation, vm: str | None = None) -> Action:
        vm = vm or self.vm
        return Action(operation, vm, self.hosts[0], id=next(_ids), spec=self.describe(vm))

    async def _terminate(self, driver: Driver) -> None:
        terminate = self._action(Operation.TERMINATE)
        _expect(await self._run(driver, terminate), str(terminate), Outcome.DONE)

    async def _run(self, driver: Driver, action: Action) -> Outcome:
        try:
            with anyio.fail_after(self.timeout):
                outcome = await driver.apply(action)
        except ActionFailed:
            return Outcome.FAILED
        _expect(outcome, f"apply({action})", Outcome.DONE, Outcome.RUNNING)
        return await self._settle(driver, action) if outcome is Outcome.RUNNING else outcome

    async def _settle(self, driver: Driver, action: Action) -> Outcome:
        outcome = Outcome.UNKNOWN
        with anyio.move_on_after(self.timeout):
            while (outcome := await _probe(driver, action)) in (Outcome.RUNNING, Outcome.UNKNOWN):
                await anyio.sleep(self.poll)
        return outcome


async def _probe(driver: Driver, action: Action) -> Outcome:
    probe = getattr(driver, "probe", None)
    if probe is None:
        raise AssertionError("the driver has no probe, so nothing can be recovered after a crash")
    try:
        outcome: Outcome = await probe(action)
    except ActionFailed:
        return Outcome.FAILED
    return outcome


def _expect(found: object, what: str, *allowed: Outcome) -> None:
    if not any(found is outcome for outcome in allowed):
        raise AssertionError(f"{what} must be {' or '.join(allowed)}, but is {found!r}")
