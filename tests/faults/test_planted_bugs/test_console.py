"""Bugs in the console's commands, and in the copies of the state."""

from vmplan.cluster.host import HostBook
from vmplan.state import copying
from vmplan.state.persistence.follower import Follower


def test_running_a_destructive_command_however_late_is_caught(caught, monkeypatch, focus):
    focus(work="release")
    monkeypatch.setattr("vmplan.state.commands.queue.expires_at", lambda row: None)
    assert caught("release, runs late")


def test_a_set_that_is_answered_but_not_stored_is_caught(caught, monkeypatch, focus):
    focus(work="amend")
    monkeypatch.setattr("vmplan.state.commands.amendments.describe_anew", lambda *_: None)
    assert caught("acknowledged but lost: what was set")


def test_a_followed_copy_that_keeps_the_claims_of_ended_actions_is_caught(
    caught, monkeypatch, focus
):
    monkeypatch.setattr(Follower, "_unclaim", lambda *_: None)
    focus(poll_every=0)
    assert caught("the console's copy has gone astray")


def test_a_readers_copy_that_shares_the_hosts_accounts_is_caught(caught, monkeypatch):
    shared = copying._is_shared
    monkeypatch.setattr(copying, "_is_shared", lambda kind: kind is HostBook or shared(kind))
    assert caught("the readers' copy has changed")
