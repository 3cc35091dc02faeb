import onnx
import pytest

from onnxtrain.autodiff import export_gradient_graph
from tests.autodiff.oracles import assert_close, results

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


def assert_matches_autograd(path, module, loss_fn, x, labels, **fed):
    found = results(onnx.load(path), input=x.numpy(), labels=labels.numpy(), **fed)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    output = module(x)
    loss = loss_fn(output, labels)
    gradients = torch.autograd.grad(loss, list(trained.values()))
    assert list(found) == ["output", "loss", *(f"{name}_grad" for name in trained)]
    for actual, expected in zip(found.values(), (output, loss, *gradients), strict=True):
        assert_close(actual, expected.detach().numpy())


@pytest.mark.slow
def test_gradients_match_autograd(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.ReLU(), nn.Linear(6, 3))
    module[3].bias.requires_grad_(False)
    x, labels, path = torch.randn(7, 4), torch.arange(7) % 3, tmp_path / "gradient.onnx"
    export_gradient_graph(module, nn.CrossEntropyLoss(), x[:1], labels[:1], path, opset_version=12)
    assert module.training
    assert_matches_autograd(path, module, nn.CrossEntropyLoss(), x, labels)

    module[0].weight.data *= 2
    fed = {"0.weight": module[0].weight.detach().numpy()}
    assert_matches_autograd(path, module, nn.CrossEntropyLoss(), x, labels, **fed)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_batch_normalization_follows_the_mode(training, tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1)
    module = nn.Sequential(*layers).train(training)
    x, labels, path = torch.randn(5, 1, 4, 4), torch.randn(5, 1), tmp_path / "gradient.onnx"
    export_gradient_graph(module, nn.MSELoss(), x[:2], labels[:2], path)
    assert not module[1].running_mean.any()
    assert_matches_autograd(path, module, nn.MSELoss(), x, labels)


def test_nothing_to_train(tmp_path):
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        export_gradient_graph(nn.ReLU(), nn.MSELoss(), *torch.ones(2, 2, 1), tmp_path / "g.onnx")
