import pytest

from vmplan import Action, ActionFailed
from vmplan.drivers.libvirt.observation import Domain, Phase
from vmplan.drivers.libvirt.outcome import migration_outcome, outcome


def seen(words):
    if words in ("-", "lost"):
        return None if words == "-" else ConnectionError()
    phase = Phase[words.split()[0].upper()]
    return Domain(name="a", uuid="u", phase=phase, busy="busy" in words)


def verdict(judge, *arguments):
    try:
        return judge(*arguments)
    except ActionFailed:
        return "failed"
    except ConnectionError:
        return "unknown"


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("deploy", "absent absent running done done"),
        ("resume", "failed absent running done done"),
        ("poweroff", "failed done absent absent running"),
        ("terminate", "done absent absent absent running"),
    ],
)
def test_a_domains_state_says_what_became_of_an_action(operation, expected):
    states = "-", "off", "starting", "running", "stopping"
    action = Action(operation, "a", "h1")
    assert [verdict(outcome, action, seen(state)) for state in states] == expected.split()


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("running", "-", "absent"),
        ("running", "off", "absent"),
        ("running", "lost", "absent"),
        ("off", "-", "absent"),
        ("running busy", "-", "running"),
        ("moving busy", "running", "running"),
        ("lost", "moving", "running"),
        ("-", "running", "done"),
        ("-", "off", "done"),
        ("lost", "running", "done"),
        ("running", "running", "unknown"),
        ("moving", "lost", "unknown"),
        ("-", "lost", "unknown"),
        ("lost", "-", "unknown"),
        ("moving", "-", "failed"),
        ("-", "-", "failed"),
    ],
)
def test_both_hosts_say_what_became_of_a_migration(source, target, expected):
    action = Action.migrate("a", source="h1", host="h2")
    assert verdict(migration_outcome, action, seen(source), seen(target)) == expected
