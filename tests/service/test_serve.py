import asyncio
import contextlib
import json
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from tests.console.cloud import vmplan
from tests.service.process import Service, until
from tests.stores.postgres_rig import Database
from tests.test_docs import blocks, page, section
from vmplan import Controller
from vmplan.drivers.libvirt.settings import HostSettings, LibvirtSettings
from vmplan.formats.inventory_file import read_vms
from vmplan.formats.settings_file import ServiceSettings, read_settings
from vmplan.formats.structure import structure
from vmplan.testing import FakeDriver

EXAMPLES = Path(__file__).parents[2] / "plans/service"
TRUE = '[driver]\nname = "command"\napply = ["true"]\n'
LIBVIRT = 'database = "s.db"\n[driver]\nname = "libvirt"\n'


def test_the_manual_leads_to_a_first_vm(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VMPLAN_DB", "state.db")
    (start, _), (steps, _) = blocks(page("service.md"), "sh")
    service = Service(tmp_path, {})
    service.config = start.split()[-1]
    Path(service.config).write_text("tick = 0.05\n" + Path(service.config).read_text())
    with service:
        for line in steps.splitlines()[1:]:
            words = shlex.split(line)[1:]
            patience = [] if words[0] in ("explain", "status") else ["--wait", 90]
            assert vmplan(*words, *patience).exit_code == 0, line
            if "explain" in line:
                until(lambda: service.where("web")[0] == "running")
                assert list(tmp_path.glob("cloud/*/vm-web"))
        assert service.stop() == 0
    assert re.search(r"^\S+ info #\d deploy web on h\d: done$", service.log(), re.M)


def test_the_manual_prefetches_an_image_and_aborts_a_deploy(tmp_path):
    shutil.copy(EXAMPLES / "toy-cloud", tmp_path)
    driver = {"name": "command", **read_settings(EXAMPLES / "command.toml").driver.settings}
    [(steps, _)] = blocks(section(page("command-driver.md"), "Abort an action"), "sh")
    prefetch, request, explain, release = (shlex.split(line)[1:] for line in steps.splitlines())
    host = tmp_path / "cloud/host-h1"
    with Service(tmp_path, driver) as service:
        service.tell("add-hosts", "h1", "--cpu", 4)
        service.tell(*prefetch)
        until((host / "image-debian-13").exists)
        service.tell(*request)
        until((host / "draft-deploy-slow").exists)
        assert service.ask(*explain)["state"] == "starting"
        service.tell(*release)
        until(lambda: service.where("slow")[0] == "gone")
        assert service.ask("history")[0]["detail"].startswith("aborted")
    assert [path.name for path in host.iterdir()] == ["image-debian-13"]


def test_the_command_drivers_page_leads_to_a_first_vm(tmp_path):
    shutil.copy(EXAMPLES / "toy-cloud", tmp_path)
    driver = {"name": "command", **read_settings(EXAMPLES / "command.toml").driver.settings}
    [(steps, _)] = blocks(section(page("command-driver.md"), "Start a first VM"), "sh")
    _, add, request, explain = (shlex.split(line)[1:] for line in steps.splitlines())
    with Service(tmp_path, driver) as service:
        service.tell(*add)
        service.tell(*request)
        until(lambda: service.ask(*explain)["state"] == "running")
    assert (tmp_path / "cloud/host-h1/vm-web").exists()


def test_a_stop_leaves_a_program_running_and_a_standby_takes_its_result(tmp_path):
    program = "cat >>runs; until [ -e go ]; do sleep 0.02; done"
    driver = {"name": "command", "apply": ["sh", "-c", program]}
    try:
        with Service(tmp_path, driver, standby=True) as first:
            first.tell("add-hosts", "h1", "--cpu", 4)
            first.tell("request", "web", "--cpu", 2)
            until((tmp_path / "runs").exists)
            second = Service(tmp_path, driver, standby=True).start("standing by")
            try:
                first.process.send_signal(signal.SIGINT)
                assert first.process.wait(90) == 0
                until(lambda: "actions in flight: 1" in second.log())
                (tmp_path / "go").touch()
                until(lambda: second.where("web") == ("running", "h1"))
                assert second.stop() == 0
            finally:
                second.kill()
    finally:
        (tmp_path / "go").touch()
    sent = json.loads((tmp_path / "runs").read_text())
    assert sent["resources"] == {"cpu": 2}
    assert sent.keys() == json.loads(blocks(page("command-driver.md"), "json")[0][0]).keys()


def test_sighup_never_ends_a_start_a_standby_an_owner_or_a_stop(tmp_path):
    """The agent's check holds up the start, and the signals keep coming until the exit."""
    (checker := tmp_path / "agent").write_text(
        "#!/bin/sh\n[ -e signalled ] || { touch signalled; kill -HUP $PPID; }"
    )
    checker.chmod(0o755)
    fencing = {"inventory": ["echo"], "fence": {"h1": {"agent": "./agent"}}}
    service = Service(tmp_path, {"name": "command", "apply": ["true"]} | fencing, standby=True)
    with contextlib.ExitStack() as running:
        with asyncio.Runner() as runner:
            owner = Controller.open(tmp_path / "state.db", FakeDriver(), tick=None)
            runner.run(owner.__aenter__())
            running.push(service.start("reloaded"))
            service.reload("not reloaded", policy="fill")
            runner.run(owner.__aexit__(None, None, None))
        until(lambda: service.shows("not reloaded, so the old settings stay"))
        service.reload(policy="pack")
        until(lambda: not service.shows("not reloaded"))
        service.process.terminate()
        until(
            lambda: service.process.send_signal(signal.SIGHUP) or service.process.poll() is not None
        )
        assert service.process.returncode == 0


def test_the_services_programs_do_not_inherit_its_ignored_sighup(tmp_path):
    hang_up = "sh -c 'kill -HUP $$'; echo $? >$0.new; mv $0.new $0"
    programs = {name: ["sh", "-c", hang_up, name] for name in ("apply", "inventory")}
    with Service(tmp_path, {"name": "command", **programs}) as service:
        service.tell("add-hosts", "h1", "--cpu", 4)
        service.tell("request", "web", "--cpu", 2)
        for name in programs:
            until((tmp_path / name).exists)
            assert int((tmp_path / name).read_text()) == 128 + signal.SIGHUP


@pytest.mark.postgres
@pytest.mark.timeout(300)
def test_on_postgresql_a_standby_takes_over_from_a_killed_service_and_exits_if_deposed(tmp_path):
    program = "cat >>runs; until [ -e go ]; do sleep 0.02; done"
    driver = {"name": "command", "apply": ["sh", "-c", program]}
    postgres = Database.empty()
    first, second = (
        Service(tmp_path, driver, postgres.url, standby=True, lease=1000) for _ in "12"
    )
    with contextlib.ExitStack() as running:
        running.callback((tmp_path / "go").touch)
        running.enter_context(first)
        first.tell("add-hosts", "h1", "--cpu", 4)
        first.tell("request", "web", "--cpu", 2)
        until((tmp_path / "runs").exists)
        running.push(second.start("whose lease"))
        first.reload(policy="pack")
        second.reload()
        assert first.ask("status")["owner"]["epoch"] == 1
        first.kill()
        postgres.end_leases()
        until(lambda: "actions in flight: 1" in second.log())
        (tmp_path / "go").touch()
        until(lambda: second.where("web") == ("running", "h1"))
        postgres.sql("UPDATE owner SET epoch = epoch + 1")
        assert second.process.wait(90) == 1
    assert json.loads((tmp_path / "runs").read_text())["epoch"] == 1
    assert second.log().endswith("another process has taken it over\n")
    assert postgres.password not in second.log()


def test_a_watch_that_ignores_cancellation_keeps_neither_the_database_nor_the_process(tmp_path):
    script = """if True:
        import asyncio, contextlib, pathlib, signal
        from vmplan.service import reloading, serve
        from vmplan.testing import FakeDriver

        class Stubborn(FakeDriver):
            async def watch(self, controller):
                signal.raise_signal(signal.SIGTERM)
                while True:
                    with contextlib.suppress(BaseException):
                        await asyncio.sleep(1)

        reloading.find_driver = lambda name: lambda *_: contextlib.nullcontext(Stubborn())
        asyncio.run(serve.serve(pathlib.Path("vmplan.json")))
    """
    Service(tmp_path, {"name": "stubborn"}, limits={"probe_timeout": 0.05})
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"the driver ignores cancellation" in done.stderr) == (1, True)
    assert not (tmp_path / "state.db-wal").exists(), "the database was closed first"


