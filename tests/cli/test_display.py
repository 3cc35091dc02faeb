import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import LossCurveDisplay, OrtRegressor
from tests.cli.samples import X

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def _no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def legend(display):
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


def test_the_curves_of_a_pipeline():
    last = OrtRegressor(learning_rate=0.1, max_iter=5, early_stopping=True)
    pipeline = make_pipeline(StandardScaler(), last).fit(X, X[:, 0])
    display = LossCurveDisplay.from_estimator(pipeline, name="SGD", lw=3)
    training, validation = display.lines_
    np.testing.assert_array_equal(training.get_data(), [range(1, 6), last.train_losses_])
    np.testing.assert_array_equal(validation.get_ydata(), last.validation_losses_)
    assert training.get_linewidth() == 3
    assert legend(display) == ["Training (SGD)", "Validation (SGD)"]


def test_displays_share_axes():
    first = LossCurveDisplay(train_losses=[3, 2]).plot()
    second = LossCurveDisplay(train_losses=[3, 2, 1], validation_losses=[2]).plot(
        first.ax_, name="b"
    )
    assert second.figure_ is first.figure_
    assert legend(second) == ["Training", "Training (b)", "Validation (b)"]
    assert list(second.lines_[1].get_xdata()) == [3]


@pytest.mark.parametrize(("last", "scale"), [(0.5, "linear"), (1e-3, "log"), (0, "linear")])
def test_the_scale_suits_the_range(last, scale):
    assert LossCurveDisplay(train_losses=[1, last]).plot().ax_.get_yscale() == scale


def test_it_needs_a_fitted_estimator_of_ours():
    with pytest.raises(NotFittedError):
        LossCurveDisplay.from_estimator(OrtRegressor())
    with pytest.raises(TypeError, match="not Ridge"):
        LossCurveDisplay.from_estimator(Ridge().fit(X, X[:, 0]))
