"""Compressed text, Feather and folders of Parquet files, read and written."""

import bz2
import gzip
from pathlib import Path

import numpy as np
import pytest

from onnxtrain.cli.tables import read_table
from tests.cli import samples
from tests.cli.samples import LABELS, QUICK, X, columns_of

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pytest.importorskip("openpyxl")

FRAME = pd.DataFrame(X.astype(float).round(3), columns=list("abc")).assign(y=LABELS, n=range(60))
FRAME = FRAME.sort_values(["y", "n"], ignore_index=True)
TEXT = FRAME.to_csv(index=False).encode()


def packed(codec):
    return lambda path: Path(path).write_bytes(pa.compress(TEXT, codec, asbytes=True))


def two_members(path):
    Path(path).write_bytes(gzip.compress(TEXT[:99]) + gzip.compress(TEXT[99:]))


def categorical(path):
    pl.from_pandas(FRAME).cast({"y": pl.Categorical}).write_ipc(path)


WRITERS = {
    "data.csv.gz": two_members,
    "DATA.TSV.GZ": lambda path: FRAME.to_csv(
        path, sep="\t", decimal=",", index=False, encoding="utf-16", compression="gzip"
    ),
    "data.csv.bz2": lambda path: Path(path).write_bytes(bz2.compress(TEXT)),
    "data.csv.zst": packed("zstd"),
    "data.lz4": packed("lz4"),
    "pandas.feather": FRAME.to_feather,
    "polars.arrow": pl.from_pandas(FRAME).write_ipc,
    "categories.feather": categorical,
    "pandas.xlsx": lambda path: FRAME.to_excel(path, index=False, engine="openpyxl"),
    "pandas.parquet": lambda path: FRAME.to_parquet(path, partition_cols=["y"]),
    "polars": lambda path: pl.from_pandas(FRAME).write_parquet(path, partition_by="y"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_result_of_the_csv(succeed, name):
    samples.linear(ending="Softmax")
    Path("clean.csv").write_bytes(TEXT)
    WRITERS[name](name)
    line = "predict model.onnx {} --features [abc] --keep n --keep y --probabilities"
    found, expected = (columns_of(succeed(line.format(n)).out) for n in (name, "clean.csv"))
    assert found == expected


def test_the_categories_of_polars_are_labels_and_can_be_kept(succeed):
    samples.linear()
    categorical("data.feather")
    assert read_table("data.feather").columns["y"].labels().tolist() == FRAME["y"].tolist()
    succeed("predict model.onnx data.feather --features [abc] --keep y -o out.parquet")
    assert pl.read_parquet("out.parquet")["y"].to_list() == FRAME["y"].tolist()


@pytest.mark.slow
def test_fit_and_score_read_them_too(succeed):
    samples.linear(ending="Softmax")
    Path("clean.csv").write_bytes(TEXT)
    for name in ("pandas.parquet", "pandas.xlsx", "data.csv.gz"):
        WRITERS[name](name)
    line = "fit model.onnx {} --validation-data {} --target y --ignore n -o out.onnx " + QUICK
    found = succeed(line.format("pandas.parquet", "pandas.xlsx")).out
    assert found == succeed(line.format("clean.csv", "clean.csv")).out
    assert succeed("score out.onnx data.csv.gz").out == succeed("score out.onnx clean.csv").out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv.gz", TEXT, "is not a gzip file"),
        ("data.csv.gz", gzip.compress(TEXT)[:-200], "is damaged"),
        ("data.csv", gzip.compress(TEXT), "compressed"),
        ("data.parquet.gz", b"", "only text is read compressed"),
        ("data.tar.gz", b"", "Unpack it first"),
        ("data.csv.xz", b"", "Unpack it first"),
        ("data.xls", b"", "Save it as .xlsx or CSV"),
        ("data.feather", TEXT, "is not a Feather file"),
        ("~$data.xlsx", b"\5owner", "is the lock file of an open document"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(name)


def part(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path)


def test_a_folder_is_read_in_the_order_of_its_numbers_without_its_markers():
    for n in (10, 2, 1):
        part(f"set/month={n}/part.{n}.parquet", x=[n, n + 0.5][: 1 + (n == 2)])
        Path(f"set/month={n}/.part.{n}.parquet.crc").write_text("crc")
    part("set/month=2/part.10.parquet", x=pa.array([3], pa.int32()))
    part("set/empty.parquet", x=pa.array([], pa.string()))
    part("set/_temporary/0/part.parquet", x=[-1])
    for name in ("_SUCCESS", "_metadata", ".DS_Store"):
        Path("set", name).touch()
    columns = read_table("set").columns
    assert columns["x"].numbers().tolist() == [1, 2, 2.5, 3, 10]
    assert columns["month"].numbers().tolist() == [1, 2, 2, 2, 10]


def test_the_keys_of_folders_keep_their_spelling():
    part("set/zip=007/_at=a%2Fb/rate=0.5/0", x=[1])
    part("set/zip=12/_at=__HIVE_DEFAULT_PARTITION__/rate=1.25/0", x=[2, None])
    columns = read_table("set").columns
    assert columns["zip"].text().tolist() == ["007", "12", "12"]
    assert columns["_at"].text().tolist() == ["a/b", "", ""]
    assert columns["rate"].numbers().tolist() == [0.5, 1.25, 1.25]
    with pytest.raises(ValueError, match=r"rate=1.25.0, row 2, column 'x': the value is missing"):
        columns["x"].numbers()


@pytest.mark.parametrize(
    ("other", "columns", "message"),
    [
        ("b.parquet", {"x": [1], "z": [1]}, "only one of them has 'z'"),
        ("k=1/b.parquet", {"x": [1]}, "only one of them has 'k'"),
        ("b.parquet", {"x": ["1"]}, "different types.*x"),
        ("_delta_log/0.parquet", {"x": [1]}, "is a Delta Lake table"),
        ("notes.txt", None, "notes.txt is not a Parquet file"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(other, columns, message):
    part("set/a.parquet", x=[1])
    part(f"set/{other}", **columns) if columns else Path("set", other).write_text("x")
    with pytest.raises(ValueError, match=message):
        read_table("set")


def test_a_result_does_not_join_the_folder_that_is_read(fail):
    samples.linear()
    FRAME.to_parquet("set", partition_cols=["y"])
    assert "would become part of set" in fail("predict model.onnx set -o set/out.parquet")


def unpacked(codec):
    return lambda path: pd.read_csv(pa.input_stream(path, codec))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv.gz", pd.read_csv),
        ("out.tsv.bz2", lambda path: pd.read_csv(path, sep="\t")),
        ("out.csv.zst", unpacked("zstd")),
        ("out.csv.lz4", unpacked("lz4")),
        ("out.feather", lambda path: pl.read_ipc(path).to_pandas()),
        ("out.xlsx", pd.read_excel),
    ],
)
def test_a_result_has_the_format_of_its_name(succeed, name, read):
    samples.linear(width=1, W=[[1], [0], [0]])
    FRAME.astype({"n": "category"}).to_parquet("set", partition_cols=["y"])
    succeed(f"predict model.onnx set --features [abc] --keep y --keep n -o {name}")
    result = read(name)
    assert result[["y", "n"]].to_numpy().tolist() == FRAME[["y", "n"]].to_numpy().tolist()
    np.testing.assert_allclose(result["prediction"], FRAME["a"], 1e-6)


@pytest.mark.parametrize("name", ["out.xls", "out.xlsm", "out.parquet.gz", "out.csv.xz", "out.zip"])
def test_a_format_that_cannot_be_written_is_refused(fail, name):
    samples.linear()
    samples.table()
    assert f"Cannot write {name}" in fail(f"predict model.onnx data.csv -o {name}")
    assert not Path(name).exists()


@pytest.mark.parametrize("name", ["out.onnx.gz", "out.xlsx"])
def test_a_model_is_not_saved_under_the_name_of_another_format(fail, name):
    samples.linear()
    samples.table(y=LABELS)
    assert "Use the ending .onnx" in fail(f"fit model.onnx data.csv --target y -o {name}")
