"""Where the shape of y leaves it open which axis or column is which class."""

import pandas as pd
import pytest
from scipy.special import softmax

from onnxtrain import OrtClassifier
from tests.support import normal, parse, run


@pytest.mark.parametrize("length", ["T", 5])
@pytest.mark.parametrize("soft", [False, True])
def test_as_many_positions_as_classes_leave_a_convolutions_classes_first(length, soft):
    model = parse(
        f"net (float[N, 3, {length}] x) => (float[N, 5, {length}] z) {{ z = Conv(x, w) }}",
        w=normal(5, 3, 1) / 9,
    )
    x = normal(100, 3, 5)
    chances = softmax(3 * x.transpose(0, 2, 1) @ normal(3, 5), axis=-1)
    trainer = OrtClassifier(model, learning_rate=0.3, max_iter=60, tol=None)
    trainer.fit(x, chances if soft else chances.argmax(-1))
    (scores,) = run(trainer.get_trained_onnx(), x)
    assert (scores.argmax(1) == chances.argmax(-1)).mean() > 0.85


def test_columns_whose_names_are_not_the_classes_warn():
    x = normal(30, 3)
    with pytest.warns(UserWarning, match=r"'dog', 'cat', 'ant'.* by position"):
        OrtClassifier(max_iter=1).fit(x, pd.DataFrame(softmax(x, 1), columns=["dog", "cat", "ant"]))
