"""A DataLoader turns rows that are lists into a list of columns, which must not pass for rows."""

import numpy as np
import pytest

from onnxtrain.data.loaders import Loader

torch = pytest.importorskip("torch")

ROW, LIST = np.zeros(3), [1, 2, 3, 4]


@pytest.mark.parametrize("size", [1, 4, 8])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((LIST, 0), "tensors as X,"),
        (({"ids": LIST}, 0), r"tensors as X\['ids'\]"),
        ((ROW, LIST), "tensors as y,"),
        ((ROW, [LIST] * 4), "tensors as y,"),
        ((ROW, {"a": 0, "b": LIST}), r"tensors as y\['b'\]"),
        ((ROW, list("BIOO")), "tuples as y,"),
    ],
)
def test_columns_are_refused_whatever_hands_them_on(row, message, size):
    batches = list(torch.utils.data.DataLoader([row] * 8, size))
    with pytest.raises(ValueError, match=message):
        next(Loader(batches, "batches").read(0))


def test_text_that_may_be_rows_or_columns_is_refused():
    rows = [("a", "b"), ("c", "d"), ("e", "f")]
    assert len(next(Loader([(rows, [0, 1, 0])], "batches").read(0)).X) == 3
    with pytest.raises(ValueError, match="tuples as X,"):
        next(Loader([(rows[:2], [0, 1])], "batches").read(0))


def test_targets_that_were_ragged_may_later_be_square():
    targets = [[[1]], [[1], [2, 3]], [[1, 2], [3, 4]]]
    batches = [(torch.zeros(len(y), 3), [torch.tensor(row) for row in y]) for y in targets]
    read = Loader(batches, "batches").read(0)
    assert [[row.tolist() for row in batch.y] for batch in read] == targets
