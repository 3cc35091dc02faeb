"""Gradients between any tensors of a model, added to its outputs."""

import itertools

import onnx

from onnxtrain.autodiff.retraced import Names, Retraced, as_names
from onnxtrain.graph.io.load import ModelLike, load_model


class GradientOp:
    """Adds ``∂ sum(final) / ∂ input`` to a model's outputs, in the modes that ask for it.

    Parameters
    ----------
    inputs : str or list of str
        The tensors to differentiate with respect to: inputs, weights or intermediate ones.
    finals : str or list of str
        The tensors to differentiate. They need not be outputs of the model.
    outputs : str or list of str
        The names of the gradients: one for each input with the first final, then with the second,
        and so on. If instead the three lists have one length, they are paired by position.
    mode : str, list of str or None, default="eval"
        The modes in which to add them. ``"!train"`` means all but ``"train"``, and None all.

    Examples
    --------
    >>> saliency = GradientOp("pixels", "top_score", "saliency")
    >>> explained = saliency.apply("classifier.onnx", "eval")  # doctest: +SKIP
    """

    def __init__(
        self, inputs: Names, finals: Names, outputs: Names, mode: Names | None = "eval"
    ) -> None:
        self.inputs = as_names(inputs, "inputs")
        self.finals = as_names(finals, "finals")
        self.outputs = as_names(outputs, "outputs")
        self.mode = None if mode is None else as_names(mode, "mode")
        if len({name.startswith("!") for name in self.mode or ()}) > 1:
            raise ValueError(f"mode={mode!r} must list either modes to use or modes to leave out.")
        self._pairs()

    def apply(self, model: ModelLike, mode: str = "eval") -> onnx.ModelProto:
        """A new model with the gradients after its outputs, or a plain copy in another mode.

        Parameters
        ----------
        model : ModelProto, bytes or path
        mode : str, default="eval"
            It decides only whether the gradients are added, not how Dropout and the like behave.

        Returns
        -------
        ModelProto
        """
        if not self._is_active(mode):
            return load_model(model)
        traced, pairs = Retraced(model, self.inputs), self._pairs()
        grads = {
            final: traced.differentiate(
                {final: traced.ones(final)}, [x for y, x in pairs if y == final]
            )
            for final in dict.fromkeys(self.finals)
        }
        added = [(name, grads[y][x]) for name, (y, x) in zip(self.outputs, pairs, strict=True)]
        return traced.to_model({}, [*traced.outputs.items(), *added])

    def _is_active(self, mode: str) -> bool:
        if self.mode is None:
            return True
        if any(name.startswith("!") for name in self.mode):
            return f"!{mode}" not in self.mode
        return mode in self.mode

    def _pairs(self) -> list[tuple[str, str]]:
        """The final and the input of each output."""
        n_inputs, n_finals, n_outputs = len(self.inputs), len(self.finals), len(self.outputs)
        if n_outputs == n_finals * n_inputs:
            return list(itertools.product(self.finals, self.inputs))
        if n_outputs == n_finals == n_inputs:
            return list(zip(self.finals, self.inputs, strict=True))
        raise ValueError(
            f"{n_finals} finals and {n_inputs} inputs give {n_finals * n_inputs} gradients, "
            f"but outputs has {n_outputs} names."
        )
