"""Train a network in a hand-written loop, on a loss that is computed in Python.

The loss is the pinball loss, whose minimum is a quantile: here the curve that 90% of the targets
lie below. Run it with ``python examples/own_loop.py [device]``.
"""

import sys

import numpy as np
from sklearn.neural_network import MLPRegressor

from onnxtrain import ElasticLearningPenalty, LearningRateAdam, OrtRegressor
from onnxtrain.autodiff import OrtGradientForwardBackward

QUANTILE = 0.9
N_EPOCHS, BATCH_SIZE = 40, 100


def pinball(predicted, expected):
    """The loss summed over the rows, and its gradient with respect to `predicted`."""
    slope = np.where(predicted > expected, 1 - QUANTILE, -QUANTILE)
    return np.sum(slope * (predicted - expected)), slope


def main(device="cpu"):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (2000, 1)).astype(np.float32)
    y = np.sin(2 * X) + rng.normal(0, 0.3, X.shape)

    # Any ONNX model will do. This one starts as a rough fit of the mean.
    start = OrtRegressor(MLPRegressor(hidden_layer_sizes=(32,)), max_iter=5, random_state=0)
    network = OrtGradientForwardBackward(start.fit(X, y.ravel()).get_trained_onnx(), device=device)
    rule = LearningRateAdam(0.02, learning_rate="cosine")
    penalty = ElasticLearningPenalty(l1=0, l2=1e-4)
    kernels = [w for name, w in network.weights.items() if "intercept" not in name]

    for epoch in range(N_EPOCHS):
        total = 0.0
        for rows in rng.permutation(len(X)).reshape(-1, BATCH_SIZE):
            (predicted,) = network.forward(X[rows], training=True)
            loss, slope = pinball(predicted.numpy(), y[rows])
            gradients = network.backward(slope)
            rule.update_all_weights(
                device, network.weights, gradients, BATCH_SIZE, epoch=epoch, n_epochs=N_EPOCHS
            )
            for index, kernel in enumerate(kernels):
                penalty.update_weights(index, device, kernel, eta=rule.step_size(epoch, N_EPOCHS))
            total += loss
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {total / len(X):.4f}")

    below = np.mean(y < network.forward(X)[0].numpy())
    print(f"{below:.1%} of the targets lie below the curve")
    return network.get_trained_onnx()


if __name__ == "__main__":
    main(*sys.argv[1:])
