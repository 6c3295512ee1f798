"""Bugs in `sync` and `observe`."""

from tests.faults.injector import Fault
from vmplan import Controller
from vmplan.cluster.host import HostBook
from vmplan.cluster.host_registry import HostRegistry
from vmplan.state.state import State
from vmplan.state.sync import vms as sync_vms
from vmplan.state.sync.report import InventoryReport
from vmplan.state.sync.vms import VMSync
from vmplan.state.sync.watermarks import Watermarks


def test_an_inventory_that_undoes_a_fence_is_caught(caught, after, focus):
    def forget_when(state, *_):
        for host in state.inventory.fenced:
            state.inventory.set_status(host, fenced_at=None)

    after(State, "clear_fenced", forget_when)
    focus(Fault.HOST_LOST, Fault.INVENTORY_LATE, work="sync", poll_every=0)
    assert caught("the books undo something.* but was absent")


def test_an_inventory_that_undoes_a_decommission_is_caught(caught, after, focus):
    after(HostRegistry, "remove_host", lambda registry, *_: registry.retired.clear())
    focus(Fault.INVENTORY_LATE, work="retire")
    assert caught("acknowledged but lost: decommission")


def test_an_inventory_that_undoes_an_occupy_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(HostRegistry, "_keep_occupied", lambda registry, book, host, as_of: host)
    focus(Fault.INVENTORY_LATE, work="occupy")
    assert caught("acknowledged but lost: occupy")


def test_an_inventory_that_undoes_an_action_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(VMSync, "_untouched", lambda self, vm: not self._state.chain(vm))
    focus(Fault.INVENTORY_LATE, work="request release")
    assert caught("the books undo something|acknowledged but lost: the re")


def test_an_inventory_that_undoes_a_newer_one_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(Watermarks, "supersedes", lambda *_: False)
    focus(Fault.INVENTORY_LATE, Fault.GUEST_VANISHES, Fault.HOST_SILENT, work="sync")
    assert caught("the books undo something|acknowledged but lost: which hosts answered")


def test_forgetting_what_an_inventory_leaves_out_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(
        InventoryReport, "lists_all", lambda look, listed, host: host in look.running
    )
    focus(Fault.OFF_LEFT_OUT, Fault.GUEST_SWITCHED)
    assert caught("is absent on h., but was off")


def test_passing_over_an_inventorys_news_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(VMSync, "_handle_missing", lambda _: None)
    focus(Fault.GUEST_VANISHES)
    assert caught("an inventory's news is not taken in")


def test_one_orphan_that_voids_an_inventory_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(sync_vms, "accept_valid", lambda items, take, _: take(items) or {})
    focus(Fault.ORPHAN)
    assert caught("unexpected (NotFound|Conflict).*application")


def test_strays_that_take_no_room_are_caught(caught, after, focus):
    after(HostBook, "describe", lambda book, *_: setattr(book, "usable", book.capacity))
    focus(Fault.UNMANAGED, Fault.ORPHAN)
    assert caught("is over capacity.* as the controller has been told")


def test_a_second_copy_without_an_alert_is_caught(caught, monkeypatch, focus):
    def quietly(self, copies):
        for seen in copies:
            self._add_stray(seen, "a second copy", alerts=False)

    monkeypatch.setattr(VMSync, "_add_extra_copies", quietly)
    focus(Fault.GUEST_COPIED)
    assert caught("was shown on two hosts, and sync does not say so")


def test_moving_a_vm_whose_second_copy_runs_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(HostRegistry, "twin_of", lambda *_, **__: "")
    focus(Fault.GUEST_COPIED, work="maintain plan")
    assert caught("a second copy is known to run")


def test_forgetting_a_vms_data_while_a_host_is_silent_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(VMSync, "_possible_hosts", lambda *_: [])
    focus(Fault.GUEST_MOVES, Fault.HOSTS_LEFT_OUT, work="sync", poll_every=0)
    assert caught("is forgotten with its data")


def test_booking_a_paused_guest_as_running_is_caught(caught, monkeypatch, focus):
    monkeypatch.setattr(VMSync, "_state_of", lambda _, seen: (seen.state, ""))
    focus(Fault.GUEST_PAUSES)
    assert caught("is paused, but stored as running")


def test_an_observation_that_is_answered_but_not_booked_is_caught(caught, monkeypatch, focus):
    async def ignore(*_, **__):
        return True

    monkeypatch.setattr(Controller, "observe", ignore)
    focus(Fault.GUEST_SWITCHED, work="observe", poll_every=0)
    assert caught("an observation's news is not taken in")


def test_booking_a_crash_as_a_shutdown_is_caught(caught, monkeypatch, focus):
    sync = Controller.sync
    monkeypatch.setattr(Controller, "sync", lambda *args, crashed=None, **more: sync(*args, **more))
    focus(Fault.GUEST_CRASHES)
    assert caught("has crashed, and is stored as shut down")
