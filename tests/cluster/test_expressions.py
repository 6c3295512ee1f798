import itertools
import operator
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmplan.cluster.rules import grammar
from vmplan.cluster.rules.expressions import MAX_SCORE, Attribute, rank, requirement
from vmplan.errors import InputError

RECORDED = Path(__file__).parents[3] / "shared" / "opennebula"


def lists(rows):
    return Attribute.of_lists(lambda member: np.array([member in row for row in rows]), len(rows))


HOSTS = {
    "NAME": Attribute.of_texts(["web-a", "web-b/1", "db", "DB"]),
    "KIND": Attribute.of_texts(["kvm", "lxc", "", None]),
    "TEMP": Attribute.of_texts(["40.9", "-3.5", "10G", "hot"]),
    "CPU": Attribute.of_numbers([800, 0, 0.29 * 100, np.nan]),
    "CURRENT_VMS": lists([["7", "web.0"], ["70"], [], []]),
    "CLUSTERS/ID": lists([["0"], ["0", "100"], ["100"], []]),
}


def passing(text, unknown=()):
    return np.flatnonzero(requirement(text).test(HOSTS.get, 4, unknown)).tolist()


def scores(text):
    return rank(text).score(HOSTS.get, 4).tolist()


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        (" ", [0, 1, 2, 3]),
        ('KIND = "kvm"', [0]),
        ("kind=kvm", [0]),
        ("KIND = 'kvm'", [0]),
        ("NAME = db", [2]),
        ('NAME = "web"', []),
        ('NAME = "web-*"', [0, 1]),
        ('NAME != "web-*"', [2, 3]),
        ('NAME @> "[!w]?"', [2, 3]),
        ('KIND = "*"', [0, 1, 2]),
        ('KIND = ""', []),
        ('KIND != ""', []),
        ("KIND ! = kvm", [1, 2]),
        ("!(KIND = kvm)", [1, 2, 3]),
        ("NONE != 1 | NONE != x | NONE < 1", []),
        ("!(PIN_POLICY = PINNED)", [0, 1, 2, 3]),
        ("CPU > 0\r\n&\tCPU < 800", [2]),
        ("CPU >= 800 | CPU <= 0", [0, 1]),
        ("CPU != 0", [0, 2]),
        ("CPU = 29", [2]),
        ('CPU = "8?0"', [0]),
        ("CPU < " + "9" * 5000, [0, 1, 2]),
        ("TEMP > 40", []),
        ("TEMP > 40.0", [0]),
        ("TEMP = -3", [1]),
        ("TEMP = -3.5", [1]),
        ("TEMP @ > 10", [2]),
        ("TEMP != 10", [0, 1]),
        ("CURRENT_VMS = 7", [0]),
        ('CURRENT_VMS @> "web.0"', [0]),
        ("CURRENT_VMS != 7", [1, 2, 3]),
        ("CURRENT_VMS > 0", []),
        ('("CLUSTERS/ID" @> 0)', [0, 1]),
        ("NAME = db | KIND = kvm & CPU = 800", [0]),
        ("NAME = db | (KIND = kvm & CPU = 800)", [0, 2]),
        ("KIND = kvm & CPU = 800 | NAME = db", [0, 2]),
        ("!KIND = kvm & CPU = 0", [1]),
        ("CPU > 0 & !KIND = kvm | NAME = DB", [2, 3]),
        ("!!KIND = kvm", [0]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_requirement_means_what_it_means_in_opennebula(text, hosts):
    assert passing(text) == hosts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [0, 0, 0, 0]),
        ("cpu", [800, 0, 29, 0]),
        ("- TEMP", [-40, 3, -10, 0]),
        ("TEMP * 10", [409, -35, 100, 0]),
        ("NONE + NAME + CURRENT_VMS + 1", [1, 1, 1, 1]),
        ('"CPU"-1', [799, -1, 28, -1]),
        ("800 / CPU", [1, -MAX_SCORE, 27, -MAX_SCORE]),
        ("CPU / CPU", [1, -MAX_SCORE, 1, -MAX_SCORE]),
        ("CPU * 1" + "0" * 20, [MAX_SCORE, 0, MAX_SCORE, 0]),
        ("1 + 2 * 3", [7] * 4),
        ("(1 + 2) * 3", [9] * 4),
        ("9 - 3 - 2", [4] * 4),
        ("9 -3*2", [3] * 4),
        ("24 / 4 / 2", [3] * 4),
        ("- 1 + 3", [2] * 4),
        ("24 / -4 * 2", [-12] * 4),
        ("24 / - 4 * 2", [-3] * 4),
        ("0.29 * 100", [29] * 4),
        ("9" * 400, [-MAX_SCORE] * 4),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_rank_means_what_it_means_in_opennebula(text, expected):
    assert scores(text) == expected


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (requirement, "RACK >> 1", "expected a number at position 7, not '>'"),
        (requirement, 'A > "1"', "expected a number at position 5, not '1'"),
        (requirement, "A == 1", "expected a number or a text at position 4, not '='"),
        (requirement, "A=1 && B=1", "expected an attribute at position 6, not '&'"),
        (requirement, "A=1 and B=1", "expected & or | at position 5, not 'and'"),
        (requirement, '"" = 1', "expected an attribute at position 1, not ''"),
        (requirement, "A", "expected =, !=, <, >, <=, >= or @> at position 2, not the end"),
        (requirement, "(A=1 & (B=1)", "the ( at position 1 is never closed"),
        (requirement, "A=1)", "the ) at position 4 closes nothing"),
        (requirement, 'A = "kvm', 'the " at position 5 is never closed'),
        (requirement, "A > .5", "the '.' at position 5 can stand only inside double quotes"),
        (rank, "FREE_CPU +", "expected an attribute or a number at position 11, not the end"),
        (rank, "()", "expected an attribute or a number at position 2, not ')'"),
        (rank, "A > 1", "expected + or - or * or / at position 3, not '>'"),
    ],
)
def test_a_malformed_expression_is_refused_with_its_position(read, text, cause):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert str(refusal.value) == f"{text!r} is not a valid {read.__name__}: {cause}"


