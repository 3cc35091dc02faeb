"""Record Paddle models with Paddle2ONNX: ``python -m tests.exporters.record_paddle``.

It needs paddlepaddle, paddle2onnx and packaging. The fixtures are from PaddlePaddle 3.3 and
Paddle2ONNX 2.1.
"""

import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from tests.exporters.recording import (
    N_CLASSES,
    N_ROWS,
    N_STEPS,
    N_TOKENS,
    STEP_SIZE,
    Recording,
    draw_inputs,
    draw_labels,
)


def cnn():
    return nn.Sequential(
        nn.Conv2D(2, 4, 3, padding=1), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2),
        nn.Flatten(), nn.Dropout(), nn.Linear(64, N_CLASSES),
    )  # fmt: skip


def normalizations():
    """The exporter makes up a scale and a bias for each of these."""
    plain = {"weight_attr": False, "bias_attr": False}
    return nn.Sequential(
        nn.Conv2D(2, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(4), nn.InstanceNorm2D(4, **plain),
        nn.Flatten(), nn.Linear(144, 5), nn.LayerNorm(5, **plain), nn.Tanh(),
        nn.BatchNorm1D(5, **plain), nn.Linear(5, N_CLASSES),
    )  # fmt: skip


class Constants(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(128, 2), nn.Linear(2, N_CLASSES)
        self.register_buffer("offset", paddle.randn([2]))

    def forward(self, x):
        h = self.first(x.flatten(1)) * paddle.to_tensor([1.0, 2.0]) + paddle.full([2], 0.5)
        return self.last(paddle.tanh(h + self.offset))


class Mobile(nn.Layer):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2D(2, 4, 1), nn.Hardswish())
        self.depthwise = nn.Sequential(nn.Conv2D(4, 4, 3, padding=1, groups=4), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Conv2D(4, 4, 1), nn.Hardsigmoid())
        self.last = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, N_CLASSES))

    def forward(self, x):
        x = self.expand(x)
        h = self.depthwise(x)
        return self.last(x + h * self.gate(h))


class UNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2D(2, 4, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(nn.AvgPool2D(2), nn.Conv2D(4, 5, 3, padding=1), nn.ELU())
        self.up, self.last = nn.Conv2DTranspose(5, 2, 2, 2), nn.Conv2D(6, N_CLASSES, 1)

    def forward(self, x):
        fine = self.fine(x)
        joined = paddle.concat([fine, self.up(self.coarse(fine))], axis=1)
        return self.last(joined).transpose([0, 2, 3, 1])


class Tagger(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.last = nn.Embedding(N_TOKENS, 5), nn.Linear(8, N_CLASSES)
        self.recur = layer(5, 4, direction="bidirect")

    def forward(self, x):
        return self.last(self.recur(self.embed(x))[0])


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.last = nn.Embedding(N_TOKENS, 8), nn.Linear(8, N_CLASSES)
        layer = nn.TransformerEncoderLayer(8, 2, 10, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        return self.last(self.encoder(self.embed(x)).mean(1))


def export(model, shape, dtype):
    with tempfile.TemporaryDirectory() as folder:
        signature = [paddle.static.InputSpec([None, *shape], dtype)]
        paddle.onnx.export(model, f"{folder}/model", signature, opset_version=17)
        return Path(folder, "model.onnx").read_bytes()


def record(make, shape, dtype):
    paddle.seed(0)
    model, twin = make(), make()  # Exporting turns a layer into a static program.
    twin.set_state_dict(model.state_dict())
    model.eval()
    twin.eval()
    if isinstance(model, Tagger):
        model.train()  # Recurrent layers have a backward pass only in this mode.

    X = draw_inputs(shape, dtype)
    x = paddle.to_tensor(X)
    y = draw_labels(model(x).shape[1:-1])
    optimizer, losses = paddle.optimizer.SGD(STEP_SIZE, model.parameters()), []
    for _ in range(N_STEPS):
        loss = nn.functional.cross_entropy(model(x), paddle.to_tensor(y), reduction="sum") / N_ROWS
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return Recording(export(twin, shape, dtype), X, y, np.array(losses), model(x).numpy())


if __name__ == "__main__":
    images = {
        "cnn": cnn,
        "normalizations": normalizations,
        "constants": Constants,
        "mobile": Mobile,
        "unet": UNet,
    }
    tokens = {
        "lstm_tagger": lambda: Tagger(nn.LSTM),
        "gru_tagger": lambda: Tagger(nn.GRU),
        "transformer": Transformer,
    }
    for makers, shape, dtype in [(images, (2, 8, 8), "float32"), (tokens, (6,), "int64")]:
        for name, make in makers.items():
            record(make, shape, dtype).save(f"paddle_{name}")
