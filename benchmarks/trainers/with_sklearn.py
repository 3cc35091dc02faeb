import warnings

from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from threadpoolctl import threadpool_limits

warnings.simplefilter("ignore", ConvergenceWarning)


class Trainer:
    def __init__(self, workload, X, y, threads):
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

    def train(self, epochs):
        return self.estimator.set_params(max_iter=epochs).fit(*self.data).loss_

    def predict(self, X):
        return self.estimator.predict(X)
