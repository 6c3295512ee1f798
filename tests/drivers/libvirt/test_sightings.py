import pytest

from vmplan import VM, Action, ActionFailed
from vmplan.drivers.libvirt.census import Books, census
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase, migration_outcome, outcome


def seen(words, name="a", uuid="u"):
    if words in ("-", "lost"):
        return None if words == "-" else ConnectionError()
    phase = Phase[words.split()[0].upper()]
    return Domain(name=name, uuid=uuid, phase=phase, resources={"cpu": 1}, busy="busy" in words)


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


@pytest.mark.parametrize(
    ("h1", "h2", "home", "expected", "twins"),
    [
        ("off", "running", "h1", ["h2"], 0),
        ("off", "off", "h2", ["h2"], 0),
        ("running", "moving", "h2", ["h1"], 0),
        ("running", "running", "h2", ["h2"], 1),
        ("off", "off", "out of sight", [], 0),
        ("off", "off", None, [], 0),
        ("off", "running", None, ["h2"], 0),
    ],
)
def test_a_known_domain_on_two_hosts_is_counted_once_at_most(h1, h2, home, expected, twins):
    looks = {"h1": Look(0, {}, {"a": seen(h1)}), "h2": Look(0, {}, {"a": seen(h2)})}
    found = census(looks, Books(lambda name: VM(name, {"cpu": 1}), {"a": home} if home else {}))
    assert [host for host in looks if found.running[host] or found.off[host]] == expected
    assert len(found.twins) == twins


def test_domains_that_cannot_be_told_apart_or_named_are_reported():
    first = {"a": seen("running"), "x\ty": seen("off", name="x\ty")}
    looks = {"h1": Look(0, {}, first), "h2": Look(0, {}, {"a": seen("running", uuid="other")})}
    called_alike, unnamed = census(looks, Books({}.get, {})).unusable
    assert called_alike == "different domains are called a; only h1's counts"
    assert unnamed.startswith("a domain on h1 is not counted")
