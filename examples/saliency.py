"""Show which pixels a digit classifier relies on.

Usage: python examples/saliency.py [picture.png]
"""

import sys

import numpy as np
import onnx
import onnxruntime
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from onnxtrain import OrtClassifier
from onnxtrain.autodiff import GradientOp


def explainer(model):
    """The classifier with one more output: the gradient of the winning logit, for each pixel."""
    (softmax,) = (node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.node.extend(
        [
            onnx.helper.make_node("Constant", [], ["one"], value_ints=[1]),
            onnx.helper.make_node("TopK", [softmax.input[0], "one"], ["top_logit", "top_class"]),
        ]
    )
    return GradientOp(model.graph.input[0].name, "top_logit", "saliency").apply(model, "eval")


def draw(images, labels, saliency, path):
    figure = Figure(figsize=(11, 3), layout="constrained")
    top, bottom = figure.subplots(2, len(images), subplot_kw={"xticks": [], "yticks": []})
    limit = np.abs(saliency).max()
    for above, below, image, label, slope in zip(
        top, bottom, images, labels, saliency, strict=True
    ):
        above.imshow(image.reshape(8, 8), cmap="gray_r")
        above.set_title(f"read as {label}", fontsize=10)
        shown = below.imshow(slope.reshape(8, 8), cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(shown, ax=[*top, *bottom], label="∂ logit / ∂ pixel", pad=0.01)
    figure.suptitle("Ink on red pixels speaks for the digit, and ink on blue ones against it")
    figure.savefig(path)


def main(path="saliency.png"):
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(np.float32(X / 16), y, random_state=0)
    classifier = OrtClassifier(MLPClassifier((64,), alpha=0.1), max_iter=40, random_state=0)
    classifier.fit(X_train, y_train)
    print(f"Test accuracy: {classifier.score(X_test, y_test):.3f}")

    images = X_test[[np.argmax(y_test == digit) for digit in range(10)]]
    model = explainer(classifier.get_trained_onnx())
    session = onnxruntime.InferenceSession(model.SerializeToString())
    labels, *_, saliency = session.run(None, {model.graph.input[0].name: images})
    draw(images, labels, saliency, path)
    print(f"Wrote {path}")
    return classifier, images, saliency


if __name__ == "__main__":
    main(*sys.argv[1:])
