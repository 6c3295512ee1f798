"""What is particular to format 2: its records, its events, and where each dump's work ends."""

import json

import pytest

from tests.stores.format_dumps import DUMPS, load
from vmplan import (
    VM,
    Action,
    Controller,
    EventsLost,
    Executor,
    InputError,
    Limits,
    Operation,
    Outcome,
    Plan,
)
from vmplan.state.persistence import rows, tables
from vmplan.stores import schema
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time

CONTROLLERS = ["busy", "lost", "tenants", "queued"]


class Driver(FakeDriver):
    """What the last owner had sent has succeeded since. Anything else succeeds at once."""

    def __init__(self, replica):
        super().__init__(operations=[*Operation, "snapshot"], can_abort=True)
        records = replica.state.ledger.records.values()
        self.inherited = {record.action.id for record in records if record.sends}
        self.probed = {}

    async def probe(self, action):
        self.probed[action.id] = action
        return Outcome.DONE if action.id in self.inherited else await super().probe(action)


class Successor:
    """The next owner of a dump. Its clock stands still where the last owner's stopped."""

    @classmethod
    async def of(cls, name, location):
        self = cls()
        self.location = load(DUMPS[f"format_2_{name}"], location)
        self.replica = await client_at(location).replica(whole=True)
        self.driver, self.now = Driver(self.replica), self.replica.owner.seen_at
        return self

    def open(self, kind=Controller, **settings):
        settings |= {"tick": None, "lease": 1000, "clock": lambda: self.now}
        return kind.open(self.location, self.driver, **settings)

    async def settle(self, owner):
        await owner.tick()
        await owner.idle()
        assert self.driver.inherited.isdisjoint(action.id for action in self.driver.sent)

    def sent(self):
        return sorted(f"{a.operation} {a.vm or a.host} ({a.cause})" for a in self.driver.sent)


def not_running(controller):
    return {each.vm.id: each.state for each in controller.find() if each.state != "running"}


def homes(controller, *vms):
    return [controller.vm_status(vm).host for vm in vms]


@pytest.mark.parametrize("name", CONTROLLERS)
async def test_every_record_is_read_whole_so_that_writing_it_again_loses_nothing(name, location):
    replica = (await Successor.of(name, location)).replica
    ledger, inventory = replica.state.ledger, replica.state.inventory
    keepers, history = ledger.dispatcher.keepers, replica.rows[tables.HISTORY]
    written = {
        tables.ACTIONS: [rows.open_action_row(keepers, r) for r in ledger.records.values()],
        tables.HISTORY: [rows.history_row(row[0], rows.history_record(row)) for row in history],
        tables.PLANS: map(rows.plan_row, ledger.plans.records.values()),
        tables.HOSTS: map(rows.host_row, inventory.hosts.values()),
        tables.RETIRED_HOSTS: inventory.retired.items(),
        tables.VMS: map(rows.vm_row, inventory.vms.values()),
        tables.VM_DATA: filter(None, map(rows.vm_data_row, inventory.vms.values())),
        tables.APPLICATIONS: map(rows.application_row, replica.state.tenants.applications.values()),
    }

    def cells(table, row):
        width = len(schema.columns(2, table.name))
        return [json.loads(c) if str(c).startswith(("{", "[")) else c for c in row[:width]]

    for table, again in written.items():
        expected = [cells(table, row) for row in replica.rows[table]]
        assert [cells(table, row) for row in sorted(again)] == expected


@pytest.mark.parametrize("name", ["busy", "tenants", "queued"])
async def test_a_replay_from_the_first_event_leads_to_the_present(name, location):
    successor = await Successor.of(name, location)
    async with successor.open() as c:
        await successor.settle(c)
        present, stream = await c.checkpoint(), c.events(after=0)
        events = [await anext(stream) for _ in range(present.seq)]
    assert [event.seq for event in events] == list(range(1, present.seq + 1))
    assert present.seq > successor.replica.rows[tables.EVENTS][-1][0]
    assert present.origin == tables.setting(successor.replica.rows, "events")[0]
    vms = {e.vm: (e.state, e.host) for e in events if e.kind == "vm"}
    hosts = {e.host: e.state for e in events if e.kind == "host"}
    assert {vm: last for vm, last in vms.items() if last[0] != "gone"} == {
        status.vm.id: (status.state, status.host) for status in present.vms
    }
    assert {host: last for host, last in hosts.items() if last != "decommissioned"} == {
        usage.host.id: usage.state for usage in present.hosts
    }


async def test_a_replay_starts_after_the_events_that_were_trimmed(location):
    successor = await Successor.of("lost", location)
    _, trimmed = tables.setting(successor.replica.rows, "events")
    async with successor.open() as c:
        with pytest.raises(EventsLost):
            c.events(after=trimmed - 1)
        assert (await anext(c.events(after=trimmed))).seq == trimmed + 1


