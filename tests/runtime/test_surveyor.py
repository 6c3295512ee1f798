"""On a large cloud, the status and a scrape leave long searches to a thread, and say so."""

import asyncio
import contextlib
import threading

import pytest
from prometheus_client import CollectorRegistry

from tests.console.test_status_view import screen
from tests.runtime.small_cloud import cloud, settle, vm
from vmplan import StatusView
from vmplan.planners.losses.headroom import Headroom
from vmplan.planners.losses.survey import Survey
from vmplan.planners.moves.shallow import ShallowSearch
from vmplan.runtime import writer
from vmplan.state.queries import drain, protection
from vmplan.state.queries.status import status_of
from vmplan.testing import FakeDriver

HOSTS = {f"h{i}": 8 for i in range(4)}


@pytest.fixture(autouse=True)
def _every_cloud_is_large(monkeypatch):
    monkeypatch.setattr(protection, "_SMALL_CLOUD", 0)
    monkeypatch.setattr(protection, "_QUICK_EFFORT", 0)


def pinned_cloud(**settings):
    running = {name: [vm(f"on-{name}", pin=name)] for name in ("h0", "h1")}
    return cloud(FakeDriver(), HOSTS, running=running, **settings)


def counts(c):
    found = c.status().counts
    return found["hosts_unprotected"], found["hosts_unchecked"]


@contextlib.contextmanager
def never_called(monkeypatch, owner, name):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *given: calls.append(given))
        yield
    assert not calls


async def test_the_status_counts_unchecked_hosts_until_the_survey_has_ended():
    async with pinned_cloud() as c:
        assert counts(c) == (0, 2)
        lines = map(str.rstrip, screen(StatusView(c.status()), 80, 40))
        assert "N+1 is still being checked for 2 hosts" in lines
        await settle()
        assert counts(c) == (2, 0)
        await c.update([vm("on-h0", hosts=["h0", "h2"])])
        assert [each.reason for each in c.status().unprotected] == [
            "when last checked, no other host could ever take on-h0",
            "no other host could ever take on-h1",
        ]
        await settle()
        assert counts(c) == (1, 0)


async def test_a_scrape_does_the_same():
    async with pinned_cloud(metrics=(registry := CollectorRegistry())):
        assert registry.get_sample_value("vmplan_hosts_unchecked") == 2
        await settle()
        assert registry.get_sample_value("vmplan_hosts_unchecked") == 0
        assert registry.get_sample_value("vmplan_hosts_unprotected") == 2


async def test_a_consoles_status_is_complete_at_once():
    async with pinned_cloud() as c:
        found = status_of(c._writer.state, c.status().owner, 0).counts
        assert (found["hosts_unprotected"], found["hosts_unchecked"]) == (2, 0)


async def test_no_survey_is_made_while_nobody_asks(monkeypatch):
    async with pinned_cloud() as c:
        c.status()
        await settle()
        with never_called(monkeypatch, Survey, "__init__"):
            await c.request([vm("new", pin="h2")])
            await asyncio.sleep(60)


async def test_a_failed_survey_is_logged_and_the_next_status_asks_again(monkeypatch, caplog):
    async with pinned_cloud() as c:
        with monkeypatch.context() as patch:
            patch.setattr(Survey, "advance", lambda *_: 1 / 0)
            c.status()
            await settle()
        assert "an N+1 survey has failed" in caplog.text
        assert counts(c) == (0, 2)
        await settle()
        assert counts(c) == (2, 0)


@pytest.mark.real_time
async def test_a_survey_of_a_large_batchs_copy_is_made_on_a_thread_and_kept(monkeypatch):
    threads, verdicts, advance = [], Survey.verdicts, Survey.advance
    loop, ended, go_on = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    in_batch = asyncio.Event()

    def batch(state, now):
        loop.call_soon_threadsafe(in_batch.set)
        assert go_on.wait(60)

    async with pinned_cloud(tick=None) as c:
        call = asyncio.create_task(c._writer.call(batch, lambda state: writer._LARGE_BATCH + 1))
        await in_batch.wait()
        try:
            assert counts(c) == (0, 2)
            monkeypatch.setattr(
                Survey, "advance", lambda *a: threads.append(threading.get_ident()) or advance(*a)
            )
            monkeypatch.setattr(Survey, "verdicts", lambda self: ended.set() or verdicts(self))
            await ended.wait()
        finally:
            go_on.set()
            await call
        assert threading.get_ident() != threads[0]
        assert counts(c) == (2, 0)


async def test_the_status_makes_no_search_to_say_that_headroom_holds_a_vm_back(monkeypatch):
    async with cloud(FakeDriver(), {"h0": 8, "h1": 8}, headroom=1) as c:
        await c.request([vm("a", 8), vm("b", 8)])
        await c.idle()
        with never_called(monkeypatch, Headroom, "__init__"):
            (wait,) = c.status().waits
        assert wait.reason == "headroom holds it back; `vmplan explain` says why"
        assert "no other host has room for a" in c.explain("b").reasons[0].message


async def test_the_status_takes_the_owners_verdict_on_drains(monkeypatch):
    monkeypatch.setattr(drain, "_VMS_JUDGED", 1)
    running = {name: [vm(f"on-{name}", 6)] for name in HOSTS}
    async with cloud(FakeDriver(), HOSTS, running=running) as c:
        await c.drain(["h0", "h1"])
        await asyncio.sleep(10)
        with never_called(monkeypatch, ShallowSearch, "has_a_way"):
            drains = c.status().draining
        assert [(d.progress, len(d.blockers)) for d in drains] == [("blocked", 1), ("blocked", 0)]
        assert drains[0] == c.drain_status("h0")
