from hypothesis import given
from hypothesis import strategies as st

from vmplan.cluster.snapshot_cache import SnapshotCache

STEPS = st.tuples(st.sampled_from(["set", "drop", "spoil", "lend"]), st.sampled_from("abcdef"))


@given(st.lists(STEPS, max_size=40))
def test_a_loan_equals_the_source_and_stays_as_it_is_until_the_next(steps):
    source = dict.fromkeys("abc", -1)
    cache = SnapshotCache(source)
    loan, expected = cache.lend(), dict(source)
    for number, (step, key) in enumerate([*steps, ("lend", "")]):
        if step == "lend":
            loan, expected = cache.lend(), dict(source)
        elif step == "spoil":
            loan[key] = expected[key] = None
            cache.overwritten.add(key)
        else:
            source[key] = number
            if step == "drop":
                del source[key]
            cache.touch(key)
        assert loan == expected
