"""Replace the 1,000 ImageNet classes of a pretrained ResNet-50 by the 10 of Fashion-MNIST.

PyTorch only makes the .onnx file here. It has no part in training.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from fashion_mnist import load
from scipy import ndimage

from onnxtrain import OrtClassifier

NAMES = np.array([
    "T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot",
])  # fmt: skip
ZOOM, N_TRAIN, N_TEST = 4, 2000, 500


def export_resnet(path):
    """An ordinary inference export, for one image at a time."""
    import torch
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    image = torch.zeros(1, 3, 28 * ZOOM, 28 * ZOOM)
    torch.onnx.export(module, (image,), path, input_names=["images"], verbose=False)


def like_imagenet(images):
    """Larger, in three channels, and standardized as the model's training images were."""
    large = ndimage.zoom(images[:, None] / np.float32(255), (1, 1, ZOOM, ZOOM), order=1)
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (large - mean) / deviation


def main():
    if not Path("resnet50.onnx").exists():
        export_resnet("resnet50.onnx")
    X_train, y_train, X_test, y_test = load()
    X_train, y_train = like_imagenet(X_train[:N_TRAIN]), NAMES[y_train[:N_TRAIN]]
    X_test, y_test = like_imagenet(X_test[:N_TEST]), NAMES[y_test[:N_TEST]]

    # The frozen body sees each image once, however many epochs the head takes.
    trainer = OrtClassifier("resnet50.onnx", "head.*", head="replace", random_state=0, verbose=1)
    trainer.fit(X_train, y_train)
    print(f"Test accuracy: {trainer.score(X_test, y_test):.1%}")

    onnx.save(trainer.get_trained_onnx(), "resnet_fashion.onnx")
    session = onnxruntime.InferenceSession("resnet_fashion.onnx")
    labels = np.concatenate([session.run(["label"], {"images": x[None]})[0] for x in X_test])
    print(f"The saved file on plain onnxruntime: {(labels == y_test).mean():.1%}")


if __name__ == "__main__":
    main()
