"""Requests recorded from a real oned, with the plans that its own scheduler made of them."""

import base64
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.drivers.opennebula.plugin.plan_check import cpu_after, faults
from vmplan.console.main import cli

RECORDED = Path(__file__).parents[5] / "shared" / "opennebula"
REQUESTS = [
    path for path in sorted(RECORDED.glob("*/*request.xml")) if path.with_name("rank.conf").exists()
]


@pytest.mark.skipif(not REQUESTS, reason="the recordings of oned are not beside the repository")
@pytest.mark.parametrize("path", REQUESTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_plan_is_valid_and_places_as_many_vms_as_oneds(path):
    request, conf = path.read_bytes(), path.with_name("rank.conf")
    theirs = path.with_name(path.name.replace("request", "plan")).read_text()
    max_host = int("MAX_HOST = 1" in conf.read_text())
    arguments = ["opennebula", "place", "--config", str(conf)]
    result = CliRunner().invoke(cli, arguments, base64.b64encode(request))
    assert result.exit_code == 0, result.stderr
    assert faults(request, theirs, max_host=max_host) == []
    assert faults(request, result.stdout, max_host=max_host) == []
    assert result.stdout.count("<ACTION>") >= theirs.count("<ACTION>")


@pytest.mark.skipif(not REQUESTS, reason="the recordings of oned are not beside the repository")
def test_optimize_ends_as_balanced_as_one_drs_in_no_more_moves():
    request = (RECORDED / "18-optimize/request.xml").read_bytes()
    theirs = (RECORDED / "18-optimize/plan.xml").read_text()
    result = CliRunner().invoke(cli, ["opennebula", "optimize", "0"], base64.b64encode(request))
    assert result.exit_code == 0, result.stderr
    assert faults(request, result.stdout, plan_id=0) == []
    assert cpu_after(request, result.stdout) == cpu_after(request, theirs) == [2, 2, 2]
    assert result.stdout.count("<ACTION>") <= theirs.count("<ACTION>")
