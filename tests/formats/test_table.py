import pytest

from vmplan import InputError
from vmplan.formats import table
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.table import read_table

PLAIN = "Host name,RAM,Note\nh1,1.5,x\nh2,64,\n"


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "hosts.csv").write_bytes(text.encode(encoding))
    rows = read_table(path, ["Host name", "RAM"])
    return [(row.cells["Host name"], row.read_number(row.cells["RAM"])) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r").rstrip(),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        "sep=^\n" + PLAIN.replace(",", "^"),
        "Hosts, as of March\nRAM; in GiB\n,,\n" + PLAIN,
        ' HOST_NAME ,"ram",,\n\n"h1", "1,5",,\n,,\nh2,64\n',
        PLAIN.replace("x", '"two,\nlines"'),
        PLAIN.replace("h2", "# racked in May\nHost name,RAM,Note\nh2"),
        PLAIN + "Total,65.5,\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [("h1", 1.5), ("h2", 64)]


def test_a_spreadsheets_unicode_text_is_read(tmp_path):
    assert read(tmp_path, "Host name\tRAM\r\nhôte\t2\r\n", "utf-16") == [("hôte", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("Host name,RAM\n", "no rows under the header in line 1"),
        ("Title\nHost name;RAM GB\nh1;2", "line 2: the header has no column 'RAM'; "),
        ("Hostnam,RAM\nh1,2", "did you mean 'Hostnam'?"),
        ("Host name,RAM,ram\nh1,2,3", "line 1: two columns are called 'RAM'"),
        ('Host name,RAM\n"a\nb",1\nh1,1,5', "line 4: 3 cells under a header of 2"),
        ('Host name,RAM\nh1,1\n"h2,2\nh3,3', "line 3: not valid CSV"),
        ("Host name,RAM\n" + "h,1\n" * 11, "more than the limit of 10 rows"),
    ],
)
def test_a_bad_table_names_its_file_and_the_cause(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(table, "MAX_ROWS", 10)
    with pytest.raises(InputError, match=r"hosts\.csv: ") as error:
        read(tmp_path, text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "delimiter", "decimal", "number"),
    [
        ("1.024", ",", None, 1.024),
        ("1.024", ",", ",", 1024),
        ("1.024", ";", ",", 1024),
        ("1,024", ";", ",", 1.024),
        ("1,024", ",", ".", 1024),
        ("0,125", ";", None, 0.125),
        ("1024.125", ";", None, 1024.125),
        ("1,048,576", ",", None, 1048576),
        ("1.048.576", ",", None, 1048576),
        ("1,024.5", ";", None, 1024.5),
        ("1.024,5", ";", None, 1024.5),
        ("1\u202f024", ";", None, 1024),
        ("1'024", ";", None, 1024),
        ("1.5E+03", ",", None, 1500),
        ("-.5", ",", None, -0.5),
    ],
)
def test_a_number_with_one_meaning_is_read(text, delimiter, decimal, number):
    assert CsvRow(1, {}, delimiter, decimal).read_number(text) == number


@pytest.mark.parametrize(("text", "delimiter"), [("1,024", ","), ("1,024", ";"), ("1.024", ";")])
def test_a_number_with_two_meanings_is_refused_with_the_fix(text, delimiter):
    with pytest.raises(InputError, match=r'ambiguous.*decimal = "\." for .* or decimal = ","'):
        CsvRow(1, {}, delimiter, None).read_number(text)


@pytest.mark.parametrize("text", ["NaN", "inf", "8 GB", "1_000", "1,2,3", "12 34", ".", "9" * 99])
def test_other_text_is_no_number(text):
    with pytest.raises(InputError, match="is not a plain number"):
        CsvRow(1, {}, ",", None).read_number(text)
