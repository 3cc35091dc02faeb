import re
import unicodedata
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from onnxtrain.cli.tables import Dialect, read_table

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

CLEAN = 'age,height,city\n31,1.75,Zürich\n1200,1234.5,"Paris, FR"\n-7,0.25,007\n'
GERMAN = "age;height;city\n31;1,75;Zürich\n1200;1234,5;Paris, FR\n-7;0,25;007\n"
LINES = CLEAN.splitlines()

SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.strip(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    **{f"{name} without a mark": CLEAN.encode(name) for name in ("utf-16-le", "utf-16-be")},
    "utf-32 without a mark": CLEAN.encode("utf-32-le"),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "decimal commas": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "bars": GERMAN.replace(";", "|"),
    "thousands commas": CLEAN.replace("1200,1234.5", '"1,200","1,234.5"'),
    "thousands points": GERMAN.replace("1200;1234", "1.200;1.234"),
    "thousands spaces": GERMAN.replace("1200;1234", "1\u00a0200;1\u202f234"),
    "exponent": CLEAN.replace("1234.5", "+1.2345E+03"),
    "minus sign": CLEAN.replace("-7", "−7"),
    "title": "Survey of 2024\n\n" + CLEAN,
    "padded title": "Survey, final;;\n;;\n" + GERMAN,
    "export details": "Exported,2024-01-02\nBy,someone\nRows,3\nUnit,m\n\n" + CLEAN,
    "group names": "person,,place\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "spaces": CLEAN.replace(",", ", ").replace(",  ", ", ").replace("h\n", "h\u00a0\0\n"),
    "spaces in the header": CLEAN.replace("age,height", " age ,height "),
    "zeros around cells": re.sub(
        "([,\n])(?! )", "\0\\1\0", CLEAN.replace('"Paris, FR"', "P")
    ).replace("\0P\0", '"Paris, FR"'),
    "header in capitals": CLEAN.replace(LINES[0], LINES[0].upper()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index": "\n".join(f"{n},{line}" for n, line in zip(["", 0, 1, 2], LINES, strict=True)),
}

WRONG = {
    CLEAN.replace("1.75", "about 2"): "line 2, column 'height': 'about 2' is not a number.",
    CLEAN.replace("-7", "(7)"): "line 4, column 'age': '(7)' is not a number.",
    CLEAN.replace("-7", "1_0"): "line 4, column 'age': '1_0' is not a number.",
    CLEAN.replace("0.25", ""): "line 4, column 'height': the value is missing",
    CLEAN.replace("0.25", "n/a"): "line 4, column 'height': the value is missing",
    CLEAN.replace("0.25", "inf"): "line 4, column 'height': the value is infinite",
    CLEAN.replace("0.25", '"0,25"'): "'0,25' is not a number with the decimal mark '.'",
    'T\n\nage,height,city\n1,2,"a\nb"\n\n3,x,c\n4,5,d': "line 7, column 'height'",
    CLEAN.replace("city\n", "city\nyears,m,\n"): "If this row holds units",
    CLEAN + "5,6\n": "line 5: the table has 3 columns, but this row, which starts with '5', has 2",
    CLEAN + "5,6,7,8\n": "line 5: the table has 3 columns",
    CLEAN.replace("Zürich", '"Zürich').replace('"Paris, FR"', "P"): "line 2: a quote is not closed",
    CLEAN.replace("city", "age"): "line 1: two columns are named 'age'",
    CLEAN.replace("height", ""): "Line 1 has no name for column 2",
    CLEAN.partition("\n")[2]: "line 1: expected the names of the columns, but found numbers",
    "age;height\n1,200;3\n2,500;4\n": "line 2, column 'age': '1,200' may have a decimal mark",
    "age;height\n1.200;3\n2.500;4\n": "line 2, column 'age': '1.200' may have a decimal mark",
    'age,height\n"1,200",3\n': "line 2, column 'age': '1,200' may have a decimal mark",
    'age,height,tags\n1.200,3,"1,2"\n': "line 2, column 'age': '1.200' may have a decimal mark",
    CLEAN.encode("cp1252"): "line 2: the text is not utf-8. Name its encoding",
    LINES[0]: "has no rows of data",
    "": "is empty",
    "".encode("utf-16"): "is empty",
}


def read(content, **dialect):
    Path("data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table("data.csv", Dialect(**dialect))


def numbers(table):
    return [table.column(name, "a test").numbers().tolist() for name in ("age", "height")]


@pytest.mark.parametrize("variant", SAME)
def test_a_table_as_people_save_it_reads_like_a_clean_one(variant):
    table = read(SAME[variant])
    assert numbers(table) == [[31, 1200, -7], [1.75, 1234.5, 0.25]]
    assert table.column("city", "a test").text().tolist() == ["Zürich", "Paris, FR", "007"]
    assert len(table.columns) - len(table.index) == 3


@pytest.mark.parametrize(("content", "message"), WRONG.items(), ids=range(len(WRONG)))
def test_a_fault_is_named_with_its_place(content, message):
    with pytest.raises(ValueError, match=f"^data.csv.*{re.escape(message)}"):
        numbers(read(content))


@pytest.mark.parametrize(
    ("content", "dialect", "expected"),
    [
        ("x;y\n1,200;3", {"decimal": ","}, 1.2),
        ("x;y\n1,200;3", {"decimal": "."}, 1200),
        ("x;y\n1,200;0,5", {}, 1.2),
        ("x,y\n1.200,3", {}, 1.2),
        ("Länge, m;Masse, kg\n1,5;2,5", {}, 1.5),
        ("x\n1,5", {"separator": ";"}, 1.5),
        ("é,y\n4,5".encode("cp1252"), {"encoding": "cp1252"}, 4),
        ("400,410\n4,5", {"header_line": 1}, 4),
        ("a,b\nx,y\n4,5", {"header_line": 2}, 4),
        ("4,5", {"header_line": 0}, 4),
        ("0,1,label\n4,5,6", {}, 4),
        ("x\nTRUE", {}, 1),
        ("x\n9007199254740993", {}, 2**53 + 1),
        ("x\n9007199254740993.0", {}, 2**53 + 1),
        ("x;y\n9,007,199,254,740,993;0", {}, 2**53 + 1),
        ("x\n-4611686018427387905", {}, -(2**62) - 1),
        ("x\n18446744073709551615", {}, 2**64 - 1),
        ("x\n100000000000000000000", {}, 1e20),
    ],
)
def test_the_first_value(content, dialect, expected):
    first = next(iter(read(content, **dialect).columns.values()))
    assert first.numbers().tolist() == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("cells", [("город", "Москва"), ("城市", "上海"), ("Höhe\0\0\0", "Köln\0")])
def test_short_text_in_any_script_is_decoded(cells, encoding):
    table = read("{}\n{}\n12\n".format(*cells).encode(encoding))
    name, value = (cell.strip("\0") for cell in cells)
    assert table.columns[name].text().tolist() == [value, "12"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_windows_line_ends_show_utf_16_that_has_almost_no_ascii(encoding):
    table = read("名前,値\r\nやまだ,1\r\n".encode(encoding))
    assert table.columns["名前"].text().tolist() == ["やまだ"]


@pytest.mark.parametrize(("mark", "end"), [("", b"7"), ("\ufeff", b"7"), ("\ufeff", b"\0\xd8\n\0")])
def test_damaged_utf_16_is_not_read_as_something_else(mark, end):
    with pytest.raises(ValueError, match="line 3: the text is not utf-16"):
        read(f"{mark}a,b\n1,2\n".encode("utf-16-le") + end)


@pytest.mark.parametrize(
    "content", ["height\n\0\0dog", "height\0\ndog\0\n\0", "\0height\0\n\0dog\0\n"]
)
def test_padded_utf_8_is_not_taken_for_utf_16(content):
    assert read(content).columns["height"].text().tolist() == ["dog"]


@pytest.mark.parametrize("content", ["Größe\n12\n3", "Größe\0\n12\0\n3"])
def test_a_code_page_is_not_taken_for_utf_16(content):
    with pytest.raises(ValueError, match="line 1: the text is not utf-8"):
        read(content.encode("cp1252"))


def test_a_long_cell_is_read_and_is_not_quoted_whole_in_an_error():
    essay = "word, " * 30_000 + "end"
    table = read(f'id,text,code\n1,"{essay}",{"x" * 140_000}\n2,b,c\n')
    assert table.columns["text"].text().tolist() == [essay, "b"]
    assert table.columns["code"].text().tolist() == ["x" * 140_000, "c"]
    with pytest.raises(ValueError, match=r"^.{,200}is not a number"):
        table.columns["text"].numbers()


def test_a_stray_separator_does_not_split_a_single_column():
    cells = ["good", "fine; really", "bad", "ok"]
    assert read("\n".join(["text", *cells])).columns["text"].text().tolist() == cells


def test_skipped_rows_are_noted():
    assert read("Title\n\n" + CLEAN + ",,\n\n").notes == [
        "skipped 1 row above the header on line 3",
        "skipped 2 rows that held nothing",
    ]


def test_rows_keep_their_order_across_chunks(monkeypatch):
    monkeypatch.setattr("onnxtrain.cli.tables.delimited._CHUNK_CELLS", 4)
    assert numbers(read(CLEAN)) == [[31, 1200, -7], [1.75, 1234.5, 0.25]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1 2.0", [1, 2]),
        ("01 1", ["01", "1"]),
        ("1 2 3+", ["1", "2", "3+"]),
        ("NA EU", ["NA", "EU"]),
    ],
)
def test_labels_are_numbers_only_if_nothing_is_lost(cells, expected):
    labels = read("\n".join(["y", *cells.split()])).columns["y"].labels().tolist()
    assert list(map(repr, labels)) == list(map(repr, expected))


@pytest.mark.parametrize("cells", [("a", ""), ("1", "NA"), ("a", "#REF!")])
def test_a_missing_label_is_no_class(cells):
    with pytest.raises(ValueError, match="line 3, column 'y'"):
        read("x,y\n0,{}\n0,{}".format(*cells)).columns["y"].labels()


@pytest.mark.parametrize(
    ("cell", "dtype"), [("1.5", "int64"), ("300", "uint8"), ("1e39", "float32")]
)
def test_a_number_must_fit_the_input(cell, dtype):
    with pytest.raises(ValueError, match=f"line 3, column 'x': '{cell}' does not fit .* {dtype}"):
        read(f"x\n1\n{cell}").columns["x"].numbers(np.dtype(dtype))


def test_parquet_keeps_its_types():
    columns = {
        "image": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        "price": [Decimal("1.5"), Decimal("2.25")],
        "id": [Decimal(2**62 + 1), Decimal(2)],
        "kind": pa.array(["01", " b"]).dictionary_encode(),
        "gap": [1, None],
        "ragged": [[1], [1, 2]],
    }
    parquet.write_table(pa.table(columns), "data.parquet")
    found = read_table("data.parquet").columns
    assert found["image"].numbers().tolist() == columns["image"]
    assert found["price"].numbers().tolist() == [1.5, 2.25]
    assert found["id"].numbers(np.dtype(np.int64)).tolist() == [2**62 + 1, 2]
    assert found["kind"].labels().tolist() == ["01", " b"]
    faults = {"gap": "row 2.*missing", "ragged": "row 2.*list", "kind": "row 1.*stored as str"}
    for name, message in faults.items():
        with pytest.raises(ValueError, match=f"data.parquet, {message}"):
            found[name].numbers()


def test_the_index_of_a_frame_in_parquet_is_no_feature():
    pytest.importorskip("pandas").DataFrame({"x": [1, 2, 3]}, [5, 3, 9]).to_parquet("data.parquet")
    assert read_table("data.parquet").index == ["__index_level_0__"]


def test_npz_arrays_need_equal_rows_and_no_pickle():
    np.savez("uneven.npz", X=np.zeros((3, 2)), y=np.zeros(2))
    with pytest.raises(ValueError, match=r"X is \[3, 2\], y is \[2\]"):
        read_table("uneven.npz")
    np.savez("objects.npz", y=np.array([{}, {}]))
    with pytest.raises(ValueError, match=r"not an \.npz file of numbers and text"):
        read_table("objects.npz")


@pytest.mark.parametrize("name", ["data.npz", "data.parquet", "data.xlsx"])
def test_a_file_of_another_kind_is_refused_by_name(name):
    Path(name).write_text(CLEAN, encoding="utf-8")
    with pytest.raises(ValueError, match=f"^{name}"):
        read_table(name)


@pytest.mark.parametrize(("pattern", "names"), [("PET*", ["petal", "Pet"]), ("pet*", ["petal"])])
def test_a_pattern_that_matches_nothing_as_written_ignores_case(pattern, names):
    columns = read("petal,Pet,sepal\n1,2,3").select([pattern], "--features")
    assert [column.name for column in columns] == names
