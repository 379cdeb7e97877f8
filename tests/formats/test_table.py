import csv
import datetime
import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simcal import InputError
from simcal.formats.cells import key
from simcal.formats.layout import Layout
from simcal.formats.sheets import MAX_BYTES
from simcal.formats.surfaces import read_training_set
from simcal.formats.table import find_tables, read_table, write_csv


def is_header(row):
    return "a" in map(key, row)


def column(text):
    return find_tables(text.encode(), "file", is_header, lambda _: "a")[""].need("a")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,x\n-2e3,x\n,x", [1.234, -2000, np.nan]),
        ("a;b\n1.234;0,5", [1234]),
        ("a;b\n1,234;0,5", [1.234]),
        ("a;b\n1.234;0.5", [1.234]),
        ('a,b\n"1,234",0.5', [1234]),
        ("a;b\n1.234,5;x\n1\xa0234,5;x\n1'234.5;x\n0,125;x", [1234.5, 1234.5, 1234.5, 0.125]),
        ("a,b\n20%,x\n\N{MINUS SIGN}1,x\n#N/A,x", [0.2, -1, np.nan]),
        ('a,b\n"(1,500.5)",x\n20-,x\n"1,20,000",x\n$3.5,x\n(2%),x', [-1500.5, -20, 120000, 3.5, -0.02]),
        ("b,a\n6M,1\nb,a\n1Y,2\nTotal,3", [1, 2]),
        ("b,a\nShell,1\nTotal,2", [1, 2]),
        ("A (%),b\n20,x\n20%,x", [0.2, 0.2]),
    ],
)
def test_numbers(text, expected):
    np.testing.assert_array_equal(column(text).numbers(), expected)


@pytest.mark.parametrize(
    "cell",
    ["2024-03-04", "20240304", "2024/3/4", "04.03.2024", "4 Mar 2024", "04-MAR-24", "March 4, 2024", "45355",
     "2024-03-04 20:59:00+00:00", "4/3/2024;13/3/2024", "3/4/24;3/13/24"],
)  # fmt: skip
def test_dates(cell):
    assert column(f"a;b\n{cell}").dates()[0] == np.datetime64("2024-03-04")


@pytest.mark.parametrize(
    ("text", "method", "message"),
    [
        (
            "Title\n\na;b\n1;x\n\n1.234;x",
            "numbers",
            "row 6: a '1.234' may have a decimal or a thousands mark",
        ),
        ("a,b\n1,x\ninf,x", "numbers", "row 3: a 'inf' is not a number"),
        ("a,b\n#DIV/0!,x", "numbers", "row 2.*not a number"),
        ("a,b\n03/04/2024,x", "dates", "row 2: a '03/04/2024' may have the day or the month first"),
        ("a,b\n13/04/2024,04/13/2024", "dates", "day first and with the month first"),
        ("a,b\n2024-02-30,x", "dates", "not a date"),
        ("a,b\n1,5,x", "numbers", "row 2 has more cells than the header"),
        ("a,b\n1,2\n\na,b\n3,4", "numbers", "row 4 starts a second table"),
        ("a,A\n1,2", "numbers", "two columns named"),
        ("a,b\n", "numbers", "no rows"),
        ("", "numbers", "is empty"),
        ("Title\nb;c\n1;2", "numbers", "needs a; its header is b, c$"),
        ("a,b\n2300-01-01,x", "dates", "not a date from 1900 to 2200"),
        ("a,b\nMarch 2024,x", "dates", "not a date"),
        ('a,b\n1,"2\n3,4', "numbers", "not a well-formed table"),
        ("a,b\n1\0,2", "numbers", "UTF-8"),
    ],
)
def test_messages(text, method, message):
    with pytest.raises(InputError, match=message):
        getattr(column(text), method)()


