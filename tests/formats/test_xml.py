import itertools

import pytest

from vmplan import InputError
from vmplan.formats import xml

POOLS = "<R><A><X>1</X><X>2</X></A><EMPTY/><B><Y>é</Y></B></R>"


def read(source, depth=2):
    return [(parent, e.tag, e.text) for parent, e, _ in xml.records(source, "R", depth=depth)]


@pytest.mark.parametrize("piece", [1, 2, 7, 1000])
def test_records_are_the_same_wherever_the_pieces_are_cut(monkeypatch, piece):
    monkeypatch.setattr(xml, "PIECE", piece)
    assert read(POOLS.encode()) == [("A", "X", "1"), ("A", "X", "2"), ("B", "Y", "é")]
    assert [tag for _, tag, _ in read(POOLS, depth=1)] == ["A", "EMPTY", "B"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_bytes_are_read_as_they_declare_and_text_as_it_is(encoding):
    declared = f'<?xml version="1.0" encoding="{encoding}"?>{POOLS}'
    assert read(declared.encode(encoding))[-1] == read(declared)[-1] == ("B", "Y", "é")


def test_records_come_before_the_input_ends():
    endless = itertools.chain([b"<R>"], itertools.repeat(b"<X>1</X>" * 1000))
    assert next(xml.records(endless, "R"))[1].text == "1"


@pytest.mark.parametrize("reader", [read, lambda source: xml.document(source, "R")])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is empty"),
        (b"  ", "line 1, column 3: not valid XML: no element found"),
        (b"<R>\n<A></R>", "line 2, column 6: not valid XML: mismatched tag"),
        (b"<R><A>", "not valid XML: no element found"),
        (b"<R>&x;</R>", "not valid XML: undefined entity"),
        (b"<R/><R/>", "junk after document element"),
        (b"<Q/>", "the root element must be R, not 'Q'"),
        ("<R>\ud800</R>", "not valid XML"),
        (b'<?xml version="1.0" encoding="nope"?><R/>', "its encoding cannot be read"),
        (b'<?xml version="1.0" encoding="big5"?><R/>', "its encoding cannot be read"),
        (b'\n<!DOCTYPE R [<!ENTITY x "y">]><R>&x;</R>', "line 2: a DOCTYPE is not accepted"),
        ("<!DOCTYPE R><R/>".encode("utf-16"), "a DOCTYPE is not accepted"),
        (b"<!--" + b" " * 400_000 + b"--><!DOCTYPE R><R/>", "a DOCTYPE is not accepted"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_xml_is_refused_with_its_cause(reader, source, message):
    with pytest.raises(InputError, match=message):
        reader(source)


def nested(levels):
    return b"<A>" * levels + b"</A>" * levels


def test_nesting_up_to_the_limit_is_read():
    assert len(xml.document(nested(32), "A")) == 1
    assert [record.fault for record in xml.records(nested(32), "A", depth=0)] == [""]
    with pytest.raises(InputError, match="nested more than 32 deep"):
        xml.document(b"<R>" + nested(32) + b"<B/></R>", "R")


@pytest.mark.parametrize("piece", [1, 3, 2**17])
def test_a_record_ends_at_its_own_end_tag_alone(monkeypatch, piece):
    monkeypatch.setattr(xml, "PIECE", piece)
    decoys = "<![CDATA[</X>]]]><!--</X>--><?pi </X>?><X/><X a='>'><XY/></X >"
    found = list(xml.records(f"<R><!--<X>--><X>{decoys}</X><X/></R>", "R"))
    assert [(r.element.text, len(r.element), r.fault) for r in found] == [
        ("</X>]", 2, ""),
        (None, 0, ""),
    ]


@pytest.mark.parametrize("name", ["PRICE_€", "TEAM:OWNER", "A:B:C", "\U0001f600"])
def test_a_name_in_a_record_is_taken_as_it_is_written(name):
    source = f"<R><X><{name} p:q='1'><![CDATA[<€>]]></{name}><{name}/></X></R>"
    ((_, element, fault),) = xml.records(source, "R")
    assert ([(e.tag, e.text) for e in element], fault) == ([(name, "<€>"), (name, None)], "")


@pytest.mark.parametrize(
    ("inside", "fault"),
    [
        (b"<A></B>", "not valid XML: mismatched tag"),
        (b"a < b", "not valid XML: not well-formed (invalid token)"),
        (b"\x01\xff", "not valid XML: not well-formed (invalid token)"),
        (b"&x;", "not valid XML: undefined entity"),
        (b'<!DOCTYPE X [<!ENTITY x "y">]>&x;', "not valid XML: not well-formed (invalid token)"),
        (nested(32), "it is nested more than 32 deep"),
        (b"x" * 2**20, "it is larger than the limit of 1 MiB"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_fault_in_a_record_spoils_no_other(monkeypatch, inside, fault):
    monkeypatch.setattr(xml, "MAX_RECORD_BYTES", 2**20)
    source = b"<R><X><ID>1</ID><T>%b</T></X><X><ID>2</ID></X></R>" % inside
    found = [(r.element.findtext("ID"), r.fault) for r in xml.records(source, "R")]
    assert found == [("1", fault), ("2", "")]


def test_a_record_with_no_end_is_refused():
    with pytest.raises(InputError, match="byte 8: not valid XML: the element 'X' never ends"):
        read(b"<R><X/><X><![CDATA[</X></R>", depth=1)


@pytest.mark.parametrize("unit", [b"<A>", b"text", b"<![CDATA[", b"<A>" + b" " * 100 + b"</A>"])
def test_endless_input_is_refused(monkeypatch, unit):
    monkeypatch.setattr(xml, "MAX_BYTES", 2**18)
    with pytest.raises(InputError, match="it is larger than the limit of 262,144 bytes"):
        read(itertools.chain([b"<R>"], itertools.repeat(unit * 1000)), depth=1)


def test_a_document_has_the_limit_that_its_caller_sets():
    with pytest.raises(InputError, match="larger than the limit of 10 bytes"):
        xml.document(POOLS, "R", limit=10)


def test_fields_are_read_as_text_and_numbers():
    top = xml.document("<R><A> -3 </A><B><![CDATA[0.5]]></B><C/><D>nan</D></R>", "R")
    assert (xml.text(top, "A"), xml.text(top, "C", "none")) == ("-3", "none")
    assert (xml.integer(top, "A"), xml.integer(top, "C", 7), xml.number(top, "B")) == (-3, 7, 0.5)
    with pytest.raises(InputError, match="C is missing"):
        xml.integer(top, "C")
    with pytest.raises(InputError, match=r"B must be a whole number, not '0\.5'"):
        xml.integer(top, "B")
    with pytest.raises(InputError, match="D must be a number, not 'nan'"):
        xml.number(top, "D", 0)
