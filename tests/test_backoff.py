from vmplan.backoff import backoff


def test_the_wait_doubles_up_to_the_longest():
    assert [backoff(n, first=0.5, longest=3) for n in range(5)] == [0.5, 1, 2, 3, 3]


def test_a_long_outage_does_not_overflow():
    assert backoff(10**6, first=0.02, longest=1e12) == 1e12
