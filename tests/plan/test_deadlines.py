import pytest

from vmplan.plan.deadlines import Deadlines


def test_keys_fall_due_once_at_the_time_last_set_and_earliest_first():
    deadlines = Deadlines()
    for key, time in ("later", 1), ("cleared", 2), ("b", 4), ("sooner", 9), ("b", 3), ("b", 4):
        deadlines.set(key, time)
    deadlines.set("later", 8)
    deadlines.set("sooner", 1)
    deadlines.clear("cleared")
    assert [list(deadlines.due(now)) for now in (0, 4, 4, 9)] == [
        [],
        ["sooner", "b"],
        [],
        ["later"],
    ]


@pytest.mark.rule(12)
def test_deadlines_that_were_moved_or_cleared_take_no_memory():
    deadlines = Deadlines()
    for key in range(1, 10_000):
        deadlines.set(0, key)
        deadlines.set(key, key)
        deadlines.clear(key)
    assert len(deadlines._heap) < 100
    assert list(deadlines.due(10_000)) == [0]
