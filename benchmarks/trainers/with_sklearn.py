import warnings

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from threadpoolctl import threadpool_limits

from benchmarks.workloads import Grid, Workload

warnings.simplefilter("ignore", ConvergenceWarning)


def start(device: str) -> str:
    return sklearn.__version__


class Trainer:
    def __init__(
        self, workload: Workload, X: np.ndarray, y: np.ndarray, threads: int | None, device: str
    ) -> None:
        threadpool_limits(threads)
        self.data = X, y
        self.estimator = (MLPRegressor if workload.regresses else MLPClassifier)(
            hidden_layer_sizes=workload.model[1:-1],
            alpha=0,
            solver=workload.optimizer,
            momentum=0,
            nesterovs_momentum=False,
            learning_rate_init=workload.step_size,
            batch_size=workload.batch_size,
            n_iter_no_change=10**9,
            warm_start=True,
            random_state=0,
        )

    def train(self, epochs: int) -> float:
        return self.estimator.set_params(max_iter=epochs).fit(*self.data).loss_

    def search(self, grid: Grid, epochs: int) -> np.ndarray:
        estimator = self.estimator.set_params(max_iter=epochs, warm_start=False)
        return grid.scores(estimator, "hidden_layer_sizes", "learning_rate_init", *self.data)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.estimator.predict(X)