async def test_actions_in_flight_end_with_their_data_and_allocations_and_timers_fire(location):
    successor = await Successor.of("busy", location)
    assert successor.replica.state.alerts == {"storage": "the pool is nearly full"}
    async with successor.open() as c:
        await successor.settle(c)
        probed = {action.vm or action.image: action for action in successor.driver.probed.values()}
        assert (probed["saved"].data, probed["alpine"].host) == ({"name": "monday"}, "h2")
        assert probed["arriving"].allocation == {"gpu": (0,)}
        assert c.vm("bound").data == {"template": [1, None]}
        assert c.facts("known").data == {"xml": "<domain name='it''s 雲'/>"}
        assert [c.vm(vm).resources["cpu"] for vm in ("grown", "growing")] == [2, 3]
        assert homes(c, "mover", "arriving", "mended") == ["h2", "g2", "h2"]
        assert (c.vm("brief"), c.decommissioned()) == (None, {"retired"})
        assert "known" in [blocker.vm for blocker in c.drain_status("g2").blockers]
        stay = {"ill": "paused", "stopped": "off"}
        assert not_running(c) == stay | {"late": "waiting", "refused": "waiting"}
        assert (c.host("broken").state, successor.sent()) == ("draining", [])

        successor.now += 3000
        await successor.settle(c)
        assert (not_running(c), c.vm("late"), c.host("broken").state) == (stay, None, "active")
        assert successor.sent() == ["deploy refused (request)"]


async def test_a_failover_goes_on_and_starts_no_vm_that_may_run_elsewhere(location):
    successor = await Successor.of("lost", location)
    async with successor.open(fence_after=30) as c:
        await successor.settle(c)
        assert successor.sent() == ["deploy on-hanging (restart)"]
        assert [usage.host.id for usage in c.hosts() if usage.fenced] == ["fenced", "hanging"]
        assert homes(c, "on-fenced", "on-jammed", "twice") == ["h2", "jammed", "h1"]
        assert not_running(c) == {"missing": "parked"}
        assert c.status().alerts.keys() == {"fencing", "VMs on h2", "VMs on h3"}

        # An inventory that began before a VM was seen to be gone does not bring it back.
        stale = {"h2": [VM("v0", {"cpu": 0.01}), VM("v256", {"cpu": 0.01})]}
        await c.sync([usage.host for usage in c.hosts()], running=stale, age=100)
        assert (c.vm("v0"), c.vm("v256")) == (None, None)


async def test_reservations_keep_their_room_and_gangs_start_whole(location):
    successor = await Successor.of("tenants", location)
    async with successor.open() as c:
        assert {each.limit for each in c.status().reservations} == {"queue small", "queue tight"}
        assert c.application("hopeless").state == "failed"
        assert c.application("idle").placeholders["held"] == 2
        await c.request([VM(f"{name}.new", {"cpu": 1}, application=name) for name in "ab"])
        await successor.settle(c)
        assert (successor.sent(), c.vm("leaving.0")) == ([], None)

        await c.release(["a.1", "b.1", "b.2", "filler"])
        await c.undrain("doomed")
        await successor.settle(c)
        assert not_running(c) == {"a.new": "waiting", "b.new": "waiting"}
        assert [line for line in successor.sent() if line.startswith("deploy")] == [
            "deploy big (request)",
            "deploy crowd.0 (request)",
            "deploy crowd.1 (request)",
            "deploy large.0 (request)",
            "deploy split.0 (restart)",
            "deploy split.1 (restart)",
        ]


async def test_every_queued_command_runs_but_the_withdrawn_one(location):
    successor = await Successor.of("queued", location)
    async with successor.open(limits=Limits(manual=["default", "west"])) as c:
        await successor.settle(c)
        assert successor.sent() == [
            "deploy job.0 (request)",
            "migrate c (submit)",
            "migrate g (move)",
            "poweroff e (stop)",
            "prefetch h2 (announce)",
            "reboot f (reboot)",
            "reboot k (submit)",
            "resize h (resize)",
            "resume b (start)",
            "snapshot j (perform)",
            "terminate d (release)",
        ]
        assert not_running(c) == {"a": "off", "e": "off"}
        assert homes(c, "found", "k", "w") == ["h2", "h1", "w1"]
        assert (c.vm("i").priority, c.vm("job.0").data) == (5, {"x": 1})
        assert [usage.host.id for usage in c.hosts() if usage.reason] == ["h3", "h5"]
        assert (c.decommissioned(), len(c.host("h8").host.cells)) == ({"h6"}, 2)
    commands = (await client_at(location).snapshot(whole=True)).rows[tables.COMMANDS]
    succeeded = [json.loads(answer)["ok"] for *_, answer in commands]
    assert succeeded == [False, *[True] * (len(successor.replica.commands) - 1)]


async def test_a_backup_starts_paused_uses_no_id_again_and_probes_before_it_sends(location):
    successor = await Successor.of("restored", location)
    driver, before = successor.driver, successor.replica
    async with successor.open(Executor) as executor:
        await executor.tick()
        assert (executor.status().paused, driver.sent) == (True, [])
        await executor.resume()
        await successor.settle(executor)
        assert successor.sent() == ["deploy later (submit)", "deploy unsent (submit)"]
        assert driver.probed.keys() == before.state.ledger.records.keys()
        (new,) = (await executor.submit(Plan([Action.deploy("new", host="h1")]))).accepted
        assert new.id >= before.state.ledger.next_id + 1_000_000


async def test_the_source_of_a_copy_stays_retired(location):
    successor = await Successor.of("retired", location)
    with pytest.raises(InputError, match=r"it was copied to /var/lib/vmplan/copy\.db"):
        async with successor.open(Executor):
            pass
