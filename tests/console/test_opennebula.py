import base64
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from tests.drivers.opennebula.sample_requests import auto, host, network, request, vm
from tests.test_docs import blocks, page
from vmplan import Action, Plan
from vmplan.console.main import cli
from vmplan.formats.plan_file import read_plan

REQUEST = base64.b64encode(
    request([host(3)], [vm(1, NIC=auto()), vm(2)], networks=[network(5)]).encode()
)
ONE_ACTION = """<?xml version="1.0" encoding="UTF-8"?>
<PLAN>
  <ID>-1</ID>
  <ACTION>
    <VM_ID>1</VM_ID>
    <OPERATION>deploy</OPERATION>
    <HOST_ID>3</HOST_ID>
    <DS_ID>100</DS_ID>
    <NIC>
      <NIC_ID>0</NIC_ID>
      <NETWORK_ID>5</NETWORK_ID>
    </NIC>
  </ACTION>
</PLAN>
"""


@pytest.fixture(autouse=True)
def one_location(tmp_path, monkeypatch):
    monkeypatch.setenv("ONE_LOCATION", str(tmp_path))
    (tmp_path / "etc/schedulers").mkdir(parents=True)


def run(*arguments, stdin=REQUEST):
    return CliRunner().invoke(cli, ["opennebula", *map(str, arguments)], stdin)


def test_place_writes_the_plan_on_stdout_and_reasons_on_stderr(tmp_path):
    result = run("place")
    assert (result.exit_code, result.stdout) == (0, ONE_ACTION)
    assert result.stderr == (
        "ERROR: 2 Cannot dispatch VM: MAX_HOST allows a host 1 in each round (host 3)\n"
    )
    (tmp_path / "plan.xml").write_text(result.stdout)
    assert read_plan(tmp_path / "plan.xml") == Plan([Action.deploy("1", host="3")])


def test_place_reads_opennebulas_rank_conf_and_max_host_overrides_it(tmp_path):
    (tmp_path / "etc/schedulers/rank.conf").write_text("MAX_HOST = 2\nMAX_VM = 9\n")
    result = run("place")
    assert result.stdout.count("<ACTION>") == 2
    assert result.stderr.startswith("WARN: In ")
    assert run("place", "--max-host", 1).stdout == ONE_ACTION


def test_what_a_vms_owner_typed_cannot_pass_for_another_vms_message():
    text = request([host(0)], [vm(1, user={"USER_PRIORITY": "x\nERROR: 2 y"})])
    (line,) = run("place", stdin=text).stderr.splitlines()
    assert line.startswith("WARN: 1 ")


def test_a_bad_request_gives_no_plan():
    result = run("place", stdin=REQUEST[:800])
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: stdin: byte ")


def test_the_installed_script_answers_from_any_directory(tmp_path):
    conf = tmp_path / "it's $(a) rank.conf"
    conf.write_text("MAX_HOST = 1")
    assert run("install").exit_code == 0
    assert "`-p vmplan`" in run("install", "--config", conf, "--max-host", 0).stdout
    (tmp_path / "vmplan.py").write_text("raise SystemExit('the wrong vmplan')")
    script = tmp_path / "var/remotes/scheduler/vmplan/place"
    done = subprocess.run([script], input=REQUEST, capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stderr, done.stdout.count(b"<ACTION>")) == (0, b"", 2)


def test_install_leaves_another_driver_alone(tmp_path):
    (tmp_path / "place").write_text("rank")
    result = run("install", tmp_path)
    assert (result.exit_code, (tmp_path / "place").read_text()) == (2, "rank")
    assert "belongs to another driver" in result.stderr


def test_install_says_why_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    result = run("install", tmp_path / "file/vmplan")
    assert result.exit_code == 1
    assert "cannot be written: Not a directory" in result.stderr


def test_the_manuals_examples_work(tmp_path):
    ((command, _),) = blocks(page("opennebula.md"), "sh")
    assert run(*shlex.split(command)[2:]).exit_code == 0
    assert "--max-host 0" in (tmp_path / "var/remotes/scheduler/vmplan/place").read_text()
    ((plan, _),) = blocks(page("opennebula.md"), "xml")
    (tmp_path / "plan.xml").write_text(plan)
    assert read_plan(tmp_path / "plan.xml") == Plan([Action.deploy("42", host="3")])


def test_the_installed_optimize_takes_the_cluster_from_oned(tmp_path):
    assert run("install", tmp_path).exit_code == 0
    hosts, vms = [host(0, used=2, vms=[1, 2]), host(3)], [vm(1, on=0), vm(2, on=0)]
    text = request(hosts, vms, drs={"CPU_WEIGHT": 1})
    done = subprocess.run([tmp_path / "optimize", "0"], input=text, capture_output=True, text=True)
    assert done.stderr == "INFO: 1 Moves from host 0 to host 3: evens the load\n"
    assert (done.returncode, done.stdout.count("migrate")) == (0, 1)
    assert "<PLAN>\n  <ID>0</ID>" in done.stdout
