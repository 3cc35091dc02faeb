"""Train scikit-learn models and ONNX files by gradient descent on onnxruntime."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxtrain import skl2onnx_import as _skl2onnx_import
from onnxtrain.errors import ConvergenceError, DeviceError, OnnxTrainError, UnsupportedModelError

if TYPE_CHECKING:
    from onnxtrain.estimator.display import LossCurveDisplay
    from onnxtrain.estimator.estimators import (
        OrtClassifier,
        OrtGradientForwardBackwardOptimizer,
        OrtRegressor,
    )
    from onnxtrain.estimator.pipeline import to_onnx
    from onnxtrain.graph import Builder, Value
    from onnxtrain.learning import (
        AbsoluteLearningLoss,
        BaseLearningLoss,
        BaseLearningPenalty,
        BaseLearningRate,
        ContrastiveLearningLoss,
        CTCLearningLoss,
        ElasticLearningLoss,
        ElasticLearningPenalty,
        EpsilonInsensitiveLearningLoss,
        HingeLearningLoss,
        HuberLearningLoss,
        LearningRateAdam,
        LearningRateSGD,
        LearningRateSGDNesterov,
        NegLogLearningLoss,
        NoLearningPenalty,
        PoissonLearningLoss,
        QuantileLearningLoss,
        SquareLearningLoss,
        Step,
        TweedieLearningLoss,
    )
    from onnxtrain.model.inspection import inspect_model
    from onnxtrain.model.lora import LoRA

__version__ = "0.1.0"

_skl2onnx_import.watch()

__all__ = [
    "AbsoluteLearningLoss",
    "BaseLearningLoss",
    "BaseLearningPenalty",
    "BaseLearningRate",
    "Builder",
    "CTCLearningLoss",
    "ContrastiveLearningLoss",
    "ConvergenceError",
    "DeviceError",
    "ElasticLearningLoss",
    "ElasticLearningPenalty",
    "EpsilonInsensitiveLearningLoss",
    "HingeLearningLoss",
    "HuberLearningLoss",
    "LearningRateAdam",
    "LearningRateSGD",
    "LearningRateSGDNesterov",
    "LoRA",
    "LossCurveDisplay",
    "NegLogLearningLoss",
    "NoLearningPenalty",
    "OnnxTrainError",
    "OrtClassifier",
    "OrtGradientForwardBackwardOptimizer",
    "OrtRegressor",
    "PoissonLearningLoss",
    "QuantileLearningLoss",
    "SquareLearningLoss",
    "Step",
    "TweedieLearningLoss",
    "UnsupportedModelError",
    "Value",
    "inspect_model",
    "to_onnx",
]

# Importing onnx and scikit-learn takes seconds, which the command line's --help must not wait for.
_HOMES = (
    "graph",
    "learning",
    "model.lora",
    "model.inspection",
    "estimator.estimators",
    "estimator.pipeline",
    "estimator.display",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
