"""Fine-tune a pretrained ResNet-50 on image files, with augmentation and a lower rate for its body.

The files are Fashion-MNIST, written out once as ``fashion2000/<split>/<class>/<number>.png``. Any
folders of that form will do. PyTorch only makes the .onnx file and loads the batches.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from fashion_mnist import load
from PIL import Image, ImageOps
from resnet_head import NAMES
from torch.utils.data import DataLoader, Dataset

from onnxtrain import LearningRateAdam, OrtClassifier

SIZE, SHIFT = 64, 4
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class ImageFolder(Dataset):
    """Images with their folders' names. Flips and shifts follow the epoch, so a fit repeats."""

    def __init__(self, folder: Path, augment: bool = False) -> None:
        self.paths, self.augment, self.epoch = sorted(folder.glob("*/*.png")), augment, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, str]:
        path = self.paths[index]
        image = Image.open(path).convert("RGB").resize((SIZE, SIZE))
        if self.augment:
            rng = np.random.default_rng([self.epoch, index])
            image = ImageOps.mirror(image) if rng.random() < 0.5 else image
            image = image.rotate(0, translate=rng.integers(-SHIFT, SHIFT + 1, 2).tolist())
        pixels = (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION
        return pixels.transpose(2, 0, 1), path.parent.name


def write_images(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for number, (image, name) in enumerate(zip(images, NAMES[labels], strict=True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name / f"{number}.png")


def export_resnet(path: Path) -> None:
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    options = {"input_names": ["images"], "dynamic_shapes": [{0: "rows"}], "verbose": False}
    torch.onnx.export(module, (torch.zeros(2, 3, SIZE, SIZE),), path, **options)


def main(n_images: int, n_epochs: int) -> None:
    root, model = Path(f"fashion{n_images}"), Path(f"resnet50_{SIZE}.onnx")
    if not root.exists():
        X_train, y_train, X_test, y_test = load()
        write_images(root / "train", X_train[:n_images], y_train[:n_images])
        write_images(root / "test", X_test[: n_images // 2], y_test[: n_images // 2])
    if not model.exists():
        export_resnet(model)
    torch.manual_seed(0)
    train = DataLoader(ImageFolder(root / "train", augment=True), batch_size=32, shuffle=True)
    test = DataLoader(ImageFolder(root / "test"), batch_size=100)

    rules = {
        "head.*": LearningRateAdam(3e-3, learning_rate="cosine"),
        "*": LearningRateAdam(1e-4, learning_rate="cosine", warmup_steps=10),
    }
    trainer = OrtClassifier(
        model, head="replace", learning_rate=rules, max_iter=n_epochs, tol=None, random_state=0
    )
    trainer.set_params(verbose=1).fit_batches(train, classes=NAMES)
    print(f"Test accuracy: {accuracy(trainer.predict, test):.1%}")

    onnx.save(trainer.get_trained_onnx(), "resnet_tuned.onnx")
    session = onnxruntime.InferenceSession("resnet_tuned.onnx")
    share = accuracy(lambda images: session.run(["label"], {"images": images})[0], test)
    print(f"The saved file on plain onnxruntime: {share:.1%}")


def accuracy(predict: Callable[[np.ndarray], np.ndarray], batches: DataLoader) -> float:
    return np.concatenate([predict(images.numpy()) == names for images, names in batches]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    main(arguments.images, arguments.epochs)
