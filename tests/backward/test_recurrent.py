"""Recurrent layers and lists, against onnxruntime's own kernels and against PyTorch."""

import numpy as np
import onnx
import pytest

from onnxtrain.graph import Builder
from tests.backward.blocking import blocking_ops
from tests.backward.cases.recurrent import CASES
from tests.backward.checking import differentiate
from tests.support import normal, run


@pytest.mark.parametrize("case", [case for case in CASES if "layout" not in case.nodes], ids=str)
def test_the_oracle_computes_what_onnxruntime_does(case):
    model, feeds = case.model()
    for value in model.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    outputs = run(model, **{name: array.astype(np.float32) for name, array in feeds.items()})
    for actual, expected in zip(outputs, case.oracle(feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_activation_without_its_parameters_is_refused():
    g = Builder()
    x, w = g.input("x", np.float32, (4, 2, 3)), g.input("w", np.float32, (1, 3, 3))
    y = g.RNN(x, w, w, hidden_size=3, activations=["ScaledTanh"])
    (reason,) = blocking_ops(g, [y], [w]).values()
    assert "ScaledTanh" in reason


def assert_follows_pytorch(torch, module, x, path, **options):
    """Export `module`, and compare its output and the gradients of its input and parameters."""
    x = torch.tensor(x, requires_grad=True)
    # Folding would rearrange the weights into tensors that PyTorch has no gradient for.
    plain = {"optimize": False} if options["dynamo"] else {"do_constant_folding": False}
    torch.onnx.export(module.eval(), (x,), path, input_names=["x"], **plain, **options)
    model, parameters = onnx.load(path), {"x": x, **dict(module.named_parameters())}
    y = module(x)
    seed = normal(*y.shape)
    y.backward(torch.tensor(seed))
    feeds = {name: value.detach().numpy() for name, value in parameters.items()}
    (output,), found = differentiate(model, feeds, [seed], dtype=np.float32)
    np.testing.assert_allclose(output, y.detach(), atol=1e-5)
    for name, value in parameters.items():
        np.testing.assert_allclose(found[name], value.grad, atol=1e-4, err_msg=name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_stacked_bidirectional_layers_follow_pytorch(kind, dynamo, tmp_path):
    torch = pytest.importorskip("torch")

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=True)

        def forward(self, x):
            y, final = self.layers(x)
            left, right = y.chunk(2, dim=-1)
            return torch.stack((left * right).unbind(1), 0) + final[-1].sum(0)

    torch.manual_seed(0)
    assert_follows_pytorch(torch, Tagger(), normal(2, 5, 3), tmp_path / "m.onnx", dynamo=dynamo)


@pytest.mark.filterwarnings("ignore")
def test_packed_sequences_follow_pytorch(tmp_path):
    torch = pytest.importorskip("torch")

    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.LSTM(3, 4, bidirectional=True)

        def forward(self, x):
            lengths = (x[:, :, 0] > 0).sum(0).clamp(min=1)
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            y, (final, _) = self.layer(packed)
            return torch.nn.utils.rnn.pad_packed_sequence(y)[0].sum(0) + torch.cat([*final], 1)

    torch.manual_seed(0)
    assert_follows_pytorch(torch, Packed(), normal(6, 4, 3), tmp_path / "m.onnx", dynamo=False)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_loop_follows_pytorch(tmp_path):
    torch = pytest.importorskip("torch")

    class Unrolled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def forward(self, x):
            h, outputs = x[0], []
            for t in range(x.size(0)):
                h = torch.tanh(self.layer(h) + x[t])
                if h.sum() > 0:
                    h = h * 0.5
                outputs.append(h)
            return torch.stack(outputs, 1)

    torch.manual_seed(0)
    module = torch.jit.script(Unrolled())
    assert_follows_pytorch(torch, module, normal(6, 2, 3), tmp_path / "m.onnx", dynamo=False)
