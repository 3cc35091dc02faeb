"""Train a small network to read lines of text, with CTC, and run it on plain onnxruntime.

The lines come from Python's own manual, and Pillow renders them: ``pip install pillow``.
"""

import itertools
import string
import textwrap
from collections.abc import Sequence
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime
from PIL import Image, ImageDraw, ImageFont

from onnxtrain import LearningRateAdam, OrtClassifier

Batch = tuple[np.ndarray, list[list[int]]]

#: Class 0 is the blank.
ALPHABET = "\0 " + string.ascii_letters + string.digits + ".,:;()-"
HEIGHT = 24
GRAPH = f"""
<ir_version: 10, opset_import: ["": 21]>
reader (float[N, 1, {HEIGHT}, W] images) => (float[N, T, {len(ALPHABET)}] probabilities) {{
    conv1 = Conv<pads=[2, 2, 2, 2], strides=[2, 2]>(images, w1, b1)
    relu1 = Relu(conv1)
    conv2 = Conv<pads=[1, 1, 1, 1], strides=[2, 1]>(relu1, w2, b2)
    relu2 = Relu(conv2)
    conv3 = Conv<pads=[0, 1, 0, 1]>(relu2, w3, b3)
    relu3 = Relu(conv3)
    conv4 = Conv<pads=[0, 2, 0, 2]>(relu3, w4, b4)
    relu4 = Relu(conv4)
    conv5 = Conv(relu4, w5, b5)
    height = Constant<value_ints=[2]>()
    columns = Squeeze(conv5, height)
    logits = Transpose<perm=[0, 2, 1]>(columns)
    probabilities = Softmax(logits)
}}
"""
KERNELS = [(16, 1, 5, 5), (32, 16, 3, 3), (96, 32, 6, 3), (96, 96, 1, 5), (len(ALPHABET), 96, 1, 1)]


def build_reader(rng: np.random.Generator) -> onnx.ModelProto:
    """The untrained model, which has a frame for every two columns of pixels."""
    model = onnx.parser.parse_model(GRAPH)
    for layer, shape in enumerate(KERNELS, 1):
        kernel = rng.normal(scale=np.sqrt(2 / np.prod(shape[1:])), size=shape)
        for name, array in ((f"w{layer}", kernel), (f"b{layer}", np.zeros(shape[0]))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def distinct_lines(rng: np.random.Generator) -> list[str]:
    words = [word for word in " ".join(topics.values()).split() if set(word) <= set(ALPHABET)]
    return rng.permutation(sorted(set(textwrap.wrap(" ".join(words), 28)))).tolist()


def render(line: str, rng: np.random.Generator) -> np.ndarray:
    """A line in some size and at some height, as ink from 0 to 1."""
    font = ImageFont.load_default(int(rng.integers(13, 18)))
    image = Image.new("L", (int(font.getlength(line)) + 8, HEIGHT))
    ImageDraw.Draw(image).text((rng.uniform(2, 4), rng.uniform(0, 3)), line, 255, font)
    return np.float32(image) / 255


def batches_of(lines: list[str], rng: np.random.Generator, size: int = 16) -> list[Batch]:
    """Noisy images of similar widths. Their padding is plain paper, which the model reads too."""
    pairs = sorted(((render(line, rng), line) for line in lines), key=lambda pair: pair[0].size)
    batches = []
    for start in rng.permutation(range(0, len(pairs), size)):
        images, texts = zip(*pairs[start : start + size], strict=True)
        X = np.float32(rng.normal(0, 0.1, (len(images), 1, *images[-1].shape)))
        for row, image in zip(X, images, strict=True):
            row[..., : image.shape[1]] += image
        batches.append((X, [[ALPHABET.index(letter) for letter in text] for text in texts]))
    return batches


def edit_distance(a: Sequence[object], b: Sequence[object]) -> int:
    costs = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, costs = costs, [i]
        for j, y in enumerate(b):
            costs.append(min(above[j] + (x != y), above[j + 1] + 1, costs[j] + 1))
    return costs[-1]


def main(n_lines: int = 6000, n_epochs: int = 5) -> OrtClassifier:
    rng = np.random.default_rng(0)
    lines = distinct_lines(rng)
    training, unseen = (
        batches_of(lines[:n_lines], rng),
        batches_of(lines[n_lines:][: n_lines // 12], rng),
    )
    rule = LearningRateAdam(0.003, learning_rate="cosine")
    options = {"learning_rate": rule, "max_iter": n_epochs, "tol": None, "verbose": 1}
    trainer = OrtClassifier(build_reader(rng), learning_loss="ctc", **options)
    trainer.fit_batches(training)
    onnx.save(trainer.get_trained_onnx(), "line_recognizer.onnx")

    session = onnxruntime.InferenceSession("line_recognizer.onnx")
    errors = total = 0
    for X, y in unseen:
        (probabilities,) = session.run(None, {"images": X})
        for frames, labels in zip(probabilities.argmax(-1), y, strict=True):
            read = [label for label, _ in itertools.groupby(frames) if label != 0]
            errors, total = errors + edit_distance(read, labels), total + len(labels)
    for name, sequence in (("Written", labels), ("Read", read)):
        print(f"{name:8}{''.join(ALPHABET[label] for label in sequence)}")
    print(f"Character error rate on unseen lines, on plain onnxruntime: {errors / total:.2%}")
    return trainer


if __name__ == "__main__":
    main()
