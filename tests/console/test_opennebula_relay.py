import shutil
import stat
import subprocess

from tests.console.cloud import vmplan


def relay(folder, spool):
    return vmplan("opennebula", "relay", folder, "--spool", spool)


def place(folder, request):
    return subprocess.run([folder / "place"], input=request, capture_output=True, text=True)


def test_place_keeps_only_the_latest_request_and_plans_nothing(tmp_path):
    spool = tmp_path / "it's a $(spool)"
    assert relay(tmp_path / "vmplan", spool).exit_code == 0
    for request in "first", "second":
        done = place(tmp_path / "vmplan", request)
        assert (done.returncode, done.stdout, done.stderr) == (0, "<PLAN><ID>-1</ID></PLAN>\n", "")
    assert {file.name: file.read_text() for file in spool.iterdir()} == {"request": "second"}
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in (spool, spool / "request"))


def test_place_passes_each_message_on_once(tmp_path):
    relay(tmp_path / "vmplan", tmp_path / "spool")
    (tmp_path / "spool" / "messages").write_text("ERROR: 7 no room\n")
    assert [place(tmp_path / "vmplan", "x").stderr for _ in range(2)] == ["ERROR: 7 no room\n", ""]


def test_place_says_so_when_the_spool_is_gone(tmp_path):
    relay(tmp_path / "vmplan", tmp_path / "spool")
    shutil.rmtree(tmp_path / "spool")
    done = place(tmp_path / "vmplan", "x" * 200_000)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"ERROR: vmplan cannot write its request into {tmp_path / 'spool'}" in done.stderr


def test_another_schedulers_place_is_not_replaced(tmp_path):
    (tmp_path / "place").write_text("rank")
    result = relay(tmp_path, tmp_path / "spool")
    assert (result.exit_code, (tmp_path / "place").read_text()) == (2, "rank")


def test_a_spool_that_cannot_be_made_leaves_the_scheduler_alone(tmp_path):
    (tmp_path / "file").touch()
    result = relay(tmp_path / "vmplan", tmp_path / "file" / "spool")
    assert (result.exit_code, (tmp_path / "vmplan").exists()) == (1, False)
    assert "cannot be made" in result.output
