"""Write a small CNN with onnx alone, and train it on Fashion-MNIST from random weights."""

import numpy as np
import onnx
import onnxruntime
from fashion_mnist import load

from onnxtrain import OrtClassifier

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
cnn (float[N, 1, 28, 28] images) => (float[N, 10] probabilities) {
    conv1 = Conv<pads=[2, 2, 2, 2], strides=[2, 2]>(images, w1, b1)
    relu1 = Relu(conv1)
    conv2 = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(relu1, w2, b2)
    relu2 = Relu(conv2)
    flat = Flatten(relu2)
    dense = Gemm<transB=1>(flat, w3, b3)
    relu3 = Relu(dense)
    logits = Gemm<transB=1>(relu3, w4, b4)
    probabilities = Softmax(logits)
}
"""
KERNELS = [(16, 1, 5, 5), (32, 16, 3, 3), (128, 32 * 7 * 7), (10, 128)]


def build_cnn(seed=0):
    """The untrained model. Its kernels have PyTorch's layout and He's scale."""
    model, rng = onnx.parser.parse_model(GRAPH), np.random.default_rng(seed)
    for layer, shape in enumerate(KERNELS, 1):
        kernel = rng.normal(scale=np.sqrt(2 / np.prod(shape[1:])), size=shape)
        for name, array in ((f"w{layer}", kernel), (f"b{layer}", np.zeros(shape[0]))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def scaled(images):
    """Images of one channel, with numbers from 0 to 1."""
    return images[:, None] / np.float32(255)


def main():
    X_train, y_train, X_test, y_test = load()
    trainer = OrtClassifier(build_cnn(), batch_size=64, max_iter=2, random_state=0, verbose=1)
    trainer.fit(scaled(X_train), y_train)
    print(f"Test accuracy: {trainer.score(scaled(X_test), y_test):.2%}")

    onnx.save(trainer.get_trained_onnx(), "fashion_cnn.onnx")
    session = onnxruntime.InferenceSession("fashion_cnn.onnx")
    (probabilities,) = session.run(None, {"images": scaled(X_test)})
    print(f"The saved file on plain onnxruntime: {(probabilities.argmax(1) == y_test).mean():.2%}")


if __name__ == "__main__":
    main()
