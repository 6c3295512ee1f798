import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.drivers.libvirt import daemons
from tests.drivers.libvirt.guests import Guests
from tests.service.process import Service
from vmplan.drivers.libvirt import open_driver


@pytest.fixture(scope="session")
def _daemons():
    from vmplan.drivers.libvirt.client import prepare_library

    prepare_library()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIBVIRT_AUTOSTART", "0")  # Or a client starts a daemon where we killed one.
        # A socket's path must be short, and the daemons' user must be able to reach it.
        with daemons.two_hosts(Path(tempfile.mkdtemp(prefix="vmplan", dir="/tmp"))) as both:
            yield both


@pytest.fixture
def hosts(_daemons, tmp_path):
    """Two empty hosts, and a folder of domains: a, b, c, broken, heavy and stalled."""
    for daemon in _daemons:
        daemon.clear()
    (tmp_path / "domains").mkdir()
    for name in "abc":
        (tmp_path / f"domains/{name}.xml").write_text(daemons.GUEST.format("", ""))
    (tmp_path / "domains/broken.xml").write_text(daemons.GUEST.format("", daemons.MISSING_DISK))
    ballast = _daemons[0].folder.parent / "ballast"
    (tmp_path / "domains/heavy.xml").write_text(daemons.HEAVY_GUEST.format(ballast))
    (tmp_path / "domains/stalled.xml").write_text(daemons.STALLED_GUEST)
    return _daemons


@pytest.fixture
def guests(hosts):
    with contextlib.closing(Guests(hosts)) as made:
        yield made


@pytest.fixture
def service(hosts, tmp_path):
    return lambda **more: Service(tmp_path, {"name": "libvirt", **daemons.settings(hosts, **more)})


@pytest.fixture
def driver(hosts, tmp_path):
    return lambda **more: open_driver(daemons.settings(hosts, **more), tmp_path)
