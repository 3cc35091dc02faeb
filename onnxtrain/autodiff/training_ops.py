"""onnxruntime-training's own operators: write them with skl2onnx, or get rid of them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import onnx
from skl2onnx.algebra.onnx_operator import OnnxOperator

from onnxtrain.autodiff.retraced import Retraced
from onnxtrain.graph.importer.domains.microsoft import DOMAIN
from onnxtrain.graph.importer.domains.ml import ML
from onnxtrain.graph.io.load import ModelLike


def lower_gradient_ops(model: ModelLike) -> onnx.ModelProto:
    """Rewrite the operators of onnxruntime-training's backward graphs into standard ones.

    These are BroadcastGradientArgs, FusedMatMul, LogSoftmaxGrad, LogSoftmaxGrad_13,
    ReduceSumTraining, ReluGrad, Scale, SigmoidGrad, SoftmaxCrossEntropyLossGrad, SoftmaxGrad,
    SoftmaxGrad_13 and TanhGrad. The results of a YieldOp become inputs. The operators that
    onnxruntime fuses are rewritten too, and any others stay.

    Parameters
    ----------
    model : ModelProto, bytes or path

    Returns
    -------
    ModelProto
        A new model with the same inputs, outputs and weights, at opset 21 or later.
    """
    traced = Retraced(model, keep=[ML])
    return traced.to_model({}, traced.outputs.items())


class _TrainingOperator(OnnxOperator):  # type: ignore[misc]
    """What skl2onnx reads from an operator's class."""

    domain = DOMAIN
    since_version = 1
    is_deprecated = False
    past_version: ClassVar[dict[str, type]] = {}
    input_range: ClassVar = [2, 2]
    output_range: ClassVar = [1, 1]

    def __init__(self, *inputs: Any, op_version: int | None = None, **kwargs: Any) -> None:
        # The domain has one version, whichever opset the standard operators around it have.
        super().__init__(*inputs, op_version=self.since_version, domain=DOMAIN, **kwargs)


class OnnxBroadcastGradientArgs(_TrainingOperator):
    """The axes over which to sum the gradients of two operands that were broadcast together.

    It has an output for each operand: the axes from last to first, empty if there are none.

    Parameters
    ----------
    a_shape, b_shape : str, array or OnnxOperator
        The operands' shapes, as int64 vectors.
    **kwargs
        As for any skl2onnx operator, such as `output_names`.
    """

    operator_name = "BroadcastGradientArgs"
    expected_inputs: ClassVar = [("a_shape", "tensor(int64)"), ("b_shape", "tensor(int64)")]
    expected_outputs: ClassVar = [("a_axes", "tensor(int64)"), ("b_axes", "tensor(int64)")]
    output_range: ClassVar = [2, 2]

    def __init__(self, a_shape: Any, b_shape: Any, **kwargs: Any) -> None:
        super().__init__(a_shape, b_shape, **kwargs)


class OnnxFusedMatMul(_TrainingOperator):
    """``alpha · A @ B``, where either operand may first have its last two axes swapped.

    Parameters
    ----------
    A, B : str, array or OnnxOperator
    transA, transB : int, default=0
        1 to transpose that operand.
    alpha : float, default=1.0
    **kwargs
        As for any skl2onnx operator, such as `output_names`.
    """

    operator_name = "FusedMatMul"
    expected_inputs: ClassVar = [("A", "T"), ("B", "T")]
    expected_outputs: ClassVar = [("Y", "T")]

    def __init__(
        self, A: Any, B: Any, transA: int = 0, transB: int = 0, alpha: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(A, B, transA=int(transA), transB=int(transB), alpha=float(alpha), **kwargs)


class OnnxSoftmaxGrad(_TrainingOperator):
    """The gradient of Softmax's input: ``Y·(dY − Σ Y·dY)``, summed over all axes from `axis` on.

    Parameters
    ----------
    grad, prob : str, array or OnnxOperator
        ``dY`` and ``Y``: the gradient of Softmax's output, and that output.
    axis : int, default=1
    **kwargs
        As for any skl2onnx operator, such as `output_names`.
    """

    operator_name = "SoftmaxGrad"
    expected_inputs: ClassVar = [("dY", "T"), ("Y", "T")]
    expected_outputs: ClassVar = [("dX", "T")]

    def __init__(self, grad: Any, prob: Any, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(grad, prob, axis=axis, **kwargs)


class OnnxYieldOp(_TrainingOperator):
    """The border between a forward and a backward graph: given an output, its gradient.

    Parameters
    ----------
    X : str, array or OnnxOperator
        The output of the forward graph.
    non_differentiable_outputs, full_shape_outputs : list of int, optional
        The attributes of onnxruntime-training's operator. By default `X` has a gradient, and that
        has its full shape.
    **kwargs
        As for any skl2onnx operator, such as `output_names`.
    """

    operator_name = "YieldOp"
    expected_inputs: ClassVar = [("module_outputs", "T")]
    expected_outputs: ClassVar = [("module_outputs_grad", "T")]
    input_range: ClassVar = [1, 1]

    def __init__(
        self,
        X: Any,
        non_differentiable_outputs: Sequence[int] | None = None,
        full_shape_outputs: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        if non_differentiable_outputs:
            kwargs["non_differentiable_outputs"] = list(non_differentiable_outputs)
        super().__init__(X, full_shape_outputs=list(full_shape_outputs or [0]), **kwargs)
