import asyncio
import json
import shutil
import subprocess
import sys

import pytest

from tests.console.cloud import able, vmplan
from vmplan import VM, Application, Controller, Event, Host, Limits, StoreError
from vmplan.console import events
from vmplan.console.event_view import event_cells
from vmplan.stores import event_reader
from vmplan.stores.event_reader import EventQuery
from vmplan.stores.location import client_at


async def live(path, vms, **settings):
    """Returns every event that the database still has."""
    driver = able(failing={"bad": "no \x1b[31m[b]disk"})
    async with Controller.open(path, driver, **settings) as c:
        stream = c.events()
        await c.add_hosts([Host("h1", {"cpu": 999}), Host("h2", {"cpu": 999})])
        await c.add_application(Application("ci"))
        await c.adopt([VM(name, {"cpu": 1}) for name in vms], host="h1")
        await c.wait(await c.move(vms[0]))
        if "bad" in vms:
            await c.wait(await c.stop(["bad"]))
        await c.drain("h2")
        await c.wait_drained("h2")
        await c.undrain("h2")
    return [event async for event in stream]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "db"
    return path, asyncio.run(live(path, ["é", "bad", *(f"v{n}" for n in range(700))]))


def numbers(path, flags):
    return [e["seq"] for e in json.loads(vmplan("events", "--db", path, "--json", *flags).stdout)]


@pytest.mark.parametrize("stretch", [500, 10_000])
def test_the_filters_and_limits_choose_among_all_stored_events(history, monkeypatch, stretch):
    monkeypatch.setattr(event_reader, "STRETCH", stretch)
    path, every = history
    seqs = [event.seq for event in every]
    for flags, expected in [
        ("", seqs[-50:]),
        ("-n 9999", seqs),
        ("-n 0", []),
        ("--after 0", seqs),
        ("--after 300 -n 2", [301, 302]),
        (f"--after {seqs[-1]}", []),
        ("--vm é", [e.seq for e in every if e.vm == "é"]),
        ("--vm v1", [e.seq for e in every if e.vm == "v1"]),
        ("--kind drain", [e.seq for e in every if e.kind == "drain"]),
        ("--kind action --host h2", [e.seq for e in every if e.action and e.vm == "é"]),
    ]:
        assert numbers(path, flags.split()) == expected, flags
    assert vmplan("events", "--db", path, "--after", seqs[-1] + 1).exit_code == 2


def test_every_kind_of_event_is_put_into_printable_words(history):
    cells = {event_cells(event) for event in history[1]}
    assert {kind for kind, *_ in cells} == {"action", "vm", "host", "plan", "application", "drain"}
    assert ("vm", "é", "running", "on h2 (move)") in cells
    assert ("action", "bad", "error", "#2 poweroff on h1: no [b]disk") in cells
    assert "#2 poweroff on h1: no [b]disk" in vmplan("events", "--db", history[0]).stdout


def test_it_says_when_events_were_trimmed(tmp_path):
    asyncio.run(live(tmp_path / "db", ["a"], limits=Limits(events=5)))
    for flags in [], ["--after", 0]:
        result = vmplan("events", "--db", tmp_path / "db", *flags)
        assert "are no longer stored" in result.stderr
        assert len(result.stdout.splitlines()) == 5


@pytest.mark.real_time
async def test_following_sits_out_an_outage_and_a_replaced_database(tmp_path, monkeypatch, capsys):
    async def look():
        return [event for _, event in await anext(news)]

    async def refuse(tables):
        raise StoreError("no route")

    monkeypatch.setattr(events, "_POLL_INTERVAL", 0)
    await live(path := tmp_path / "db", ["a"])
    feed = events._EventCursor(client := client_at(path), EventQuery())
    await feed.last(0)
    news = events._poll([feed])
    with monkeypatch.context() as outage:
        outage.setattr(client, "read", refuse)
        missed = await live(path, ["b"])
        assert await look() == await look() == []
    assert (await look(), await look()) == (missed, [])
    other = await live(tmp_path / "other", ["c"])
    shutil.copy(tmp_path / "other", path)
    assert await look() + await look() == other
    outage, back, replaced = capsys.readouterr().err.splitlines()
    assert (outage, back) == ("no route; trying again", "the database can be read again")
    assert "was replaced" in replaced


def test_following_prints_a_json_line_for_each_event_as_it_comes(tmp_path):
    before = asyncio.run(live(tmp_path / "db", ["a"]))
    flags = ["events", "--follow", "--json", "-n", "1", "--db", tmp_path / "db"]
    with subprocess.Popen([sys.executable, "-m", "vmplan", *flags], stdout=subprocess.PIPE) as run:
        try:
            assert json.loads(run.stdout.readline())["seq"] == before[-1].seq
            for event in asyncio.run(live(tmp_path / "db", ["b"])):
                assert json.loads(run.stdout.readline())["seq"] == event.seq
        finally:
            run.terminate()


@pytest.mark.parametrize(
    ("reason", "detail", "said"),
    [
        ("unreachable", "unreachable: no route", "unreachable: no route"),
        ("cordon", "cordoned", "cordoned"),
        ("reachable", "cordoned", "reachable: cordoned"),
    ],
)
def test_a_host_that_takes_no_vms_is_closed_and_its_reason_is_said_once(reason, detail, said):
    about = {"kind": "host", "host": "h3", "state": "draining", "change": "schedulability"}
    event = Event(seq=1, time=0, reason=reason, detail=detail, **about)
    assert event_cells(event) == ("host", "h3", "closed", said)