def test_workbook_cells_keep_their_type(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    for row in [["Title"], [], [None, "A (%)", "b", "c"], [None, 0.2, 1.234, datetime.date(2024, 3, 4)]]:
        sheet.append(row)
    sheet["B4"].number_format = "0%"
    book.save(path := tmp_path / "book.xlsx")
    a, b, c = read_table(path, is_header, "a").columns
    assert (a.numbers()[0], b.numbers()[0], str(c.dates()[0]), a.rows[0]) == (0.2, 1.234, "2024-03-04", 4)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="each of the sheets"):
        read_table(path, is_header, "a")
    assert len(read_table(path, is_header, "a", layout=Layout(sheet="data"))) == 1
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="not a well-formed workbook"):
        read_table(path, is_header, "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(tmp_path, encoding):
    (path := tmp_path / "names.csv").write_bytes(
        "a;b\r\nSociété Générale;1\r\nMuñoz €;2\r\n".encode(encoding)
    )
    assert read_table(path, is_header, "a").need("a").cells.tolist() == ["Société Générale", "Muñoz €"]


def test_a_percent_sign_that_is_only_text_and_a_formula_without_its_value(tmp_path):
    book = openpyxl.Workbook()
    for row in [["a"], [23.5], [0.235]]:
        book.active.append(row)
    book.active["A2"].number_format, book.active["A3"].number_format = '0.0"%"', "0.0%"
    book.save(path := tmp_path / "book.xlsx")
    assert read_table(path, is_header, "a").need("a").numbers().tolist() == [0.235, 0.235]
    book.active["A3"] = "=A2*2"
    book.save(path)
    with pytest.raises(InputError, match="formula with no saved value in cell A3"):
        read_table(path, is_header, "a")


def test_limits(tmp_path):
    with open(large := tmp_path / "large.csv", "wb") as file:
        file.truncate(3 * MAX_BYTES)
    with pytest.raises(InputError, match="takes 300 MB; the limit is 100 MB"):
        read_table(large, is_header, "a")
    (packed := tmp_path / "packed.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 10**6))
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MB"):
        read_table(packed, is_header, "a", limit=10**6)
    with zipfile.ZipFile(book := tmp_path / "book.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", b" " * 5 * 10**6)
    with pytest.raises(InputError, match="unpacked, takes 5 MB"):
        read_table(book, is_header, "a", limit=10**6)
    with pytest.raises(InputError, match="limits are 25,000,000 cells"):
        column("a" + ",b" * 10_000 + "\n" * 10_000)


@given(st.lists(st.text("=+-@'\",; aé1", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_names_stay_text_and_come_back(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("names") / "names.csv"
    write_csv(pd.DataFrame({"a": names, "b": -1.5}), path)
    rows = list(csv.reader(path.read_text("utf-8").splitlines()))
    assert not any(part.strip().startswith(tuple("=+-@")) for row in rows for part in row[0].split(";"))
    assert rows[1][1] == "-1.5"
    assert read_table(path, is_header, "a").need("a").cells.tolist() == names


def test_training_set_columns_may_come_in_any_order(tmp_path):
    (params := tmp_path / "p.csv").write_text("$\\xi_0$,H\n0.04,0.1\n")
    (vols := tmp_path / "v.csv").write_text("expiry1_z0,expiry0.5_z0,expiry1_z-1,expiry0.5_z-1\n4,2,3,1\n")
    found = read_training_set(params, vols)
    assert (found.names, found.vols.tolist()) == (("xi_0", "H"), [[[1, 2], [3, 4]]])
    assert (found.grid.expiries, found.grid.axis, found.grid.strikes) == ((0.5, 1), "z", (-1, 0))
    vols.write_text("expiry1_z0,expiry0.5_z0,expiry1_z-1\n4,2,3\n")
    with pytest.raises(InputError, match="2 expiries x 2 strikes"):
        read_training_set(params, vols)


def test_the_papers_training_set(shared):
    paths = [shared / "paper" / f"Heston_{part}.csv.gz" for part in ("parameter", "volatilities")]
    found = read_training_set(*paths)
    params, vols = (np.loadtxt(path, delimiter=",", skiprows=1) for path in paths)
    np.testing.assert_array_equal(found.params, params)
    np.testing.assert_array_equal(found.vols, vols.reshape(-1, 8, 11))


@pytest.mark.parametrize("end", ['5" y', '5"'])
def test_stray_quotation_marks_hide_no_row(end):
    with pytest.raises(InputError, match="row 2: a quotation mark before 'big' is closed only 2 lines later"):
        column(f'a,b,c\n1,x,"big\n2,x,y\n3,x,{end}\n4,x,z')
    assert column('a,b,c\n1,x,"Call Ann,\nthen Bob"\n2,x,y').numbers().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('<?xml version="1.0"?>\n<dataDocument xmlns="http://www.fpml.org/FpML-5/confirmation">', "FpML"),
        ("<!DOCTYPE html>\n<html><body>a,b</body></html>", "a web page"),
        ('[{"a": 1, "b": 2}]', "JSON"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:1", "a pointer of Git LFS"),
    ],
)
def test_a_known_format_is_named(text, name):
    with pytest.raises(InputError, match=f"file is {name}, which simcal does not read"):
        column(text)


def test_titles_in_angle_brackets_are_no_xml():
    assert column("<A>,<B>\n1,2").numbers().tolist() == [1]


def test_a_nul_in_a_path():
    with pytest.raises(InputError, match="NUL character"):
        read_table("a\0b", is_header, "a")
