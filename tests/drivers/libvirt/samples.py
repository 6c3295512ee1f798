"""Domains and looks as the driver would have them, made without libvirt."""

from vmplan.drivers.libvirt.definitions import complete
from vmplan.drivers.libvirt.settings import HostSettings, Settings
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase

HOSTS = "h1", "h2", "h3"


def domain(name="a", phase="running", body="", *, devices="", owner=None, **more):
    """Two domains with one `owner` have one UUID."""
    definition = complete(f"<domain>{body}<devices>{devices}</devices></domain>", owner or name)
    fields = {"definition": definition, "resources": {"cpu": 1}}
    fields["live_parts"] = () if phase == "off" else definition.parts
    fields["backing"] = {} if phase == "off" else definition.links
    return Domain(name=name, uuid=definition.uuid, phase=Phase[phase.upper()], **fields | more)


def look(*domains, pools=(), volumes=None):
    return Look(0, {"cpu": 8}, {each.name: each for each in domains}, tuple(pools), volumes or {})


def settings(**more):
    hosts = [HostSettings(id=h, uri=f"test:///{h}", shared=more.pop(h, [])) for h in HOSTS]
    return Settings(hosts=hosts, **more)
