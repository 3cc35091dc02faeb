"""``predict --keep`` copies a Parquet column exactly."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

from tests.cli import samples
from tests.cli.samples import X, columns_of

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

PREDICT = "predict model.onnx data.parquet --features [abc]"
NOON, IN_INDIA = datetime(2024, 1, 2, 12, tzinfo=UTC), "2024-01-02 17:30:00.000+0530"
PRICE = "12345678901234567890.10"
#: Each column, and its cells in a text file.
KEPT = {
    "id": (pa.array([2**62 + 1, None]), [str(2**62 + 1), ""]),
    "unsigned": (pa.array([2**64 - 1, 0], pa.uint64()), [str(2**64 - 1), "0"]),
    "flag": (pa.array([True, None]), ["true", ""]),
    "float": (pa.array([0.1, None]), ["0.1", ""]),
    "price": (pa.array([Decimal(PRICE), Decimal("0.10")]), [PRICE, "0.10"]),
    "zoned": (pa.array([NOON] * 2, pa.timestamp("ms", "+05:30")), [IN_INDIA] * 2),
    "day": (pa.array([date(2024, 1, 2), None]), ["2024-01-02", ""]),
    "hour": (pa.array([time(1, 2)] * 2, pa.time32("ms")), ["01:02:00.000"] * 2),
    "map": (pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())), ['[["k", 1]]', "[]"]),
    "struct": (pa.array([{"p": Decimal("1.50")}, None]), ['{"p": "1.50"}', ""]),
    "ragged": (pa.array([[1], [2**62 + 1, None]]), ["[1]", f"[{2**62 + 1}, null]"]),
    "kind": (pa.array(["=1", None]).dictionary_encode(), ["'=1", ""]),
    "note": (pa.array(["=1", None], pa.large_string()), ["'=1", ""]),
    "bytes": (pa.array([b"=1", b"\xff\0"]), ["'=1", "0xff00"]),
    "nothing": (pa.nulls(2), ["", ""]),
}  # fmt: skip
if hasattr(pa, "uuid"):
    KEPT["uuid"] = pa.array([UUID(int=7).bytes] * 2, pa.uuid()), [str(UUID(int=7))] * 2


@pytest.fixture(autouse=True)
def _files(_in_empty_folder):
    samples.linear(width=1)
    columns = {name: values for name, (values, _) in KEPT.items()} | {"pair": [[1, 2], [3, 4]]}
    parquet.write_table(pa.table(dict(zip("abc", X[:2].T, strict=True)) | columns), "data.parquet")


def test_parquet_gets_the_same_types_and_values(succeed):
    succeed(f"{PREDICT} --keep * -o out.parquet")
    result = parquet.read_table("out.parquet").drop_columns("prediction")
    assert result.equals(parquet.read_table("data.parquet"))


def test_text_gets_every_digit(succeed):
    found = columns_of(succeed(f"{PREDICT} --keep *").out)
    assert {name: found[name] for name in KEPT} == {name: KEPT[name][1] for name in KEPT}
    assert (found["pair_0"], found["pair_1"]) == (["1", "3"], ["2", "4"])


def test_npz_gets_text_where_numpy_has_no_such_type(succeed, fail):
    names = ["unsigned", "float", "price", "zoned", "day", "map", "pair"]
    succeed(f"{PREDICT} -o out.npz " + " ".join(f"--keep {name}" for name in names))
    with np.load("out.npz") as result:
        assert result["unsigned"].tolist() == [2**64 - 1, 0]
        np.testing.assert_array_equal(result["float"], [0.1, np.nan])
        assert result["price"].tolist() == [PRICE, "0.10"]
        assert result["zoned"].tolist() == KEPT["zoned"][1]
        assert result["day"].tolist() == [date(2024, 1, 2), None]
        assert json.loads(result["map"][0]) == [["k", 1]]
        assert result["pair"].tolist() == [[1, 2], [3, 4]]
    assert "row 2, column 'id': the value is missing" in fail(f"{PREDICT} --keep id -o out.npz")


def test_pandas_reads_kept_columns_as_it_wrote_them(succeed):
    pd = pytest.importorskip("pandas")
    data = pd.DataFrame(X[:2], pd.Index([9, 4], name="key"), list("abc"))
    data["id"] = pd.array([2**62 + 1, None], "Int64")
    data["grade"] = pd.Categorical(["x", "y"], ["y", "x"], ordered=True)
    data.to_parquet("data.parquet")
    succeed(f"{PREDICT} --keep key --keep id --keep grade -o out.parquet")
    result = pd.read_parquet("out.parquet").drop(columns="prediction")
    pd.testing.assert_frame_equal(result, data[["id", "grade"]].reset_index())
