"""Quantize a small CNN's weights to 4 bits, and win back the accuracy by training the file itself.

The network is that of fashion_cnn.py, and the data is described in fashion_mnist.py.
"""

import os

import numpy as np
import onnxruntime
from fashion_cnn import build_cnn, scaled
from fashion_mnist import load
from onnxruntime import quantization

from onnxtrain import OrtClassifier


class Calibration(quantization.CalibrationDataReader):
    """The images from which the quantizer takes the range of each activation."""

    def __init__(self, images: np.ndarray) -> None:
        self.batches = iter(np.array_split(images, 10))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": batch} for batch in self.batches), None)


def quantize(source: str, target: str, images: np.ndarray) -> None:
    """onnxruntime's static quantization, with one scale for each tensor."""
    quantization.quantize_static(
        source,
        target,
        Calibration(images),
        op_types_to_quantize=["Conv", "Gemm", "Relu"],
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt4,
    )


def accuracy(path: str, images: np.ndarray, labels: np.ndarray) -> float:
    """That of a saved file, on plain onnxruntime."""
    (probabilities,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    return float(np.mean(probabilities.argmax(axis=1) == labels))


def main() -> None:
    X_train, y_train, X_test, y_test = load()
    X_train, X_test = scaled(X_train), scaled(X_test)
    trainer = OrtClassifier(build_cnn(), batch_size=64, max_iter=3, random_state=0)
    trainer.fit(X_train, y_train).save_trained_onnx("cnn_float.onnx")
    quantize("cnn_float.onnx", "cnn_int4.onnx", X_train[:1000])

    trainer = OrtClassifier(
        "cnn_int4.onnx", train_quantized=True, batch_size=64, max_iter=1, random_state=0
    )
    trainer.fit(X_train, y_train).save_trained_onnx("cnn_int4_trained.onnx")

    for path in ("cnn_float.onnx", "cnn_int4.onnx", "cnn_int4_trained.onnx"):
        print(f"{path}: {accuracy(path, X_test, y_test):.2%}, {os.path.getsize(path):,} bytes")


if __name__ == "__main__":
    main()
