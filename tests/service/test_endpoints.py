import asyncio
import contextlib
import http.client
import re
import socket
import sys

import pytest

from tests.console.cloud import vmplan
from tests.service.process import Service, until
from vmplan import Controller
from vmplan.formats.settings_file import MetricsTable, read_settings
from vmplan.runtime import metrics
from vmplan.service.endpoints import listening
from vmplan.testing import FakeDriver

DRIVER = {"name": "command", "apply": ["true"]}
TOML = 'database = "s.db"\n[driver]\nname = "command"\napply = ["true"]\n'


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=90)) as link:
        link.request("GET", path)
        answer = link.getresponse()
        return answer.status, answer.read().decode()


@pytest.mark.real_time
async def test_a_standby_is_alive_but_not_ready_until_it_takes_over(tmp_path):
    queues = [{"name": "ci", "maximum": {"cpu": 3}}]
    standby = Service(tmp_path, DRIVER, queues=queues, standby=True, metrics={"port": 0})
    with contextlib.ExitStack() as running:
        async with Controller.open(tmp_path / "state.db", FakeDriver(), tick=None):
            running.push(standby.start("standing by"))
            port = int(re.search(r"metrics on 127\.0\.0\.1, port (\d+)", standby.log())[1])
            until(lambda: get(port, "/healthz") == (200, "ok\n"))
            assert get(port, "/readyz") == (503, "it does not own the database\n")
            assert "vmplan_ready 0.0" in get(port, "/metrics")[1]
            assert get(port, "/")[0] == 404
        until(lambda: get(port, "/readyz")[0] == 200)
        line = 'vmplan_queue_maximum{queue="ci",resource="cpu"} 3.0'
        until(lambda: line in get(port, "/metrics")[1])
        assert "vmplan_reload_failed 0.0" in get(port, "/metrics")[1]
        standby.reload("not reloaded", tick=0)
        assert "vmplan_reload_failed 1.0" in get(port, "/metrics")[1]
        assert standby.stop() == 0


@pytest.mark.real_time
async def test_silence_a_lapsed_lease_and_a_stuck_loop_are_told(monkeypatch):
    monkeypatch.setattr(metrics, "PATIENCE", 0.01)
    now = 1000
    async with (
        listening(MetricsTable(port=0)) as endpoints,
        Controller.open(":memory:", FakeDriver(), tick=None, clock=lambda: now) as controller,
    ):
        endpoints.engine, port = controller._engine, endpoints.server_address[1]
        assert await asyncio.to_thread(get, port, "/readyz") == (200, "ok\n")
        now += 16
        assert get(port, "/readyz") == (503, "nothing was committed for 16s\n")
        controller._engine.lease.end()
        assert get(port, "/readyz") == (503, "its lease has run out\n")
        assert get(port, "/healthz") == (503, "the event loop is stuck\n")


def test_a_port_in_use_is_named_before_the_database_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (tmp_path / "v.toml").write_text(f"{TOML}[metrics]\nport = {port}")
        result = vmplan("run", "--config", tmp_path / "v.toml")
    assert (result.exit_code, (tmp_path / "s.db").exists()) == (1, False)
    assert f"metrics: cannot listen on 127.0.0.1, port {port}: " in result.stderr
    assert "needs its own port" in result.stderr


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("[metrics]\nport = 70000", "metrics: port must be at most 65535"),
        ('[metrics]\nport = 1\naddress = ""', "metrics: address must be an IP address"),
        ("[metrics]\nport = 1", "metrics need prometheus-client; in vmplan's checkout: pip"),
        ('[[queues]]\nname = "a"\n[[queues]]\nname = "a"', "queue a is given twice"),
        ('[rebalancing]\nmode = "often"', "rebalancing"),
    ],
)
def test_bad_settings_and_a_missing_extra_are_named(tmp_path, monkeypatch, text, why):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    (config := tmp_path / "v.toml").write_text(TOML + text)
    result = vmplan("run", "--config", config, "--check")
    assert (result.exit_code, result.stderr.startswith(f"Error: {config}: {why}")) == (2, True)


def test_rebalancing_reaches_the_controller_and_stored_tenants_stay_unless_given(tmp_path):
    (config := tmp_path / "v.toml").write_text(f'{TOML}[rebalancing]\nmode = "recommend"')
    options = read_settings(config).options()
    assert (options["rebalancing"].mode, options["queues"]) == ("recommend", None)
