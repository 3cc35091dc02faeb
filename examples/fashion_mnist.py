"""Train an MLP on Fashion-MNIST, and run the trained file on plain onnxruntime.

The data is Zalando Research's (Xiao, Rasul and Vollgraf, 2017; MIT licence). Get it with
``apt-get install dataset-fashion-mnist``, or set FASHION_MNIST to a folder with its four files.
"""

import gzip
import os
from pathlib import Path

import numpy as np


def load():
    """X_train, y_train, X_test, y_test, with images as uint8 arrays of shape [N, 28, 28]."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing.\n{__doc__}")

    def read(name, header):
        content = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return (
        read("train-images-idx3", 16).reshape(-1, 28, 28),
        read("train-labels-idx1", 8).astype(int),
        read("t10k-images-idx3", 16).reshape(-1, 28, 28),
        read("t10k-labels-idx1", 8).astype(int),
    )


def pixels(images):
    """Flat rows of numbers from 0 to 1."""
    return images.reshape(len(images), -1) / np.float32(255)


def main():
    import onnx
    import onnxruntime
    from sklearn.neural_network import MLPClassifier

    from onnxtrain import OrtGradientForwardBackwardOptimizer

    X_train, y_train, X_test, y_test = load()
    trainer = OrtGradientForwardBackwardOptimizer(
        MLPClassifier((256, 128)), batch_size=128, max_iter=5, random_state=0, verbose=1
    )
    trainer.fit(pixels(X_train), y_train)
    print(f"Test accuracy: {trainer.score(pixels(X_test), y_test):.2%}")

    onnx.save(trainer.get_trained_onnx(), "fashion_mlp.onnx")
    labels, _ = onnxruntime.InferenceSession("fashion_mlp.onnx").run(None, {"X": pixels(X_test)})
    same = (labels == trainer.predict(pixels(X_test))).sum()
    print(f"Plain onnxruntime gives the same label for {same} of {len(labels)} images")


if __name__ == "__main__":
    main()