def test_nesting_and_length_are_limited():
    assert passing("!(" * 32 + "CPU = 0" + ")" * 32) == [1]
    assert scores("-(" * 32 + "1" + ")" * 32) == [1] * 4
    for read, opener in (requirement, "("), (requirement, "!"), (rank, "("), (rank, "-"):
        with pytest.raises(InputError, match="position 33 is nested too deeply; the limit is 32"):
            read(opener * 1000)
        with pytest.raises(InputError, match="65537 characters long; the limit is 65536"):
            read(opener * 65537)
    with pytest.raises(InputError, match="the pattern at position 3: it is 2000 characters long"):
        requirement(f'A="{"*" * 2000}"')


def test_a_long_chain_is_not_nesting():
    assert passing(" & ".join(f"!(CURRENT_VMS = {vm})" for vm in range(2000))) == [2, 3]
    assert scores("+".join("1" * 5000)) == [5000] * 4


def test_an_expression_names_what_it_reads():
    assert requirement('a = b & !("x/y" @> 1 | A > 2)').names == {"A", "X/Y"}
    assert rank("-a * (B + 2)").names == {"A", "B"}


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("CPU > 5000 & KIND = kvm", [0]),
        ("!(CPU < 5000) & KIND = kvm", [0]),
        ("!(CPU < 5000 | KIND = kvm)", [1, 2, 3]),
        ("!KIND = kvm & CPU > 5000", [1, 2, 3]),
        ("!(!(CPU > 5000) & KIND = kvm)", [0, 1, 2, 3]),
    ],
)
def test_an_unknown_attribute_gets_the_benefit_of_the_doubt(text, hosts):
    assert passing(text, unknown={"CPU"}) == hosts


def test_a_pattern_is_matched_once_with_each_distinct_text(monkeypatch):
    seen = []
    monkeypatch.setattr(grammar, "wildcard", lambda _: lambda text: bool(seen.append(text)))
    rack = Attribute.of_texts(["a", "b"] * 50)
    for text in 'R = "x*"', 'R != "x*"':
        rack.compare(*grammar.read_requirement(text))
    assert seen == ["a", "b"]


def test_a_result_is_the_callers_to_change():
    kept = np.array([True, False])
    lookup = {"L": Attribute.of_lists(lambda _: kept, 2), "T": Attribute.of_texts("ab")}.get
    for text in ["L = 1", "T = a"] * 2:
        result = requirement(text).test(lookup, 2)
        assert result.tolist() == [True, False]
        result[:] = False


def test_no_hosts_give_empty_results():
    lookup = {"T": Attribute.of_texts([]), "N": Attribute.of_numbers([])}.get
    assert requirement('T = "*" | T > 1 | N = x').test(lookup, 0).shape == (0,)
    assert rank("T + N").score(lookup, 0).shape == (0,)


# The naive models: each expression is drawn as its text and a function of one host.
ROWS = [dict(zip("AB", row, strict=True)) for row in itertools.product([None, -1, 0, 2], repeat=2)]
COLUMNS = {
    "A": Attribute.of_texts([None if row["A"] is None else str(row["A"]) for row in ROWS]),
    "B": Attribute.of_numbers([np.nan if row["B"] is None else row["B"] for row in ROWS]),
}
RELATIONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
JOINS = {"&": operator.and_, "|": operator.or_, "+": operator.add, "-": operator.sub}


