"""Bad input to `Executor` gets a message that names the place and the cause, and does nothing."""

import math
import re

import pytest

from tests.runtime.executor_rig import Accepting, Disk, deploy, deploys, executor_on
from vmplan import Executor, InputError, Outcome, Plan


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"database": None}, "database must be a path or a URL, not NoneType"),
        ({"database": b"db"}, "database must be a path or a URL, not bytes"),
        ({"database": ""}, "'' is not a path"),
        ({"database": "a\0b"}, "is not a path"),
        ({"database": "missing/db"}, "missing does not exist"),
        ({"database": "."}, "nor a regular file"),
        ({"driver": None}, "driver must be an object with an async apply(action), not None"),
        ({"driver": Accepting}, "driver must be an object"),
        ({"limits": {"per_host": 2}}, "limits must be of type Limits"),
        ({"limits": 0}, "limits must be of type Limits, not 0"),
        ({"tick": 0}, "tick must be above zero, not 0"),
        ({"tick": -1}, "tick must be above zero, not -1"),
        ({"tick": math.nan}, "tick must be a number, not NaN"),
        ({"tick": "1"}, "tick must be a number, not '1'"),
        ({"standby": "no"}, "standby must be of type bool, not 'no'"),
        ({"lease": 0}, "lease must be above zero, not 0"),
        ({"lease": 0.01}, "lease must be at least 0.1, not 0.01"),
        ({"lease": None}, "lease must be a number, not None"),
        ({"shard": "east"}, "only a PostgreSQL database has shards"),
        ({"shard": "east", "database": ":memory:"}, "only a PostgreSQL database has shards"),
        ({"shard": 'a"b'}, "a shard's name has up to 40 lower-case letters"),
        ({"shard": 1}, "shard must be of type str, not 1"),
        ({"clock": 12.5}, "clock must be a function, not 12.5"),
        ({"clock": lambda: math.nan}, "the clock's time must be a number, not NaN"),
    ],
)
async def test_open_refuses_bad_arguments_and_makes_no_file(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(message)):
        async with Executor.open(**{"database": "db", "driver": Accepting(), **arguments}):
            pass
    assert list(tmp_path.iterdir()) == []


async def test_a_url_is_refused_without_its_password_being_shown():
    with pytest.raises(InputError, match="no store for mysql://") as caught:
        async with Executor.open("mysql://admin:hunter2@db.invalid/vms", Accepting()):
            pass
    assert "hunter2" not in str(caught.value)


BAD_CALLS = {
    "plan must be of type Plan": lambda e: e.submit([deploy("c", "h2")]),
    "actions[1] (deploy d on h2) comes after action #3, but no": lambda e: e.submit(
        Plan([deploy("c", "h2"), deploy("d", "h2", after=[3])])
    ),
    "an entry of after is too large": lambda e: e.submit(
        Plan([deploy("c", "h2", after=[10**5000])])
    ),
    "action_id must be a whole number, not '1'": lambda e: e.report("1", Outcome.DONE),
    "action_id must be a whole number, not True": lambda e: e.report(True, Outcome.DONE),
    "outcome must be one of done, failed": lambda e: e.report(1, "finished"),
    "detail must be of type str, not None": lambda e: e.report(1, Outcome.FAILED, None),
    "action_id must be a whole number, not 2.0": lambda e: e.cancel(2.0),
    "there is no action #3": lambda e: e.cancel(3),
    "there is no action #-1": lambda e: e.cancel(-1),
    "there is no plan 2": lambda e: e.cancel_plan(2),
    "there is no plan 0": lambda e: e.approve(0),
    "plan_id must be a whole number, not None": lambda e: e.approve(None),
    "plan_id must be a whole number, not nan": lambda e: e.cancel_plan(math.nan),
    "cluster must not be empty": lambda e: e.pause(""),
    "cluster must be a string, not 1": lambda e: e.resume(1),
    "a receipt or an action's ID must be a whole number": lambda e: e.wait("1"),
    "vm must be a string, not 1": lambda e: e.wait_for(1),
    "unknown VM 'c'": lambda e: e.explain("c"),
    "buffer must be at least 1, not 0": lambda e: e.events(0),
    "limit must be at least 1, not -1": lambda e: e.history(limit=-1),
    "state must be one of waiting": lambda e: e.history(state="failed"),
    "host must be a string, not 1": lambda e: e.history(host=1),
    "plan must be a whole number, not '1'": lambda e: e.history(plan="1"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
async def test_a_bad_call_changes_nothing_and_the_executor_goes_on(message):
    disk = Disk()
    async with executor_on(Accepting(), disk) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        before = executor.status(), disk.commits
        with pytest.raises(InputError, match=re.escape(message)):
            await BAD_CALLS[message](executor)
        await executor.tick()
        assert (executor.status(), disk.commits) == before
