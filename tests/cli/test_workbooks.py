"""Workbooks as people keep them."""

import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from onnxtrain.cli.tables import Dialect, read_table
from tests.cli import samples
from tests.cli.samples import QUICK, X, columns_of

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")

HEADER = ["city", "age", "height"]
BODY = [["Oslo", 31, 1.234], ["Oslo", 1200, -0.00001], ["007", -7, 2]]


def save(rows=(HEADER, *BODY), merge=(), edit=None, **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    for area in merge:
        book.active.merge_cells(area)
    if edit:
        edit(book)
    book.save("data.xlsx")


def rewrite(old, new):
    """openpyxl saves no result of a formula, so the tests put one in as a spreadsheet does."""
    with zipfile.ZipFile("data.xlsx") as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts = {name: text.replace("<v />", "<v></v>") for name, text in parts.items()}
    assert any(old in text for text in parts.values())
    with zipfile.ZipFile("data.xlsx", "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace(old, new))


def read(**dialect):
    return read_table("data.xlsx", Dialect(**dialect))


def with_result():
    save(B2="=30+1")
    rewrite("<v></v>", "<v>31</v>")


def other_sheets(book):
    book.create_sheet("empty", 0)
    book.create_sheet("Read me", 0).append(["Measured in 2024"])
    book.copy_worksheet(book["Sheet"]).title = "lists"
    book["lists"].sheet_state = "hidden"


def formats(book):
    book.active["A4"].number_format = "000"
    book.active["XFD1048576"].number_format = "0.0"


SAME = {
    "clean": save,
    "title": lambda: save([["Survey"], [], HEADER, *BODY], ["A1:C2"]),
    "margins": lambda: save([[], *([None, None, *row] for row in [HEADER, *BODY])]),
    "blank rows": lambda: save([HEADER, [], BODY[0], [" "], *BODY[1:]]),
    "two header rows": lambda: save([["city", "body"], HEADER, *BODY], ["A1:A2", "B1:C1"]),
    "tall header": lambda: save([HEADER, [], *BODY], ["A1:A2", "B1:B2", "C1:C2"]),
    "merged down": lambda: save(merge=["A2:A3"]),
    "numbers as text": lambda: save(B3=" 1200 ", C4="2.0"),
    "decimal commas as text": lambda: save(B3="1.200", C4="2,0"),
    "formula": with_result,
    "totals": lambda: save(A6="Total", B6="=SUM(B2:B4)"),
    "totals of a table": lambda: save(C5="=SUBTOTAL(109,Table1[height])"),
    "sheets that are empty, hidden or notes": lambda: save(edit=other_sheets),
    "formats": lambda: save(A4=7, edit=formats),
    "fault in another column": lambda: save(D1="note", D2="=1/0", D3="#REF!"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_workbook_reads_as_the_clean_one(name):
    SAME[name]()
    city, age, height, *_ = (table := read()).columns.values()
    assert list(table.columns)[:3] == HEADER
    found = zip(city.text(), age.numbers(), height.numbers(), strict=True)
    assert list(map(list, found)) == BODY


def test_what_is_passed_over_or_filled_in_is_told():
    def hide(book):
        book.active.row_dimensions[4].hidden = True

    save(merge=["A2:A3"], B5="=SUM($B$2:B4)", edit=hide)
    assert read().notes == [
        "skipped the totals in row 5",
        "read 1 hidden row too",
        "gave 1 row the value of a merged cell above",
    ]
    save(D1="so far", D3="=SUM(B$2:B2)", D4="=SUM(B$2:B3)")
    assert read().n_rows == 3
    save(edit=other_sheets)
    assert read().notes == ["took this sheet for the table. --sheet chooses another"]
    save([HEADER, *BODY, ["Total:", 1224, 3.2]])
    assert "row 5 is labelled 'Total:', and was read as data" in read().notes[0]


def test_the_decimal_mark_applies_to_text_alone():
    save(C4="1,500")
    with pytest.raises(ValueError, match=r"row 4, column 'height': '1,500' may have a decimal"):
        read().columns["height"].numbers()
    for mark, value in {",": 1.5, ".": 1500}.items():
        assert read(decimal=mark).columns["height"].numbers().tolist() == [1.234, -1e-5, value]


@pytest.mark.parametrize(
    ("changes", "use", "message"),
    [
        ({"B3": "=B2*2"}, "numbers", r"the formula '=B2\*2' has no saved result"),
        ({"B3": "=B2*2"}, "to_keep", "has no saved result"),
        ({"B3": "#DIV/0!"}, "numbers", "'#DIV/0!' is not a number"),
        ({"B3": "#REF!"}, "text", "'#REF!' is a spreadsheet's error"),
        ({"B3": "#N/A"}, "numbers", "the value is missing"),
        ({"B3": date(2024, 1, 2)}, "numbers", "'2024-01-02' is not a number"),
        ({"B3": 1234567890123456789}, "to_keep", "may have lost digits"),
        ({"B3": 1234567890123450}, "text", "may have lost digits"),
        ({"merge": ["A3:B3"]}, "text", "the cells A3:B3 are merged across columns"),
    ],
)
def test_a_cell_that_cannot_be_used_is_named(changes, use, message):
    save(**changes)
    with pytest.raises(ValueError, match=f"data.xlsx, row 3, column 'age': .*{message}"):
        getattr(read().columns["age"], use)()


def test_a_zero_is_a_result_only_if_the_workbook_was_calculated():
    save(B2="=1-1")
    rewrite("<v></v>", "<v>0</v>")
    with pytest.raises(ValueError, match="has no saved result"):
        read().columns["age"].numbers()
    rewrite('fullCalcOnLoad="1"', "")
    assert read().columns["age"].numbers().tolist() == [0, 1200, -7]


def test_a_formula_may_give_empty_text():
    save(B2='=""')
    rewrite('<c r="B2">', '<c r="B2" t="str">')
    np.testing.assert_equal(read().columns["age"].numbers(allow_missing=True), [np.nan, 1200, -7])


def test_sheets_are_chosen_by_name(succeed, fail):
    def add_sheets(book):
        for title, rows in {"train": X[:50], "test": X[50:]}.items():
            sheet = book.create_sheet(title)
            for row in [list("abcy"), *([*row, row[0]] for row in rows.tolist())]:
                sheet.append(row)

    samples.linear(width=1)
    save([], edit=add_sheets)
    line = f"fit model.onnx data.xlsx --target y -o out.onnx {QUICK}"
    assert "several sheets, 'train', 'test'. Choose one with --sheet" in fail(line)
    assert "has no sheet 'all'" in fail(f"{line} --sheet all")
    out = succeed(f"{line} --sheet Train --validation-sheet test").out
    assert "on 50 rows" in out
    assert "10 held-out rows" in out
    assert "data.xlsx, sheet 'test' has no column 'z'" in fail(f"{line} --sheet test --target z")


def test_kept_columns_have_the_types_of_their_cells(succeed):
    samples.linear(width=1)
    kept = {
        "id": ["1234567890123456789", "007"],
        "count": [1, None],
        "day": [date(2024, 1, 2), None],
        "time": [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4)],
        "flag": [True, False],
    }
    save([[*"abc", *kept], *([1, 2, 3, *row] for row in zip(*kept.values(), strict=True))])
    line = "predict model.onnx data.xlsx --features [abc] --keep ??*"
    succeed(f"{line} -o out.parquet")
    assert parquet.read_table("out.parquet", columns=list(kept)).to_pydict() == kept
    found = columns_of(succeed(line).out)
    assert (found["id"], found["day"]) == (kept["id"], ["2024-01-02", ""])


def test_a_written_workbook_keeps_text_as_text_and_every_digit(succeed, fail):
    samples.linear(width=1)
    same = {
        "=name": ["=1+1", "#N/A"],
        "code": ["007", "1e5"],
        "count": [10**15 - 1, None],
        "time": [datetime(2024, 1, 2, 3, 4, 5), None],
    }
    as_text = {
        "id": ([2**62 + 1, 2], [str(2**62 + 1), "2"]),
        "price": ([Decimal("1234567890123456.10"), None], ["1234567890123456.10", None]),
        "zoned": ([datetime(2024, 1, 2, tzinfo=UTC), None], ["2024-01-02 00:00:00.000000Z", None]),
        "old": ([date(1850, 1, 2), None], ["1850-01-02", None]),
        "float": ([0.1, np.inf], [0.1, "inf"]),
        "odd": (["a\x01b", "_x0041_"], ["a_x0001_b", "_x005F_x0041_"]),
    }
    columns = dict(zip("abc", X[:2].T, strict=True)) | same | {n: v[0] for n, v in as_text.items()}
    parquet.write_table(pa.table(columns), "data.parquet")
    line = "predict model.onnx data.parquet --features [abc] --keep ??* -o"
    succeed(f"{line} out.xlsx")
    *found, _ = openpyxl.load_workbook("out.xlsx").active.columns
    expected = same | {name: cells for name, (_, cells) in as_text.items()}
    assert {name.value: [cell.value for cell in cells] for name, *cells in found} == expected
    assert {cell.data_type for cell in found[0]} == {"s"}
    assert read_table("out.xlsx").columns["odd"].text().tolist() == as_text["odd"][0]

    parquet.write_table(pa.table(columns | {"code": ["x" * 40_000, ""]}), "data.parquet")
    assert "the column 'code' has longer text" in fail(f"{line} long.xlsx")
    assert not Path("long.xlsx").exists()
