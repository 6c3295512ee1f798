import math
import re
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmplan import InputError, Outcome, values

HUGE = 10**5000
"""Too long for Python to print."""

REFUSED = {
    "x must be a string, not 7": lambda: values.name(7, "x"),
    "x must be a string, not ": lambda: values.name([HUGE], "x"),
    "x must not be empty": lambda: values.name(" ", "x"),
    "x is 256 characters long; the limit is 255": lambda: values.name("a" * 256, "x"),
    r"cannot be printed: 'a\x1b[2J'": lambda: values.name("a\x1b[2J", "x"),
    r"cannot be printed: '\udcff'": lambda: values.name("\udcff", "x"),
    "x must be a number, not True": lambda: values.number(True, "x"),
    "x must be a number, not '1'": lambda: values.number("1", "x"),
    "x must be a number, not NaN": lambda: values.number(math.nan, "x"),
    "x must be zero or more, not -0.5": lambda: values.number(-0.5, "x"),
    "x must be zero or more, not <": lambda: values.number(-HUGE, "x"),
    "x must be above zero, not 0": lambda: values.number(0, "x", positive=True),
    "x is too large": lambda: values.number(math.inf, "x"),
    "x is too large; the limit": lambda: values.integer(-HUGE, "x"),
    "x must be a whole number, not 1.0": lambda: values.integer(1.0, "x"),
    "x must be at least 1, not 0": lambda: values.integer(0, "x", least=1),
    "x must be one of done, failed": lambda: values.member(Outcome, "ok", "x"),
    "unknown, not <": lambda: values.member(Outcome, HUGE, "x"),
    "x must be a list, not 'ab'": lambda: values.listed("ab", "x"),
    "x must be a list, not {}": lambda: values.listed({}, "x"),
    "x must be a list, not None": lambda: values.listed(None, "x"),
    "x[1] must be of type str, not 2": lambda: values.list_of(["a", 2], str, "x"),
    "x must be a mapping, not []": lambda: values.mapping([], "x", values.number),
    "a key of x must be a string": lambda: values.mapping({1: 1}, "x", values.number),
    "x.cpu must be zero or more": lambda: values.mapping({"cpu": -1}, "x", values.number),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_value_is_refused_with_its_place_and_the_cause(message):
    with pytest.raises(InputError, match=re.escape(message)):
        REFUSED[message]()


def test_a_message_stays_short_whatever_the_value():
    with pytest.raises(InputError) as caught:
        values.number("9" * 10**6, "x")
    assert len(str(caught.value)) < 100


def test_other_kinds_of_number_become_ones_that_can_be_stored():
    given = [np.float32(0.5), Fraction(1, 2)]
    assert [(type(n := values.number(value, "x")), n) for value in given] == [(float, 0.5)] * 2
    assert type(values.integer(np.int64(3), "x")) is int


def test_a_word_is_taken_in_any_letter_case():
    assert values.member(Outcome, " DONE", "x") is Outcome.DONE


@pytest.mark.parametrize(
    ("text", "blanked"),
    [
        ("qemu+ssh://root:hunter2@h1/system", "qemu+ssh://***@h1/system"),
        ("https://root:hun@ter2@h1/a@b", "https://***@h1/a@b"),
        ("GET /vm?token=hunter2&id=3", "GET /vm?token=***&id=3"),
        ("""{"password": "hunter 2", "id": 3}""", """{"password": ***, "id": 3}"""),
        ("Authorization: Bearer hunter2 refused", "Authorization: *** refused"),
        ("X-Api-Key: hunter2", "X-Api-Key: ***"),
        ("AWS_SECRET_ACCESS_KEY=hunter2 aws", "AWS_SECRET_ACCESS_KEY=*** aws"),
        ("onevm --password hunter2 deploy", "onevm --password *** deploy"),
        ("the token has expired", "the token has expired"),
    ],
)
def test_credentials_are_blanked_and_the_rest_is_kept(text, blanked):
    assert values.remark(text) == blanked


def test_a_password_on_a_failed_command_line_is_blanked():
    error = subprocess.CalledProcessError(1, ["onevm", "--password", "hunter2", "deploy"])
    assert "['onevm', '--password', ***, 'deploy']" in values.fault(error)


@given(st.text(st.characters()), st.sampled_from([1, 1000]))
def test_any_remark_is_one_short_printable_line(text, repeats):
    line = values.remark(text * repeats)
    assert line.isprintable()
    assert len(line) <= values.MAX_REMARK
