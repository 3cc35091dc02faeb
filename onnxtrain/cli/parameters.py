"""Turn flags into the estimator's parameters."""

import sys
from argparse import Namespace
from typing import Any

from onnxtrain.cli.arguments import selection
from onnxtrain.cli.messages import listed
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty, BaseLearningRate
from onnxtrain.model.lora import LoRA, check_adapter

_SAME_NAME = (
    "max_iter", "batch_size", "shuffle", "tol", "n_iter_no_change", "early_stopping",
    "class_weight", "random_state", "verbose", "reinitialize", "head", "train_mode", "dtype",
    "device", "n_threads", "jit", "checkpoint", "scoring", "accumulate_steps", "train_quantized",
)  # fmt: skip
_COMPONENTS: dict[str, Any] = {
    "learning_loss": BaseLearningLoss,
    "learning_penalty": BaseLearningPenalty,
    "learning_rate": BaseLearningRate,
}


def estimator_parameters(arguments: Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {"verbose": sys.stderr.isatty()} | vars(arguments)
    parameters = {name: given[name] for name in _SAME_NAME if name in given}
    parameters["weights_to_train"] = selection(arguments.weights_to_train)
    parameters["adapter"] = adapter(arguments) if "adapter" in given else None
    for name in _COMPONENTS:
        if (chosen := component(arguments, name)) is not None:
            parameters[name] = chosen
    return parameters


def component(arguments: Namespace, name: str) -> Any:
    """Make the loss, penalty or rate that a flag names, or None if it is left at "auto"."""
    base, given = _COMPONENTS[name], getattr(arguments, name, None)
    if given in (None, ("auto", {})):
        return None
    try:
        chosen = base.select(given.name, **given.parameters)
        chosen.check()
    except (ValueError, TypeError) as error:
        reason = str(error).replace(f" or a {base.__name__}", "")
        raise ValueError(f"--{name.replace('_', '-')}: {reason}") from None
    return chosen


def adapter(arguments: Namespace) -> LoRA | None:
    given, targets = arguments.adapter, arguments.adapter_targets
    if given is None:
        if targets:
            raise ValueError("--adapter-targets needs --adapter lora.")
        return None
    if str(given.name).lower() != "lora":
        raise ValueError(f"--adapter must be lora, not {given.name!r}.")
    if unknown := given.parameters.keys() - (known := LoRA().get_params().keys()):
        raise ValueError(f"--adapter: lora has no {listed(sorted(unknown))}, only {listed(known)}.")
    if targets and "targets" in given.parameters:
        raise ValueError("--adapter has targets already. Give them all with --adapter-targets.")
    lora = LoRA(**{"targets": targets} | given.parameters)
    try:
        check_adapter(lora)
    except (ValueError, TypeError) as error:
        raise ValueError(f"--adapter: {error}") from None
    return lora
