"""Which devices a restart adds to a definition."""

import pytest

from tests.drivers.libvirt.guests import file_disk
from tests.drivers.libvirt.samples import domain
from vmplan.drivers.libvirt import hotplug

CD = "<disk device='cdrom'><source file='{}'/><target dev='hdc'/></disk>"
SLOT = "<address type='pci' slot='0x05'/></disk>"


def restart(defined, live):
    defined, live = domain(devices=defined).definition, domain(devices=live).definition
    return defined.with_devices(hotplug.extract(live.xml, live.devices - defined.devices))


@pytest.mark.parametrize(
    ("defined", "live", "expected"),
    [
        (file_disk("/a"), file_disk("/a") + file_disk("/b", "hdb"), ["/a", "/b"]),
        (file_disk("/a") + file_disk("/b", "hdb"), file_disk("/a"), ["/a", "/b"]),
        (file_disk("/old"), file_disk("/new"), ["/new"]),
        (CD.format(""), CD.format("/install.iso"), []),
    ],
)
def test_a_restart_has_the_disks_that_were_defined_and_those_in_use(defined, live, expected):
    assert [part.path for part in restart(defined, live).parts] == expected


def test_a_slot_that_the_definition_has_given_away_is_not_used_twice():
    disks = [file_disk(f"/{name}", name).replace("</disk>", SLOT) for name in ("vda", "vdb")]
    definition = restart(*disks)
    assert (len(definition.parts), definition.xml.count("0x05")) == (2, 1)
