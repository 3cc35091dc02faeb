import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.workloads import MINILM_ONNX, minilm_folder
from examples.fashion_cnn import build_cnn
from onnxtrain import LearningRateAdam, LearningRateSGD, OrtClassifier, OrtRegressor


class Trainer:
    def __init__(self, workload, X, y, threads):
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
        )

    def train(self, epochs):
        return self.estimator.set_params(max_iter=epochs).fit(*self.data).train_losses_[-1]

    def predict(self, X):
        return self.estimator.predict(X)
