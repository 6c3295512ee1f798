"""Domains and looks as the driver would have them, made without libvirt."""

from vmplan.drivers.libvirt.definitions import complete
from vmplan.drivers.libvirt.observation import Domain, HostInfo, Phase
from vmplan.drivers.libvirt.settings import HostSettings, LibvirtSettings

HOSTS = "h1", "h2", "h3"


def domain(name="a", phase="running", body="", *, devices="", owner=None, **more):
    """Two domains with one `owner` have one UUID."""
    definition = complete(f"<domain>{body}<devices>{devices}</devices></domain>", owner or name)
    fields = {"definition": definition, "resources": {"cpu": 1}}
    fields["live_parts"] = () if phase == "off" else definition.parts
    fields["backing"] = {} if phase == "off" else definition.backing
    return Domain(name=name, uuid=definition.uuid, phase=Phase[phase.upper()], **fields | more)


def host_info(*domains, pools=(), volumes=None):
    return HostInfo(
        0, {"cpu": 8}, {each.name: each for each in domains}, tuple(pools), volumes or {}
    )


def settings(**more):
    hosts = [HostSettings(id=h, uri=f"test:///{h}", shared=more.pop(h, [])) for h in HOSTS]
    return LibvirtSettings(hosts=hosts, **more)
