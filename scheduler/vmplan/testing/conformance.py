"""What the executor relies on in a driver, as tests that a driver's author inherits."""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar
from unittest import SkipTest

import anyio
import attrs

from vmplan.cluster.vm import VM
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.runtime.driver import Driver, abilities_of, operations_of
from vmplan.testing.checked_driver import NO_EFFECT, CheckedDriver, expect, new_id, with_new_id
from vmplan.testing.pytest_support import run_without_a_plugin

T = TypeVar("T")

_EVERY_OPERATION = frozenset(Operation)


class DriverConformance:
    """Tests that hold a driver to its contract. Subclass this as `class TestMyDriver`, for pytest.

    Write `open_driver`, and set the attributes to suit. The driver needs a `probe`. The tests
    start real VMs on `hosts`, and terminate them again. Each operation is tested if the driver
    declares it, and aborts are tested if it has an `abort`; the other tests are skipped. No fence
    is sent unless you name a host for it. No pytest plugin is needed.

    A test that needs an attribute is skipped if that is None, and names it if it fails.
    """

    hosts: tuple[str, str] = ("h1", "h2")
    """Two hosts. VMs are deployed on the first, and migrated to the second."""
    vm = "conformance"
    """A VM that the driver can deploy."""
    broken_vm: str | None = "broken"
    """A VM whose deploy is sure to fail."""
    slow_vm: str | None = None
    """A VM whose deploy lasts until it is aborted. Without one, no test shows that aborts work."""
    images: tuple[str, str] | None = ("conformance-1", "conformance-2")
    """Two images that the driver can prefetch. The tests delete them from the first host too."""
    broken_image: str | None = "broken"
    """An image whose prefetch is sure to fail."""
    fence_host: str | None = None
    """A host, besides `hosts`, that the tests may power off. Write `power_on` too."""
    broken_fence_host: str | None = None
    """A host whose fence is sure to fail."""
    sizes: tuple[Mapping[str, float], Mapping[str, float]] | None = (
        {"cpu": 2, "memory": 1024},
        {"cpu": 1, "memory": 512},
    )
    """Two sizes that `vm` is resized to in turn. The first must differ from its own."""
    data: Mapping[str, Any] | None = None
    """By operation, the `action.data` for those of the driver's own operations that need any."""
    operations: Collection[str] = _EVERY_OPERATION
    """The operations to test, if the driver declares them. Include deploy and terminate.

    By default, all that the driver declares, including its own.
    """
    timeout: float = 60
    """Seconds that one `apply` or `abort`, or the wait for an action's outcome, may take."""
    poll: float = 0.05
    """Seconds between two probes of an action that is still running."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        run_without_a_plugin(cls)

    def open_driver(self) -> AbstractAsyncContextManager[Driver]:
        """Return an async context manager that yields the driver. Every subclass must write this.

        A test calls it again to simulate a restart, so all its drivers must reach one back end.
        """
        raise NotImplementedError("a subclass of DriverConformance must write open_driver")

    def describe(self, vm: str) -> VM | None:
        """Return the `action.spec` for `vm`, `broken_vm` or `slow_vm`. By default, None."""
        return None

    async def power_on(self, host: str) -> None:
        """Switch `fence_host` on, if it is off. It is called before and after that is fenced."""
        raise NotImplementedError("a suite that has a fence_host must write power_on")

    async def test_an_action_that_was_never_sent_is_absent(self) -> None:
        async with self._open() as driver:
            found = await driver.probe(self._action(Operation.DEPLOY))
        expect(found, "the probe of an action that was never sent", Outcome.ABSENT)

    async def test_each_operation_is_absent_before_it_is_sent_and_done_after(self) -> None:
        async with self._open() as driver:
            for action in self._lifecycle(driver):
                await driver.carry_out(action)

    async def test_a_new_driver_knows_what_the_last_one_did(self) -> None:
        deploy = self._action(Operation.DEPLOY)
        async with self._open() as driver:
            await driver.succeed(deploy)
        async with self._open() as driver:
            found = await driver.probe(deploy)
            await self._terminate(driver)
        expect(found, f"after a restart, the probe of {deploy}", Outcome.DONE)

    async def test_an_action_found_absent_after_a_cancelled_apply_stays_absent(self) -> None:
        deploy = self._action(Operation.DEPLOY)
        async with self._open() as driver:
            with anyio.move_on_after(self.poll / 10):
                await driver.wrapped.apply(deploy)
        async with self._open() as driver:
            if await driver.probe(deploy) is Outcome.ABSENT:
                await anyio.sleep(self.poll * 10)
                expect(await driver.probe(deploy), f"the once absent {deploy}", Outcome.ABSENT)
                found = await driver.run(deploy)
            else:
                found = await driver.settle(deploy)
            expect(found, f"the interrupted {deploy}", Outcome.DONE, Outcome.FAILED)
            if found is Outcome.DONE:
                await self._terminate(driver)

    async def test_a_definite_failure_is_told_as_one(self) -> None:
        with _using("broken_vm", self.broken_vm) as vm:
            async with self._open() as driver:
                await driver.fail(self._action(Operation.DEPLOY, vm))

    async def test_an_action_that_is_going_to_fail_is_never_done(self) -> None:
        with _using("broken_vm", self.broken_vm) as vm:
            deploy = self._action(Operation.DEPLOY, vm)
            async with self._open() as driver, driver.applying(deploy):
                pass
            async with self._open() as driver:
                found = await driver.settle(deploy)
            expect(found, f"after a restart in its midst, the failing {deploy}", *NO_EFFECT)

    async def test_a_reboot_is_neither_claimed_before_it_is_sent_nor_absent_after(self) -> None:
        await self._check_without_trace(Operation.REBOOT)

    async def test_own_operations_are_neither_claimed_before_they_are_sent_nor_absent_after(
        self,
    ) -> None:
        async with self._open() as driver:
            own = [name for name in operations_of(driver.wrapped) if name not in _EVERY_OPERATION]
            own = [name for name in own if self._supports(driver, name)]
        if not own:
            raise SkipTest("the driver has no operation of its own that is to be checked")
        with _using("data", dict(self.data or {})):
            for name in own:
                await self._check_without_trace(name)

    async def test_a_resize_of_a_vm_that_is_off_is_done_and_outlasts_a_start(self) -> None:
        with _using("sizes", self.sizes) as sizes:
            async with self._open() as driver:
                self._require(driver, Operation.RESIZE, Operation.POWEROFF, Operation.RESUME)
            async with self._deployed():
                for size in sizes:
                    async with self._open() as driver:
                        await driver.succeed(self._action(Operation.POWEROFF))
                        await driver.carry_out(resize := self._sized(Operation.RESIZE, size))
                        await driver.succeed(self._sized(Operation.RESUME, size))
                    async with self._open() as driver:
                        found = await driver.probe(resize)
                    expect(found, f"after a start of its VM, the probe of {resize}", Outcome.DONE)

    async def test_a_resize_of_a_running_vm_is_done_or_leaves_it_as_it_was(self) -> None:
        with _using("sizes", self.sizes) as sizes:
            async with self._open() as driver:
                self._require(driver, Operation.RESIZE)
            async with self._deployed():
                for size in sizes:
                    resize = self._sized(Operation.RESIZE, size)
                    async with self._open() as driver:
                        expect(await driver.probe(resize), f"the unsent {resize}", Outcome.ABSENT)
                        result = await driver.run(resize)
                    expect(result, resize, Outcome.DONE, Outcome.FAILED)
                    async with self._open() as driver:
                        found = await driver.probe(resize)
                    if result is Outcome.FAILED:
                        expect(found, f"the probe of the failed {resize}", *NO_EFFECT)
                        break
                    expect(found, f"after a restart, the probe of {resize}", Outcome.DONE)

    async def test_a_prefetch_is_absent_before_and_done_after_also_to_a_new_driver(self) -> None:
        with _using("images", self.images) as images:
            async with self._open() as driver:
                self._require(driver, Operation.PREFETCH)
                await driver.carry_out(prefetch := await self._cold_prefetch(driver, *images))
            async with self._open() as driver:
                found = await driver.probe(prefetch)
            expect(found, f"after a restart, the probe of {prefetch}", Outcome.DONE)

    async def test_a_prefetch_of_an_image_that_the_host_has_is_done(self) -> None:
        with _using("images", self.images) as images:
            async with self._open() as driver:
                self._require(driver, Operation.PREFETCH)
                for which in ("first", "second"):
                    prefetch = self._prefetch(images[0])
                    found = await driver.run(prefetch)
                    expect(found, f"{prefetch}, the {which} of that image,", Outcome.DONE)

    async def test_a_failed_prefetch_is_told_as_one(self) -> None:
        with _using("broken_image", self.broken_image) as image:
            async with self._open() as driver:
                self._require(driver, Operation.PREFETCH)
                await driver.fail(self._prefetch(image))

    async def test_a_prefetch_evicts_the_images_that_it_names_if_they_are_there(self) -> None:
        with _using("images", self.images) as (old, new):
            async with self._open() as driver:
                self._require(driver, Operation.PREFETCH)
                await driver.succeed(self._prefetch(old))
                for which in ("is there", "is gone"):
                    evicting = self._prefetch(new, evict=old)
                    found = await driver.run(evicting)
                    expect(found, f"{evicting}, which evicts an image that {which},", Outcome.DONE)
                    found = await driver.probe(again := self._prefetch(old))
                    expect(found, f"after an eviction, the unsent {again}", Outcome.ABSENT)

    async def test_a_fence_is_done_only_once_it_is_sent_and_can_be_repeated(self) -> None:
        with _using("fence_host", self.fence_host) as host:
            fence = await self._fence(host)
            await self.power_on(fence.host)
            try:
                async with self._open() as driver:
                    found = await driver.probe(fence)
                    expect(found, f"the unsent {fence}", Outcome.ABSENT, Outcome.UNKNOWN)
                    await driver.succeed(fence)
                async with self._open() as driver:
                    found = await driver.probe(fence)
                    what = f"after a restart, the probe of {fence}"
                    expect(found, what, Outcome.DONE, Outcome.UNKNOWN)
                    found = await driver.run(again := with_new_id(fence))
                    expect(found, f"{again}, of a host that is off,", Outcome.DONE)
            finally:
                await self.power_on(fence.host)
            async with self._open() as driver:
                found = await driver.probe(unsent := with_new_id(fence))
            expect(
                found, f"once its host is on, the unsent {unsent}", Outcome.ABSENT, Outcome.UNKNOWN
            )

    async def test_a_failed_fence_is_never_done(self) -> None:
        with _using("broken_fence_host", self.broken_fence_host) as host:
            fence = await self._fence(host)
            async with self._open() as driver:
                expect(await driver.run(fence), fence, Outcome.FAILED)
            async with self._open() as driver:
                found = await driver.probe(fence)
            expect(found, f"after a restart, the failed {fence}", *NO_EFFECT, Outcome.UNKNOWN)

    async def test_an_aborted_action_is_done_or_leaves_things_as_they_were(self) -> None:
        async with self._open() as driver:
            _require_abort(driver)
            for action in await self._abortable_actions(driver):
                async with driver.applying(action) as call:
                    await driver.abort(action)
                    found = await driver.result_after_abort(action, call)
                await driver.complete_aborted(action, found)

    async def test_a_new_driver_can_abort_what_the_last_one_began(self) -> None:
        async with self._open() as driver:
            _require_abort(driver)
            actions = await self._abortable_actions(driver)
        for action in actions:
            found = await self._abort_after_restart(action)
            async with self._open() as driver:
                await driver.complete_aborted(action, found)

    async def test_an_abort_stops_a_slow_deploy_also_after_a_restart(self) -> None:
        with _using("slow_vm", self.slow_vm) as vm:
            async with self._open() as driver:
                _require_abort(driver)
            deploy = self._action(Operation.DEPLOY, vm)
            async with self._open() as driver:
                async with driver.applying(deploy) as call:
                    await driver.abort(deploy)
                    found = await driver.result_after_abort(deploy, call)
                expect(found, f"the aborted {deploy}", *NO_EFFECT)
            found = await self._abort_after_restart(deploy := with_new_id(deploy))
            expect(found, f"after a restart, the aborted {deploy}", *NO_EFFECT)

    async def test_aborting_an_action_that_has_ended_or_was_never_sent_does_no_harm(self) -> None:
        async with self._open() as driver:
            _require_abort(driver)
            for action in await self._abortable_actions(driver):
                await driver.abort(unsent := with_new_id(action))
                expect(await driver.probe(unsent), f"the unsent, aborted {unsent}", *NO_EFFECT)
                await driver.carry_out(action)
                await driver.abort(action)
                found = await driver.probe(action)
                expect(found, f"{action}, which was aborted after its end,", Outcome.DONE)

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[CheckedDriver]:
        async with self.open_driver() as driver:
            with _using("hosts", self.hosts), _using("vm", self.vm):
                yield CheckedDriver(driver, timeout=self.timeout, poll=self.poll)

    def _supports(self, driver: CheckedDriver, *operations: str) -> bool:
        declared = set(operations_of(driver.wrapped))
        tested = declared if self.operations is _EVERY_OPERATION else set(self.operations)
        return set(operations) <= declared & tested

    def _require(self, driver: CheckedDriver, *operations: str) -> None:
        if lacking := [name for name in operations if not self._supports(driver, name)]:
            raise SkipTest(f"{lacking[0]} is not declared, or is not to be checked")

    @contextlib.asynccontextmanager
    async def _deployed(self) -> AsyncIterator[None]:
        async with self._open() as driver:
            await driver.succeed(self._action(Operation.DEPLOY))
        try:
            yield
        finally:
            async with self._open() as driver:
                await self._terminate(driver)

    async def _check_without_trace(self, operation: str) -> None:
        """Check an operation that may leave no trace on its VM, so that a probe may say UNKNOWN.

        DONE too early would skip it, and ABSENT afterwards would have it done twice.
        """
        async with self._open() as driver:
            self._require(driver, operation)
        async with self._deployed():
            for which in ("first", "second"):
                data = (self.data or {}).get(operation)
                action = attrs.evolve(self._action(operation), data=data)
                async with self._open() as driver:
                    found = await driver.probe(action)
                    what = f"the unsent {action}, the {which} of its kind,"
                    expect(found, what, Outcome.ABSENT, Outcome.UNKNOWN)
                    await driver.succeed(action)
                async with self._open() as driver:
                    found = await driver.probe(action)
                what = f"after a restart, the probe of {action}"
                expect(found, what, Outcome.DONE, Outcome.UNKNOWN)

    def _sized(self, operation: Operation, size: Mapping[str, float]) -> Action:
        spec = self.describe(self.vm) or VM(self.vm, size)
        spec = attrs.evolve(spec, resources={**spec.resources, **size})
        return attrs.evolve(self._action(operation), spec=spec)

    def _lifecycle(self, driver: CheckedDriver) -> list[Action]:
        """The actions that move, start or stop a VM, in an order in which they can run."""
        steps = [self._action(Operation.DEPLOY)]
        if self._supports(driver, Operation.POWEROFF, Operation.RESUME):
            steps += [self._action(Operation.POWEROFF), self._action(Operation.RESUME)]
        if self._supports(driver, Operation.MIGRATE):
            migrate = Action.migrate(self.vm, source=self.hosts[0], host=self.hosts[1])
            steps.append(attrs.evolve(migrate, id=new_id(), spec=self.describe(self.vm)))
        return [*steps, attrs.evolve(self._action(Operation.TERMINATE), host=steps[-1].host)]

    async def _abortable_actions(self, driver: CheckedDriver) -> list[Action]:
        if self._supports(driver, Operation.PREFETCH) and self.images is not None:
            with _using("images", self.images) as images:
                return [await self._cold_prefetch(driver, *images), *self._lifecycle(driver)]
        return self._lifecycle(driver)

    async def _fence(self, host: str) -> Action:
        """An unsent fence."""
        async with self._open() as driver:
            self._require(driver, Operation.FENCE)
        return attrs.evolve(Action.fence(host), id=new_id())

    def _prefetch(self, image: str, evict: str | None = None) -> Action:
        prefetch = Action.prefetch(image, host=self.hosts[0])
        return attrs.evolve(prefetch, id=new_id(), evict=(evict,) if evict else ())

    async def _cold_prefetch(self, driver: CheckedDriver, image: str, other: str) -> Action:
        """An unsent prefetch of an image that its host lacks, whatever earlier tests left there."""
        await driver.succeed(self._prefetch(other, evict=image))
        return self._prefetch(image)

    async def _abort_after_restart(self, action: Action) -> Outcome:
        async with self._open() as driver, driver.applying(action):
            pass
        async with self._open() as driver:
            await driver.abort(action)
            return await driver.settle(action)

    def _action(self, operation: str, vm: str | None = None) -> Action:
        vm = vm or self.vm
        return Action(operation, vm, self.hosts[0], id=new_id(), spec=self.describe(vm))

    async def _terminate(self, driver: CheckedDriver) -> None:
        await driver.succeed(self._action(Operation.TERMINATE))


@contextlib.contextmanager
def _using(attribute: str, value: T | None) -> Iterator[T]:
    """Skip a test if an attribute of the suite is None, and name the attribute in a failure."""
    if value is None:
        raise SkipTest(f"the suite has no {attribute}")
    try:
        yield value
    except AssertionError as error:
        error.add_note(f"The suite has {attribute} = {value!r}. Does that suit your driver?")
        raise


def _require_abort(driver: CheckedDriver) -> None:
    if not hasattr(driver.wrapped, "abort"):
        raise SkipTest("the driver has no abort")
    able = abilities_of(driver.wrapped)
    if others := [op for op in able.operations if not able.can_abort(op) and op != Operation.FENCE]:
        raise SkipTest(f"the driver has no abort for {others[0]}")
