"""Small models for the jobs' tests, each with its twin in PyTorch."""

import numpy as np

from tests.support import normal, parse, require_extra

X = normal(100, 4)
SHAPES = np.array(["disc", "ring", "star"])[(X @ normal(4, 3)).argmax(1)]
SIZES = X @ normal(4, 2) + 1
Y = {"shape": SHAPES, "size": SIZES}


def two_heads(trunk="h = Tanh(s)", rows="N", **more):
    return parse(
        f"""net (float[{rows}, 4] x) => (float[{rows}, 3] shape, float[{rows}, 2] size) {{
            s = Gemm(x, w, b) {trunk}
            z = Gemm(h, w_shape, b_shape) shape = Softmax(z) size = Gemm(h, w_size, b_size)
        }}""",
        w=normal(4, 6) / 2,
        b=normal(6) / 10,
        w_shape=normal(6, 3) / 2,
        b_shape=normal(3) / 10,
        w_size=normal(6, 2) / 2,
        b_size=normal(2) / 10,
        **more,
    )


def encoder(opset=21):
    """It gives a vector for each token, and so for padding too."""
    return parse(
        """net (int64[N, L] ids, int64[N, L] attention_mask) => (float[N, L, 6] hidden) {
            e = Gather(table, ids) p = MatMul(e, w) s = Add(p, b) hidden = Tanh(s)
        }""",
        opset,
        table=normal(20, 5),
        w=normal(5, 6) / 2,
        b=normal(6) / 10,
    )


def tagger():
    """It gives scores for each position of a sequence of any length."""
    return parse(
        """net (float[N, L, 4] x) => (float[N, L, 3] y) {
            p = MatMul(x, w1) h = Tanh(p) q = MatMul(h, w2) z = Add(q, b2) y = Softmax(z)
        }""",
        w1=normal(4, 5) / 2,
        w2=normal(5, 3) / 2,
        b2=normal(3) / 10,
    )


def sequences(n_rows, length):
    x = normal(n_rows, length, 4)
    return x, (x @ normal(4, 3)).argmax(-1)


def texts(n_rows, length, seed=0):
    rng = np.random.default_rng([seed, n_rows, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (n_rows, 1))
    return {"ids": rng.integers(0, 20, (n_rows, length)), "attention_mask": mask.astype(np.int64)}


def follow_in_pytorch(model, loss_of, batches, rate):
    """Take an Adam step on ``loss_of(torch, weights, batch)`` for each batch.

    Returns each step's loss, and the last weights.
    """
    require_extra("torch")
    import torch
    from onnx.numpy_helper import to_array

    def tensors(part):
        if isinstance(part, dict):
            return {name: tensors(member) for name, member in part.items()}
        return torch.tensor(part)

    weights = {
        t.name: torch.tensor(to_array(t), requires_grad=True) for t in model.graph.initializer
    }
    optimizer, losses = torch.optim.Adam(weights.values(), rate), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(torch, weights, [*map(tensors, batch)])).backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), {name: w.detach().numpy() for name, w in weights.items()}


def assert_weights(estimator, weights, atol=1e-4):
    assert estimator.trained_coef_.keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_allclose(estimator.trained_coef_[name], weight, atol=atol, rtol=0)


def cut(size, *parts):
    """Cut arrays, or dicts of them, into batches."""

    def rows(part, start):
        if isinstance(part, dict):
            return {name: rows(member, start) for name, member in part.items()}
        return part[start : start + size]

    first = next(iter(parts[0].values())) if isinstance(parts[0], dict) else parts[0]
    return [tuple(rows(part, at) for part in parts) for at in range(0, len(first), size)]


class Crash(Exception):
    pass


class Epochs:
    """A loader without a length, which shuffles by the epoch and may fail in one."""

    def __init__(self, batches, fails_in=None):
        self.batches, self.fails_in, self.read = batches, fails_in, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.read.append(self.epoch)
        for number in np.random.default_rng(self.epoch).permutation(len(self.batches)):
            yield self.batches[number]
            if self.epoch == self.fails_in:
                raise Crash
