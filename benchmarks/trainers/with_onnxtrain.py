"""onnxtrain on onnxruntime alone, as it is without the extra `jit`."""

import numpy as np
import onnxruntime
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.workloads import MINILM_ONNX, Grid, Workload, minilm_folder
from examples.fashion_cnn import build_cnn
from onnxtrain import DeviceError, LearningRateAdam, LearningRateSGD, OrtClassifier, OrtRegressor
from onnxtrain.graph import Builder
from onnxtrain.runtime import Device, Session


def start(device: str) -> str:
    g = Builder()
    x = g.input("x", np.float32, [1])
    try:
        session = Session.compile(g, {"x": x}, {"y": x + 1}, Device.parse(device))
    except DeviceError as error:
        raise RuntimeError(error) from error
    if session.run({"x": np.float32([2])}) != [3]:
        raise RuntimeError(f"Device '{device}' starts, but does not compute: 2 + 1 is not 3.")
    return f"onnxruntime {onnxruntime.__version__}"


class Trainer:
    jit: bool | str = False

    def __init__(
        self, workload: Workload, X: np.ndarray, y: np.ndarray, threads: int | None, device: str
    ) -> None:
        """`threads` is None: onnxtrain chooses for itself."""
        head = None
        if workload.is_mlp:
            kind = MLPRegressor if workload.regresses else MLPClassifier
            model = kind(hidden_layer_sizes=workload.model[1:-1], alpha=0)
        elif workload.model == "cnn":
            model = build_cnn()
        else:
            model, head = str(minilm_folder(MINILM_ONNX) / "onnx" / "model.onnx"), "append"
            X = {"input_ids": X, "attention_mask": np.ones_like(X), "token_type_ids": 0 * X}
        rule = LearningRateSGD if workload.optimizer == "sgd" else LearningRateAdam
        self.data = X, y
        self.estimator = (OrtRegressor if workload.regresses else OrtClassifier)(
            model,
            head=head,
            learning_rate=rule(workload.step_size, learning_rate="constant"),
            batch_size=workload.batch_size,
            tol=None,
            warm_start=True,
            random_state=0,
            n_threads=threads,
            device=device,
            jit=self.jit,
        )

    def train(self, epochs: int) -> float:
        return self.estimator.set_params(max_iter=epochs).fit(*self.data).train_losses_[-1]

    def search(self, grid: Grid, epochs: int) -> np.ndarray:
        estimator = self.estimator.set_params(max_iter=epochs, warm_start=False)
        names = "model__hidden_layer_sizes", "learning_rate__eta0"
        return grid.scores(estimator, *names, *self.data)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.estimator.predict(X)
