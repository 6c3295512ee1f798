"""What `open` makes of a driver's methods."""

import functools
from collections.abc import Awaitable
from unittest.mock import AsyncMock

import pytest

from tests.runtime.executor_rig import Accepting, deploys, executor_on
from vmplan import Driver, InputError, Outcome


def blocking(self, action) -> Outcome:
    return Outcome.DONE


async def without_action(self):
    return Outcome.DONE


async def done(self, action):
    return Outcome.DONE


def delegating(self, action) -> Awaitable[Outcome]:
    return done(self, action)


@functools.wraps(done)
def decorated(*arguments):
    return done(*arguments)


def driver_with(**methods):
    return type("Own", (Accepting,), methods)()


@pytest.mark.parametrize("name", ["apply", "probe", "progress", "abort"])
@pytest.mark.parametrize(("method", "why"), [(blocking, "not async"), (without_action, "too many")])
async def test_a_method_that_cannot_be_awaited_is_refused(name, method, why):
    with pytest.raises(InputError, match=rf"must be `async def {name}\(self, action\)`.*{why}"):
        async with executor_on(driver_with(**{name: method})):
            pass


@pytest.mark.parametrize(
    ("driver", "warnings"),
    [
        (driver_with(apply=delegating), 0),
        (driver_with(apply=decorated), 0),
        (driver_with(apply=lambda self, action: done(self, action)), 1),
        (AsyncMock(**{"apply.return_value": Outcome.DONE}), 0),
    ],
)
async def test_whatever_returns_an_awaitable_works(caplog, driver, warnings):
    async with executor_on(driver) as executor:
        (record,) = await executor.wait(await executor.submit(deploys(a="h1")))
    assert (record.state, caplog.text.count("it is not async")) == ("done", warnings)


async def test_a_subclass_of_driver_inherits_no_optional_method():
    class Own(Accepting, Driver):
        pass

    assert [name for name in ("probe", "progress", "abort") if hasattr(Own(), name)] == []
