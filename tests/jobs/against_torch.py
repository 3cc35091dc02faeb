"""Twenty steps of one small network, here and in PyTorch."""

import numpy as np
from onnx import numpy_helper

from onnxtrain import LearningRateSGD
from tests.support import normal, parse, require_extra

#: Four epochs of five batches, for 28 rows.
TWENTY_STEPS = {
    "learning_rate": LearningRateSGD(0.1, learning_rate="constant"),
    "batch_size": 6,
    "max_iter": 4,
    "shuffle": False,
    "tol": None,
}


def two_layers(ending="y = Identity(z)", width=4, axes="N, T", out=None, dtype=np.float32):
    """A network on the last axis of x, of size 3. Its scores z go on to `ending`."""
    kind = "float" if dtype == np.float32 else "double"
    shapes = {"w1": (3, 6), "w2": (6, width), "b": (width,)}
    return parse(
        f"""net ({kind}[{axes}, 3] x) => ({kind}[{out or f"{axes}, {width}"}] y) {{
            p = MatMul(x, w1) h = Tanh(p) q = MatMul(h, w2) z = Add(q, b) {ending}
        }}""",
        **{name: normal(*shape, dtype=dtype) / 2 for name, shape in shapes.items()},
    )


def import_torch():
    require_extra("torch")
    import torch

    return torch


def assert_follows_torch(trainer, X, y, row_losses):
    """Compare a fit by `TWENTY_STEPS`. `row_losses` takes PyTorch's z, and those rows of `y`."""
    torch = import_torch()
    w = {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor), requires_grad=True)
        for tensor in trainer.model.graph.initializer
    }
    optimizer, curve = torch.optim.SGD(w.values(), lr=0.1), np.zeros(4)
    batches = [*zip(torch.tensor(X).split(6), torch.tensor(y).split(6), strict=True)]
    assert len(batches) == 5
    for epoch in range(4):
        for x, target in batches:
            optimizer.zero_grad()
            losses = row_losses(torch.tanh(x @ w["w1"]) @ w["w2"] + w["b"], target)
            (losses.sum() / len(x)).backward()
            optimizer.step()
            curve[epoch] += losses.sum().item() / len(X)
    np.testing.assert_allclose(trainer.train_losses_, curve, rtol=1e-4)
    for name, weight in w.items():
        np.testing.assert_allclose(trainer.trained_coef_[name], weight.detach(), rtol=0, atol=1e-4)
