"""Bugs in prefetching."""

from tests.faults.fleet import Fleet
from tests.faults.injector import Fault
from vmplan import Outcome
from vmplan.cluster.images import Images
from vmplan.cluster.inventory import Inventory
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Caps
from vmplan.plan.states import APPLYING
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import ACTIONS


def test_keeping_queued_prefetches_only_in_memory_is_caught(caught, after, focus, able):
    def leave_out(mirror, changes):
        put = changes.put.get(ACTIONS, [])
        put[:] = [row for row in put if not ("prefetch" in row and "ready" in row)]

    after(Mirror, "flush", leave_out)
    focus(work="announce", poll_every=0)
    assert caught("acknowledged but lost: #.* prefetch")


def test_starting_a_download_again_after_a_restart_is_caught(caught, after, focus, able):
    def requeue(ledger, _, records, now):
        for record in records:
            if record.state is APPLYING and record.action.image:
                ledger.probed(record, Outcome.ABSENT, now)

    after(Ledger, "load", requeue)
    focus(Fault.CRASH, work="announce", poll_every=0)
    assert caught("prefetch .* it is sent again, although it took effect")


def test_one_download_too_many_for_its_pool_is_caught(caught, after, focus, able):
    def widen(caps, cap, *_):
        if cap.pool and cap.name.startswith("h"):
            cap.limit = 3

    after(Caps, "use", widen)
    focus(work="announce", poll_every=0)
    assert caught("over the cap of . on prefetch on host")


def test_evicting_an_image_that_is_in_use_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Inventory, "_use_image", lambda *_: None)
    focus(work="announce", poll_every=0)
    assert caught("it evicts .*, which .* uses")


def test_evicting_nothing_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Images, "to_delete", lambda *_: ())
    focus(work="announce", poll_every=0)
    assert caught("over its max_images")


def test_dropping_an_announced_prefetch_of_a_lost_host_is_caught(caught, after, focus, able):
    def drop(ledger, _, host, unreachable):
        for key in sorted(ledger.held):
            ledger.cancel(key, ledger.records[key].changed_at, "its host is away")

    after(Ledger, "set_unreachable", drop)
    focus(Fault.HOST_CUT_OFF, Fault.JOB_SLOW, work="announce")
    assert caught("was announced, and is dropped")


def test_a_vm_that_failed_downloads_strand_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Images, "_count_failure", lambda *_: None)
    monkeypatch.setattr(Fleet, "_fails", lambda fleet, action: action.image is not None)
    focus(poll_every=0)
    assert caught("planned again and again")


def test_fetching_without_end_is_caught(caught, monkeypatch, focus, able):
    monkeypatch.setattr(Images, "arrived", lambda *_: None)
    focus(poll_every=0)
    assert caught("prefetch .* planned again and again")