def test_a_second_service_is_refused_and_one_that_is_deposed_exits(tmp_path):
    with Service(tmp_path, {"name": "command", "apply": ["true"]}) as service:
        second = vmplan("run", "--config", service.config)
        assert (second.exit_code, "state.db" in second.stderr) == (1, True)
        with contextlib.closing(sqlite3.connect(tmp_path / "state.db", timeout=90)) as db, db:
            db.execute("UPDATE owner SET epoch = epoch + 1")
        assert service.process.wait(90) == 1
    assert service.log().splitlines()[-1].startswith("Error: ")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (TRUE, "the key 'database' is missing"),
        ('database = ""\n' + TRUE, "database must be a file or a URL"),
        ('database = "s.db"\ntick = 0\n' + TRUE, "tick must be above zero"),
        ('database = "s.db"\n[limits]\nperhost = 2\n' + TRUE, "limits: unknown key 'perhost'"),
        ('database = "s.db"\nlimits.timeouts.deplyo = 2\n' + TRUE, "limits.timeouts.deplyo: that"),
        ('database = "s.db"\n[driver]\n', "driver: the key 'name' is missing"),
        ('database = "s.db"\n[driver]\nname = "libvrt"', "driver: unknown driver 'libvrt'; did"),
        ('database = "s.db"\n' + TRUE + "tick = 2", "driver: unknown key 'tick'"),
        (LIBVIRT + "hosts = []", "driver: hosts: there must be at least one"),
        (LIBVIRT + 'hosts = [{id = "a", uri = "a"}]', "driver: hosts[0]: uri must be a URI"),
        (LIBVIRT + 'hosts = [{id = "a", uri = "t:/"}]', "driver: domains: "),
        (
            LIBVIRT + 'hosts = [{id = "a", uri = "t:/"}, {id = "b", uri = "t:/"}]',
            "driver: hosts[1] has the same uri as hosts[0]",
        ),
    ],
)
def test_bad_settings_are_named_and_nothing_is_made(tmp_path, text, why):
    (config := tmp_path / "vmplan.toml").write_text(text)
    result = vmplan("run", "--config", config, "--check")
    assert result.exit_code == 2
    assert result.stderr.startswith(f"Error: {config}: {why}")
    assert list(tmp_path.iterdir()) == [config]


