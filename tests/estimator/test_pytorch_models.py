"""PyTorch's exports train as the modules do, from the same weights and batches."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest

from onnxtrain import LearningRateSGDNesterov, OrtClassifier
from onnxtrain.model.inspection import inspect_model
from tests.support import normal, run

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

BATCH, STEPS, CLASSES, WORDS = 6, 20, 3, 11
ROWS = 2 * BATCH + 3


def convolution(inputs, outputs, size, activation, **options):
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            convolution(2, 4, 3, nn.ReLU()),
            nn.MaxPool2d(2),
            convolution(4, 4, 3, nn.ReLU(), stride=2),
        )
        self.classifier = nn.Sequential(
            nn.Linear(16, 4), nn.BatchNorm1d(4, momentum=0.3), nn.Tanh(), nn.Linear(4, CLASSES)
        )

    def forward(self, x):
        return self.classifier(self.features(x).view(x.size(0), -1))


class MobileBlock(nn.Module):
    """An inverted residual with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.stem = convolution(2, 4, 3, nn.Hardswish(), stride=2)
        self.expand = convolution(4, 8, 1, nn.ReLU6())
        self.depthwise = convolution(8, 8, 3, nn.SiLU(), groups=8)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 1)
        )
        self.project = convolution(8, 4, 1, nn.Identity())
        self.classifier = nn.Linear(4, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        wide = self.depthwise(self.expand(x))
        x = x + self.project(wide * functional.hardsigmoid(self.gate(wide)))
        return self.classifier(x.mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.ReLU()
        )
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.InstanceNorm2d(4), nn.PReLU(4)
        )
        self.bottom = nn.Sequential(
            nn.AvgPool2d(2),
            nn.Conv2d(4, 4, 3, padding=1),
            nn.GroupNorm(2, 4),
            nn.LeakyReLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.classifier = nn.Conv2d(8, CLASSES, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(top)
        up = self.up(torch.cat([middle, self.bottom(middle)], 1))
        return self.classifier(torch.cat([top, up], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 4)
        self.lstm = nn.LSTM(4, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.classifier = nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.classifier(self.lstm(self.embedding(x))[0])


class Encoder(nn.Module):
    """Its two layers start as copies of each other, as nn.TransformerEncoder makes them."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.positions = nn.Parameter(torch.randn(1, 5, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.classifier = nn.Linear(8, CLASSES)

    def forward(self, x):
        hidden = self.encoder(self.embedding(x) + self.positions, src_key_padding_mask=x == 0)
        return self.classifier(hidden[:, 0])


def data_for(architecture):
    rng = np.random.default_rng(0)
    if architecture in (Tagger, Encoder):
        X = rng.integers(1, WORDS, (ROWS, 5))
        X[::2, 3:] = 0
    else:
        X = normal(ROWS, 2, 8, 8)
    if architecture is Tagger:
        return X, np.where(X > 0, X % CLASSES, -100)
    return X, rng.integers(0, CLASSES, (ROWS, 8, 8) if architecture is UNet else ROWS)


def make(architecture, fresh):
    """Unless it is `fresh`, no two tensors are equal, as after training."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = architecture().eval()
    for tensor in () if fresh else module.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    return module


def export(module, X, dynamo=False, batch=None, fold=None):
    """`batch` is the fixed batch size, if any. `fold` merges BatchNormalization into Conv."""
    if fold is None:
        fold = not any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())
    example = (torch.from_numpy(X[: batch or 2]),)
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = None if batch else [{0: "rows"}]
            return torch.onnx.export(
                module, example, dynamic_shapes=shapes, optimize=fold, verbose=False
            ).model_proto
        torch.onnx.export(
            module,
            example,
            file := io.BytesIO(),
            dynamo=False,
            do_constant_folding=fold,
            input_names=["x"],
            dynamic_axes=None if batch else {"x": {0: "rows"}},
        )
    return onnx.load_from_string(file.getvalue())


def torch_losses(module, X, y, batches):
    """Train `module`, and return the loss ahead of each step."""
    optimizer = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)
    losses = []
    for rows in batches:
        scores = module(torch.from_numpy(X[rows]))
        scores = scores.transpose(1, 2) if isinstance(module, Tagger) else scores
        total = functional.cross_entropy(scores, torch.from_numpy(y[rows]), reduction="sum")
        optimizer.zero_grad()
        (loss := total / len(rows) / y[0].size).backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses) * y[0].size


def trainer_for(model, y, **options):
    # A row's loss is the sum over its positions, where PyTorch takes their mean.
    rate = LearningRateSGDNesterov(0.01 / y[0].size, learning_rate="constant", nesterov=False)
    return OrtClassifier(
        model, learning_rate=rate, batch_size=BATCH, shuffle=False, tol=None, n_threads=1, **options
    )


def assert_follows(module, model, X, y, train_mode=False, **options):
    """Take single steps, then an epoch whose last batch is short. Returns both trained models."""
    steps = np.resize(np.arange(ROWS), (STEPS, BATCH))
    epoch = np.split(np.arange(ROWS), range(BATCH, ROWS, BATCH))
    module = copy.deepcopy(module).train(train_mode)
    losses = torch_losses(module, X, y, [*steps, *epoch])
    expected = [*losses[:STEPS], np.average(losses[STEPS:], weights=[len(r) for r in epoch])]

    trainer = trainer_for(model, y, train_mode=train_mode, max_iter=1, warm_start=True, **options)
    for rows in steps:
        trainer.partial_fit(X[rows], y[rows], classes=range(CLASSES))
    trainer.fit(X, y)
    np.testing.assert_allclose(trainer.train_losses_, expected, rtol=1e-4)

    scores = module.eval()(torch.from_numpy(X)).detach().numpy()
    by_class = np.moveaxis(scores, 1, -1) if isinstance(module, UNet) else scores
    np.testing.assert_allclose(trainer.decision_function(X), by_class, atol=1e-4)
    trained = trainer.get_trained_onnx()
    rows = trained.graph.input[0].type.tensor_type.shape.dim[0].dim_value or ROWS
    np.testing.assert_allclose(run(trained, X[:rows])[0], scores[:rows], atol=1e-4)
    return module, trained


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


ARCHITECTURES = [Cnn, MobileBlock, UNet, Tagger, Encoder]
EXPORTERS = [
    pytest.param(False, id="torchscript"),
    pytest.param(True, id="dynamo", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize(("fresh", "batch"), [(True, None), (False, 1)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_follows_pytorch(architecture, fresh, batch, dynamo):
    module, (X, y) = make(architecture, fresh), data_for(architecture)
    model = export(module, X, dynamo, batch)
    if dynamo and fresh and architecture is Encoder:
        # The exporter's optimizer removes a Gemm's bias if it is zero, so the file has none.
        for layer in module.encoder.layers:
            layer.self_attn.out_proj.bias.requires_grad = False
    assert_follows(module, model, X, y, train_mode=True)


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("train_mode", [False, True])
def test_running_statistics_move_only_in_train_mode(train_mode, dynamo):
    module, (X, y) = make(Cnn, fresh=False), data_for(Cnn)
    model = export(module, X, dynamo, batch=2)
    module, trained = assert_follows(module, model, X, y, train_mode)
    expected = {name: x.numpy() for name, x in module.named_buffers() if "running" in name}
    assert len(expected) == 6
    for name, statistic in expected.items():
        np.testing.assert_allclose(initializers(trained)[name], statistic, atol=1e-5)
        unchanged = initializers(trained)[name].tobytes() == initializers(model)[name].tobytes()
        assert unchanged != train_mode


class Sharing(nn.Module):
    """Two equal layers that are each applied twice, two that share a kernel, and a buffer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        self.second = copy.deepcopy(self.first)
        self.register_buffer("offset", torch.randn(8))
        self.left, self.right = nn.Linear(8, CLASSES), nn.Linear(8, CLASSES)
        self.right.weight = self.left.weight

    def forward(self, x):
        x = self.second(self.second(self.first(self.first(x.flatten(1, 2))))) + self.offset
        return self.left(x[:, 0]) + self.right(x[:, 1]).tanh()


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("fresh", [True, False])
def test_shared_weights_stay_shared_and_equal_ones_do_not(fresh, dynamo):
    module, (X, y) = make(Sharing, fresh), data_for(Sharing)
    model = export(module, X, dynamo)
    if not dynamo:  # That exporter writes a buffer as it writes a parameter.
        module.offset = nn.Parameter(module.offset)
    assert_follows(module, model, X, y)


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_pattern_matches_the_modules_own_names(dynamo):
    module, (X, _) = make(Encoder, fresh=False), data_for(Encoder)
    model = export(module, X, dynamo)
    chosen = inspect_model(model, "encoder.layers.1.*").trained
    expected = [p.numel() for p in module.encoder.layers[1].parameters()]
    assert sorted(map(np.prod, chosen.values())) == sorted(expected)
    assert list(inspect_model(model, "*.0.linear1.weight").trained.values()) == [(8, 16)]


@pytest.mark.parametrize("batch", [None, 2])
def test_the_last_layers_follow_pytorch_from_cached_features_and_masks(batch):
    module, (X, y) = make(Encoder, fresh=False), data_for(Encoder)
    model = export(module, X, batch=batch)
    for name, parameter in module.named_parameters():
        parameter.requires_grad = name.startswith(("encoder.layers.1", "classifier"))
    assert_follows(module, model, X, y, weights_to_train=5)


def test_folded_normalization_leaves_train_mode_nothing_to_do():
    module, (X, y) = make(MobileBlock, fresh=False), data_for(MobileBlock)
    model = export(module, X, fold=True)
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    plain, training = (
        trainer_for(model, y, max_iter=2, train_mode=mode).fit(X, y) for mode in (False, True)
    )
    np.testing.assert_array_equal(plain.train_losses_, training.train_losses_)


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_new_head_keeps_the_upsampling_and_the_exporters_constants(dynamo):
    module = make(UNet, fresh=False)
    module = nn.Sequential(module, nn.Upsample(size=(16, 16), mode="bilinear")).eval()
    X, y = data_for(UNet)[0], np.resize(np.arange(5), (ROWS, 16, 16))
    model = export(module, X, dynamo, batch=1)
    trainer = trainer_for(model, y, head="replace", max_iter=1).fit(X, y)
    body = {name for name in inspect_model(model).trained if "classifier" not in name}
    assert set(trainer.trained_coef_) == body | {"head.weight", "head.bias"}
    chances = run(trainer.get_trained_onnx(), X[:1])[1]
    np.testing.assert_allclose(chances, trainer.predict_proba(X[:1]), atol=1e-5)
