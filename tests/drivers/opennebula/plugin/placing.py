"""Run `place` on a request, and hold every plan against the independent check."""

import attrs

from tests.drivers.opennebula.plugin.plan_check import faults
from tests.drivers.opennebula.sample_requests import request
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import read_request
from vmplan.drivers.opennebula.plugin.place import place
from vmplan.drivers.opennebula.plugin.plan_xml import plan_xml

UNLIMITED = RankConf(max_host=0)


class Placed:
    def __init__(self, hosts, vms, conf=None, **pools):
        conf = attrs.evolve(UNLIMITED, **conf or {})
        self.request = request(hosts, vms, **pools)
        self.decisions, messages = place(read_request(self.request), conf)
        self.plan = plan_xml(self.decisions)
        rules = {"max_host": conf.max_host, "different_vnets": conf.different_vnets}
        assert faults(self.request, self.plan, **rules) == []
        self.hosts = {d.vm: d.host for d in self.decisions}
        self.datastores = {d.vm: d.datastore for d in self.decisions}
        self.networks = {d.vm: d.networks for d in self.decisions}
        self.errors = {m.vm: m.text for m in messages if m.level == "ERROR"}
        self.warnings = [str(m) for m in messages if m.level == "WARN"]
        assert not self.errors.keys() & self.hosts.keys()