def compared(name, relation, value):
    def holds(row):
        return row[name] is not None and RELATIONS[relation](row[name], value)

    return f"{name} {relation} {value}", holds


def joined(left, symbol, right):
    text = f"({right[0]})" if re.search("[&|+]| - ", right[0]) else right[0]
    return f"{left[0]} {symbol} {text}", lambda row: JOINS[symbol](left[1](row), right[1](row))


CONDITIONS = st.recursive(
    st.builds(compared, st.sampled_from("AB"), st.sampled_from([*RELATIONS]), st.integers(-1, 2)),
    lambda inner: (
        st.builds(joined, inner, st.sampled_from("&|"), inner)
        | inner.map(lambda e: (f"!({e[0]})", lambda row: not e[1](row)))
    ),
    max_leaves=8,
)
SUMS = st.recursive(
    st.sampled_from("AB").map(lambda name: (name, lambda row: row[name] or 0))
    | st.integers(-3, 3).map(lambda number: (str(number), lambda row: number)),
    lambda inner: (
        st.builds(joined, inner, st.sampled_from("+-"), inner)
        | inner.map(lambda e: (f"-({e[0]})", lambda row: -e[1](row)))
        | inner.map(lambda e: (f"({e[0]}) * 3", lambda row: e[1](row) * 3))
    ),
    max_leaves=8,
)


@given(CONDITIONS)
def test_a_requirement_agrees_with_a_test_of_each_host(condition):
    text, holds = condition
    assert requirement(text).test(COLUMNS.get, len(ROWS)).tolist() == list(map(holds, ROWS))
    to_recheck = requirement(text).test(COLUMNS.get, len(ROWS), unknown=["B"])
    for row in itertools.compress(ROWS, ~to_recheck):
        assert not any(holds({**row, "B": value}) for value in [None, *range(-2, 4)])


@given(SUMS)
def test_a_rank_agrees_with_a_sum_for_each_host(drawn):
    text, value = drawn
    assert rank(text).score(COLUMNS.get, len(ROWS)).tolist() == list(map(value, ROWS))


WORDS = [*HOSTS, *"()!&|=<>+-*/\"' 0.[\\", "@>", "1.5", "CPU>1", 'NAME="']


@pytest.mark.parametrize("evaluate", [passing, scores])
@given(text=st.lists(st.sampled_from(WORDS), max_size=8).map("".join) | st.text())
def test_any_text_gives_a_result_or_a_refusal_with_a_position(evaluate, text):
    try:
        outcome = evaluate(text)
    except InputError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert re.search(r"at position \d", outcome)
    else:
        assert np.isfinite(outcome).all()


def recorded(case):
    """The request, its hosts' IDs, and their attributes."""
    if not RECORDED.is_dir():
        pytest.skip("the recordings of OpenNebula are not here")
    request = ElementTree.parse(RECORDED / case / "request.xml")
    hosts = request.findall("HOST_POOL/HOST")

    def lookup(name):
        if name == "CURRENT_VMS":
            return lists([[vm.text for vm in host.findall("VMS/ID")] for host in hosts])
        return Attribute.of_texts([host.findtext(f".//{name}") for host in hosts])

    return request, np.array([host.findtext("ID") for host in hosts]), lookup


def test_requirements_choose_the_hosts_that_opennebula_chose():
    request, hosts, lookup = recorded("04-requirements")
    ours = {}
    for vm in request.iterfind("VM_POOL/VM"):
        automatic, own = (vm.findtext(f".//{kind}_REQUIREMENTS") for kind in ("AUTOMATIC", "SCHED"))
        text = f"{automatic} & ({own})"
        ours[vm.findtext("ID")] = hosts[requirement(text).test(lookup, len(hosts))].tolist()
    assert len(ours) == 6
    assert ours == {
        vm.findtext("ID"): [host.text for host in vm.iterfind("HOSTS/ID")]
        for vm in request.iterfind("REQUIREMENTS/VM")
    }


def test_ranks_prefer_the_hosts_that_opennebula_preferred():
    request, hosts, lookup = recorded("05-rank")
    plan = ElementTree.parse(RECORDED / "05-rank" / "plan.xml")
    chosen = {a.findtext("VM_ID"): a.findtext("HOST_ID") for a in plan.iterfind("ACTION")}
    ranks = {vm.findtext("ID"): vm.findtext(".//SCHED_RANK") for vm in request.find("VM_POOL")}
    assert (ranks.pop("11"), len(ranks)) == ("FREE_CPU +", 8)
    for vm, text in ranks.items():
        score = rank(text).score(lookup, len(hosts))
        assert chosen[vm] in hosts[score == score.max()], text
