"""Small networks of the kinds that people train, as files of any opset."""

import functools
import io
import warnings

import numpy as np
import onnx
import pytest

from onnxtrain import OrtClassifier
from tests.support import normal, parse

torch = pytest.importorskip("torch")
nn = torch.nn

#: PyTorch's older exporter stops at the first. The second is the newest that onnxruntime loads.
NEWEST_EXPORTED, NEWEST = 20, 28
ROWS, WORDS, LENGTH, WIDTH = 6, 11, 5, 8
LABELS = np.arange(ROWS) % 3
TOKENS = np.random.default_rng(0).integers(WORDS, size=(ROWS, LENGTH))


def mlp():
    layers = nn.Linear(5, 4), nn.ELU(), nn.Linear(4, 4), nn.SELU(), nn.Linear(4, 4), nn.ReLU()
    return nn.Sequential(*layers, nn.Dropout(), nn.Linear(4, 3))


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(convolution(3, 4, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(convolution(4, 8, 3, 2), nn.ReLU(), convolution(8, 8, 3))
        self.shortcut = convolution(4, 8, 1, 2)
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.branch(x) + self.shortcut(x))


class Encoder(nn.Module):
    """One layer of BERT, with a mask for padding."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.projection, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.head = nn.Sequential(nn.Tanh(), nn.Dropout(), nn.Linear(WIDTH, 3))

    def forward(self, ids):
        x = self.words(ids) + self.positions(torch.arange(ids.shape[1]))
        parts = self.projection(x).split(WIDTH, 2)
        q, k, v = (part.view(ids.shape[0], -1, 2, WIDTH // 2).transpose(1, 2) for part in parts)
        hidden = (ids == 0).float()[:, None, None] * -1e4
        attended = (q @ k.transpose(2, 3) / 2 + hidden).softmax(3) @ v
        x = self.norms[0](x + self.merge(attended.transpose(1, 2).reshape(x.shape)))
        return self.head(self.norms[1](x + self.feed(x))[:, 0])


@functools.cache
def exported(architecture, opset):
    torch.manual_seed(0)
    module, example = architecture().eval(), torch.from_numpy(DATA[architecture][:2])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (example,),
            file := io.BytesIO(),
            dynamo=False,
            opset_version=opset,
            do_constant_folding=False,
            # Dropout and BatchNormalization stay in the file.
            training=torch.onnx.TrainingMode.PRESERVE,
            input_names=["x"],
            dynamic_axes={"x": {0: "rows"}},
        )
    return file.getvalue()


def from_pytorch(architecture, opset):
    model = onnx.load_from_string(exported(architecture, min(opset, NEWEST_EXPORTED)))
    # None of these networks' operators has changed since.
    model.opset_import[0].version = opset
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import))
    return model, DATA[architecture]


def decoder(opset):
    """One layer of Llama, in the operators that opset 23 added for it."""
    text = """g (int64[N,5] ids) => (float[N,3] y) {
        x = Gather(words, ids)  h = RMSNormalization(x, scale)
        q = MatMul(h, wq)  k = MatMul(h, wk)  v = MatMul(h, wv)
        shape = Shape(ids)  positions = Expand(counting, shape)
        rq = RotaryEmbedding<num_heads=2>(q, cos, sin, positions)
        rk = RotaryEmbedding<num_heads=1>(k, cos, sin, positions)
        a = Attention<is_causal=1, q_num_heads=2, kv_num_heads=1>(rq, rk, v)
        r = Add(x, a)  u = MatMul(r, up)  s = Sigmoid(u)  f = Mul(u, s)
        z = Gather<axis=1>(f, last)  y = MatMul(z, head) }"""
    sizes = {"words": (WORDS, 8), "wq": (8, 8), "wk": (8, 4), "wv": (8, 4), "up": (8, 8)}
    weights = {name: normal(*shape, seed=n) / 2 for n, (name, shape) in enumerate(sizes.items())}
    angles = normal(LENGTH, 2)
    weights |= {"head": normal(8, 3), "scale": 1 + normal(8) / 9}
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    return parse(text, opset, counting=np.arange(LENGTH), last=np.array(-1), **weights), TOKENS


def hybrid(opset):
    """Operators that have kernels only up to opset 21, ahead of some that came after it."""
    text = """g (float[N,3,16,16] x) => (float[N,3] y) {
        c = Conv<strides=[2,2], pads=[0,0,1,1]>(x, kernel)  i = InstanceNormalization(c, gain, bias)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(i)
        n = GroupNormalization<num_groups=2>(p, factor, offset)  h = RMSNormalization(n, scale)
        a = Attention(h, n, n)  f = Flatten(a)  y = MatMul(f, head) }"""
    names = "gain", "bias", "factor", "offset", "scale"
    weights = {name: 1 + normal(4, seed=n) / 9 for n, name in enumerate(names)}
    weights |= {"kernel": normal(4, 3, 3, 3), "head": normal(64, 3) / 8}
    return parse(text, opset, **weights), DATA[ResNet]


DATA = {mlp: normal(ROWS, 5), ResNet: normal(ROWS, 3, 16, 16), Encoder: TOKENS}
#: For each network, what gives its file and its X, and the oldest opset that can hold it.
NETWORKS = {
    "mlp": (functools.partial(from_pytorch, mlp), 7),
    "resnet": (functools.partial(from_pytorch, ResNet), 7),
    "encoder": (functools.partial(from_pytorch, Encoder), 9),
    "decoder": (decoder, 23),
    "hybrid": (hybrid, 23),
}


def fit(name, opset, **options):
    model, X = NETWORKS[name][0](opset)
    settings = {"learning_rate": "adam", "batch_size": 4, "max_iter": 2, "random_state": 0}
    return OrtClassifier(model, **settings | options).fit(X, LABELS)
