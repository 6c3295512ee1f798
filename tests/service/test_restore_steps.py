"""The manual's steps for a restore, on the toy cloud, whose driver reports no inventory."""

import shutil
from pathlib import Path

import pytest

from tests.console.cloud import vmplan
from tests.service.process import Service, until
from tests.service.test_operator_manual import EXAMPLES, TOY_CLOUD, Operator
from tests.test_docs import blocks, page, section

STEPS = section(page("production.md"), "Restore a backup")


@pytest.fixture
def service(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VMPLAN_DB", "state.db")
    with Service(tmp_path, TOY_CLOUD) as service:
        yield service


def on_the_hosts():
    files = Path("cloud").glob("host-*/vm-*")
    return sorted((f.name[3:], f.parent.name[5:], f.read_text().strip()) for f in files)


def do(service, *lines):
    for line in lines:
        service.tell(*line.split())
        until(lambda: not service.ask("status")["counts"]["vms_waiting"])
        until(lambda: not service.ask("actions"))


def test_after_the_steps_the_records_match_the_hosts_and_no_vm_runs_twice(service):
    do(service, "add-hosts h1 h2 h3 --cpu 16 --memory 64G")
    for vm, host in {"web": "h3", "db": "h2", "cache": "h1", "old": "h1"}.items():
        do(service, f'request {vm} --cpu 2 --memory 1G --prefers {host} --data {{"os":1}}')
    assert vmplan("backup", "monday.db").exit_code == 0

    shutil.rmtree("cloud/host-h3")
    do(service, "stop cache", "release old", "resize db --cpu 4", "set web --prefers h1")
    do(service, "request new --cpu 1 --memory 1G --prefers h2", "fence h3")
    real = on_the_hosts()
    assert real == [
        ("cache", "h1", "off"),
        ("db", "h2", "on"),
        ("new", "h2", "on"),
        ("web", "h1", "on"),
    ]

    assert service.stop() == 0
    Path("state.db").rename("damaged.db")
    shutil.copy("monday.db", "state.db")
    service.start()
    too_soon = vmplan("fence", "h3", "--wait", 90)
    assert (too_soon.exit_code, "would start web again" in too_soon.stderr) == (2, True)
    Path("running.csv").write_text(blocks(STEPS, "csv")[0][0])
    ((commands, _),) = blocks(STEPS, "sh")
    for line in commands.splitlines():
        if line == "vmplan actions":
            assert vmplan("actions").exit_code == 0
        else:
            Operator(None, service).type(line)
    until(lambda: not service.ask("actions") and service.where("old")[0] == "gone")

    power = {"running": "on", "off": "off"}
    vms = {vm["vm"]: vm for vm in service.ask("vms")}
    assert sorted((name, vm["host"], power[vm["state"]]) for name, vm in vms.items()) == real
    assert (on_the_hosts(), vms["db"]["resources"]["cpu"]) == (real, 4)
    do(service, "start cache")
    assert ("cache", "h1", "on") in on_the_hosts()
