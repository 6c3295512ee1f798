import asyncio
import contextlib
import json
import socket
import xmlrpc.client

import pytest

from tests.drivers.opennebula.controller.loopback_oned import (
    OFFLINE,
    RECORDED,
    SESSION,
    LoopbackOned,
    answer,
    http,
    recorded,
)
from vmplan.drivers.opennebula.controller import queries, rpc
from vmplan.drivers.opennebula.controller.rpc import CallRefused, NoAnswer, NotServed, Oned
from vmplan.errors import InputError

pytestmark = pytest.mark.real_time


@contextlib.asynccontextmanager
async def connected(folder, timeout=60):
    server = LoopbackOned(folder)
    server.create()
    async with server.serving() as settings:
        yield server, Oned(settings["endpoint"], server.auth, timeout)


async def test_a_refusal_and_a_fault_keep_their_text_and_code(tmp_path):
    async with connected(tmp_path) as (_, oned):
        with pytest.raises(CallRefused, match=r"Error getting virtual machine \[7\]") as missing:
            await oned.call("vm.info", 7, False)
        with pytest.raises(CallRefused, match=r"^Method 'one\.vm\.dance' not defined$") as fault:
            await oned.call("vm.dance")
    assert (missing.value.missing, missing.value.code, fault.value.code) == (True, 1024, -506)


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "\n {} \n\nanother:line\n"])
async def test_credentials_are_read_however_the_file_was_saved(tmp_path, saved):
    async with connected(tmp_path) as (server, oned):
        server.auth.write_bytes(saved.format(SESSION).encode())
        assert (await queries.read_vm(oned, 0)).vm.id == 0


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (None, "cannot read the credentials in .*one_auth: no such file"),
        (b"", "must hold one line"),
        (b"open-sesame", "must hold one line"),
        (b"oneadmin:open-sesame\xff", "must hold one line"),
        (b"oneadmin:open-sesame\x00", "must hold one line"),
        (b"someone:open-sesame", "does not accept the credentials in .*one_auth"),
    ],
)
async def test_bad_credentials_are_named_but_not_shown_and_can_be_fixed(tmp_path, content, why):
    async with connected(tmp_path) as (server, oned):
        server.auth.unlink() if content is None else server.auth.write_bytes(content)
        with pytest.raises(NotServed, match=why) as raised:
            await oned.call("hostpool.info")
        assert "sesame" not in f"{raised.value} {vars(oned)}"
        server.auth.write_text(SESSION)
        assert "node0" in await oned.call("hostpool.info")


async def test_a_server_that_repeats_the_password_does_not_get_it_into_a_message(tmp_path):
    async with connected(tmp_path) as (server, oned):
        server.faults["vm.info"] = [answer(False, f"what is {SESSION}?", 2048)]
        with pytest.raises(CallRefused, match=r"what is oneadmin:\*\*\*\?"):
            await oned.call("vm.info", 0, False)


async def test_a_port_that_nobody_serves_means_that_nothing_was_sent(tmp_path):
    (tmp_path / "auth").write_text(SESSION)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        oned = Oned(f"http://127.0.0.1:{ours.getsockname()[1]}", tmp_path / "auth", 60)
        with pytest.raises(NotServed, match=r"cannot reach oned at 127.*: connection refused"):
            await oned.call("hostpool.info")


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("drop", "did not answer vm.info: it closed the connection"),
        (http(b"", "502 Bad Gateway"), "502 Bad Gateway"),
        (b"x" * 100_000, "did not answer"),
        (http(b""), "it is empty"),
        (http(b"<html/>"), "must be methodResponse"),
        (answer(True, "<VM/>", 0)[:-30], "not valid XML"),
        (answer(True), "not OpenNebula's list"),
        (answer("yes", "<VM/>", 0), "boolean is missing"),
        (answer(True, "<HOST/>", 0), "must be VM"),
        (http(b'<!DOCTYPE m [<!ENTITY e "e">]><methodResponse/>'), "DOCTYPE"),
        (answer(True, '<!DOCTYPE m [<!ENTITY e "e">]><VM>&e;</VM>', 0), "DOCTYPE"),
        (answer(True, "x" * 2**21, 0), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unreadable_answer_leaves_the_outcome_open(tmp_path, monkeypatch, fault, why):
    monkeypatch.setattr(rpc, "MAX_ANSWER", 2**20)
    async with connected(tmp_path) as (server, oned):
        server.faults["vm.info"] = [fault]
        with pytest.raises(NoAnswer, match=why):
            await queries.read_vm(oned, 0)


async def test_a_call_ends_at_its_timeout(tmp_path):
    async with connected(tmp_path, timeout=0.05) as (server, oned):
        server.faults["vm.info"] = ["hang"]
        with pytest.raises((NoAnswer, NotServed), match=r"nothing in 0\.05s"):
            await oned.call("vm.info", 0, False)


async def test_calls_leave_some_of_oneds_connections_to_its_users(tmp_path):
    async with connected(tmp_path) as (server, oned):
        faults = server.faults["vm.info"] = ["hang"] * 20
        calls = [asyncio.create_task(oned.call("vm.info", 0, False)) for _ in range(20)]
        while len(faults) > 12:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        assert len(faults) == 12
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)


@pytest.mark.parametrize(
    "endpoint",
    [
        "",
        "127.0.0.1:1",
        "ftp://127.0.0.1",
        "http://127.0.0.1:sesame",
        "http://[",
        "http://127.0.0.1/a\r\nb",
        "http://me:sesame@127.0.0.1/",
        "http://127.0.0.1/?key=sesame",
    ],
)
def test_a_bad_endpoint_is_refused_without_being_quoted(tmp_path, endpoint):
    with pytest.raises(InputError, match="it must") as raised:
        Oned(endpoint, tmp_path, 1)
    assert "sesame" not in str(raised.value)


def _index():
    return json.loads((RECORDED / "index.json").read_text())


@recorded
async def test_every_recorded_answer_is_read_as_the_standard_library_reads_it(tmp_path):
    async with connected(tmp_path) as (server, oned):
        for pair in _index():
            raw = (RECORDED / f"{pair['name']}.response.xml").read_bytes()
            server.faults["vm.info"] = [http(raw)]
            try:
                succeeded, value, code, *_ = xmlrpc.client.loads(raw)[0][0]
            except xmlrpc.client.Fault as fault:
                succeeded, value, code = False, fault.faultString, fault.faultCode
            try:
                found = True, await oned.call("vm.info"), 0
            except CallRefused as refusal:
                found = False, str(refusal), refusal.code
            except NotServed:
                found = False, value, 256
            assert found == (succeeded, str(value), code), pair["name"]


@recorded
@pytest.mark.parametrize("number", [3, 9, 10, 11, 12, 13, 14, 16, 17, 19, 20, 35, 37, 39, 47, 49])
def test_the_loopback_server_answers_as_the_recorded_oned_did(tmp_path, number):
    server = LoopbackOned(tmp_path, hosts=4)
    server.hosts[3] = OFFLINE
    zero = {3: {}, 37: {"on": 1, "state": "MIGRATE"}, 39: {"on": 1}}
    zero[47] = {"on": 0, "state": "POWEROFF"}
    server.create(**zero.get(number, {"on": 0}))
    for vm in range(1, 9):
        server.create(**{2: {"cpu": 64}, 4: {"state": "HOLD"}, 7: {"locked": True}}.get(vm, {}))
    pair = _index()[number - 1]
    session = "oneadmin:wrong" if number == 14 else SESSION
    assert server.answer(pair["method"], session, *pair["args"]) == pair["result"]
