"""The example runs, and the manual covers every name."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from onnxtrain import autodiff
from tests.autodiff.oracles import assert_close
from tests.support import require_extra

ROOT = Path(__file__).parents[2]


def test_saliency_example(tmp_path):
    require_extra("plot")
    main = runpy.run_path(str(ROOT / "examples" / "saliency.py"))["main"]
    classifier, images, saliency = main(tmp_path / "saliency.png")
    mlp = classifier.get_trained_sklearn()
    lit = images @ mlp.coefs_[0] + mlp.intercepts_[0] > 0
    assert_close(saliency, (mlp.coefs_[1].T[mlp.predict(images)] * lit) @ mlp.coefs_[0].T)
    assert np.mean(mlp.predict(images) == np.arange(10)) >= 0.9
    assert (tmp_path / "saliency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", autodiff.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(autodiff, name).__doc__
    assert f"`{name}" in (ROOT / "docs" / "gradients.md").read_text(encoding="utf-8")