def test_a_check_makes_nothing_and_paths_are_relative_to_the_file(tmp_path):
    (config := tmp_path / "vmplan.toml").write_text('Database = "s.db"\n' + TRUE, "utf-8-sig")
    assert vmplan("run", "--config", config, "--check").exit_code == 0
    assert read_settings(config).database == str(tmp_path / "s.db")
    assert list(tmp_path.iterdir()) == [config]


def test_a_check_refuses_fence_after_for_a_driver_that_cannot_fence(tmp_path):
    (config := tmp_path / "vmplan.toml").write_text('database = "s.db"\nfence_after = 9\n' + TRUE)
    result = vmplan("run", "--config", config, "--check")
    assert (result.exit_code, "fence_after cannot be used" in result.output) == (2, True)


def test_the_manuals_files_can_be_read_and_it_names_every_setting(tmp_path):
    def saved(name, index):
        (path := tmp_path / f"{name}{index}.toml").write_text(blocks(page(name), "toml")[index][0])
        return path

    assert read_settings(saved("service.md", 0)).limits.per_host == 2
    assert len(read_vms(saved("service.md", 1))) == 3
    example = read_settings(EXAMPLES / "command.toml")
    assert read_settings(saved("command-driver.md", 0)).driver == example.driver
    for path in saved("libvirt.md", 0), EXAMPLES / "libvirt.toml":
        assert len(structure(read_settings(path).driver.settings, LibvirtSettings).hosts) == 2
    for name, kinds in (
        ("service.md", [ServiceSettings]),
        ("libvirt.md", [LibvirtSettings, HostSettings]),
    ):
        cells = re.findall(r"^\| (`.*?`) \|", section(page(name), "Settings"), re.M)
        fields = {field for kind in kinds for field in attrs.fields_dict(kind)}
        assert set(re.findall(r"\w+", " ".join(cells))) == fields
