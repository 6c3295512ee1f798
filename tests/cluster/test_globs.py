import fnmatch
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmplan.cluster.rules.globs import MAX_PATTERN, escape, glob, wildcard
from vmplan.errors import InputError


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("web", ["web"], ["Web", "web1", "aweb", "web\n", ""]),
        ("web.*", ["web.", "web.0", "web.a.b"], ["webx0", "web.a/b"]),
        ("*", ["", "a", "\n"], ["/", "a/b"]),
        ("a**b", ["ab", "axxb"], ["a/b"]),
        ("*/*", ["a/b", "/"], ["a", "a/b/c"]),
        ("a?c", ["abc", "aéc"], ["ac", "a/c", "abbc"]),
        ("*ab*ab", ["abab", "aabxabab"], ["ab", "aba"]),
        ("[a-cx]", ["a", "b", "x"], ["d", "-", "B"]),
        ("[^a]", ["b", "/", "^"], ["a", ""]),
        ("[!a]", ["!", "a"], ["b"]),
        (r"[\]\-\\]", ["]", "-", "\\"], ["a"]),
        ("[[&&~~]", ["[", "&", "~"], ["a"]),
        (r"a\*\b]", ["a*b]"], ["axb]"]),
        ("(a|b)+*$", ["(a|b)+$"], ["a"]),
    ],
)
def test_a_glob_matches_whole_names_as_go_does(pattern, yes, no):
    assert [name for name in yes + no if glob(pattern).matches(name)] == yes


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("web[", "the [ at position 4 is never closed"),
        ("[a][^b-", "the [ at position 4 is never closed"),
        (r"[a\]", "the [ at position 1 is never closed"),
        ("a\\", "the \\ at position 2 has nothing to escape"),
        ("[]a]", r"expected a character at position 2; for a ] write \]"),
        ("[^]", r"expected a character at position 3; for a ] write \]"),
        ("[a-]", r"expected a character at position 4; for a ] write \]"),
        ("[-a]", r"expected a character at position 2; for a - write \-"),
        ("[az-a]", "the range at position 3 runs backwards"),
    ],
)
def test_a_malformed_glob_is_refused_with_its_position(pattern, cause):
    with pytest.raises(InputError) as refusal:
        glob(pattern)
    assert str(refusal.value) == f"{pattern!r} is not a valid pattern: {cause}"


@pytest.mark.parametrize("read", [glob, wildcard])
def test_the_length_of_a_pattern_is_limited(read):
    read("?" * MAX_PATTERN)
    with pytest.raises(InputError, match="1021 characters long; the limit is 1020"):
        read("?" * (MAX_PATTERN + 1))


@pytest.mark.parametrize("read", [glob, wildcard])
def test_the_width_of_a_range_is_limited(read):
    read("[\u0400-\u07ff]")
    with pytest.raises(InputError, match="range at position 2 is too wide; the limit is 1024"):
        read("[\u0400-\u0800]")


@pytest.mark.parametrize(
    ("pattern", "prefix", "literal"),
    [
        ("web", "web", True),
        (r"a\*b", "a*b", True),
        ("web.*", "web.", False),
        (r"\[a?b[0-9]c\?", "[a", False),
    ],
)
def test_a_glob_knows_the_text_before_its_wildcards(pattern, prefix, literal):
    read = glob(pattern)
    assert (read.prefix, read.literal) == (prefix, literal)


@pytest.mark.parametrize("read", [lambda text: glob(text).matches, wildcard])
def test_many_stars_do_not_make_a_match_endless(read):
    matches = read("*a" * 100 + "*b")
    assert not matches("a" * 255)
    assert matches("a" * 254 + "b")


@given(st.text("ab*?[]\\^-/") | st.text())
def test_an_escaped_name_is_a_literal_for_that_name(name):
    read = glob(escape(name))
    assert (read.literal, read.prefix, read.matches(name)) == (True, name, True)


PIECES = {"a": "a", "b": "b", "/": "/", "?": "ab*", "[a-b]": "ab", "[^a/]": "b*", r"\*": "*"}


def naive(pieces, name):
    if not pieces:
        return not name
    if pieces[0] == "*":
        reach = len(name.partition("/")[0])
        return any(naive(pieces[1:], name[i:]) for i in range(reach + 1))
    return bool(name) and name[0] in PIECES[pieces[0]] and naive(pieces[1:], name[1:])


@given(
    st.lists(st.sampled_from(["*", "*", "*", *PIECES]), max_size=6),
    st.lists(st.text("ab/*", max_size=6), min_size=10),
)
def test_a_glob_agrees_with_a_matcher_that_tries_everything(pieces, names):
    read = glob("".join(pieces))
    for name in names:
        assert read.matches(name) == naive(pieces, name)
        if read.matches(name):
            assert name.startswith(read.prefix)


@given(st.text("ab*?[]\\^-/") | st.text())
def test_any_text_is_a_glob_or_is_refused_with_a_position(text):
    try:
        outcome = glob(text).matches("ab")
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, bool) or re.search(r"at position \d", outcome)


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("a*?", ["a/b/", "ab"], ["a"]),
        ("[!a][^a]", ["bb"], ["ab", "ba"]),
        ("[]a-]", ["]", "a", "-"], ["b"]),
        ("r[[:digit:]x]", ["r1", "rx"], ["rd"]),
        ("web[*", ["web[", "web[1"], ["web"]),
        (r"a\*", ["a*"], ["ab"]),
        ("a\\", [], ["a", "a\\"]),
        ("[z-a]", [], ["a", "m", "z"]),
        ("[[:colour:]]", [], ["c", "c]"]),
    ],
)
def test_a_wildcard_matches_as_c_does(pattern, yes, no):
    assert [name for name in yes + no if wildcard(pattern)(name)] == yes


@given(st.text("ab*?[]!/", max_size=7), st.lists(st.text("ab[]!/", max_size=4), min_size=10))
def test_a_wildcard_agrees_with_pythons_where_the_syntax_is_the_same(pattern, names):
    assert list(map(wildcard(pattern), names)) == [fnmatch.fnmatchcase(n, pattern) for n in names]
