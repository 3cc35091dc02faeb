"""onnxcustom's estimator for a graph that holds its own loss."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from onnxtrain.autodiff import GradientGraphBuilder
from onnxtrain.compat.base import BaseOptimizer, as_vector, fitting, step_graph
from onnxtrain.data.batches import Batches
from onnxtrain.data.inputs import InputSchema, check_values, read_inputs, row_shape
from onnxtrain.data.sample_weights import check_mean, read_sample_weight
from onnxtrain.data.split import Split
from onnxtrain.data.tables import Dataset, RowType, Table
from onnxtrain.data.targets import TARGET, check_rows, read_target
from onnxtrain.errors import UnsupportedModelError, listed, shortened
from onnxtrain.estimator.sources import FitData
from onnxtrain.graph import Array, Builder, Tensors, Value
from onnxtrain.graph.io.load import ModelLike
from onnxtrain.graph.io.save import save_model
from onnxtrain.graph.rows import Mixing
from onnxtrain.graph.values import is_float
from onnxtrain.learning import BaseLearningLoss, BaseLearningRate, NoLearningPenalty
from onnxtrain.model.network import SCORES, Network, Parameter, TrainMode
from onnxtrain.model.onnx.inputs.layouts import Layout
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.weights import roles_of
from onnxtrain.model.selection import select_weights
from onnxtrain.runtime import Backend, Device
from onnxtrain.training.objective import Objective, Term
from onnxtrain.training.optimizer import Conditioning, Optimizer
from onnxtrain.training.step import Recipe
from onnxtrain.training.trainer import LocalTrainer
from onnxtrain.utils import ort_device_to_string


class OrtGradientOptimizer(BaseOptimizer):
    """Train a graph that computes its own loss, with the parameters of onnxcustom's class.

    The loss ``L`` is one number for a batch: the sum over its rows and any penalty, as
    `add_loss_output` writes it. A step of plain SGD on ``n`` rows is ``w ← w − η·∇L / n``. Every
    epoch runs, and NumPy's global generator seeds the fit.

    Parameters
    ----------
    model_onnx : ModelProto or path
        Its inputs are the features, then the targets, and any sample weights, each with the rows
        first. It is never modified.
    weights_to_train : list of str
        The exact names of the weights.
    loss_output_name : str, default="loss"
    max_iter : int, default=100
        The number of epochs.
    training_optimizer_name : "SGDOptimizer"
        Any other is refused. `learning_rate` chooses the update rule.
    batch_size : int, default=10
    learning_rate : str, float or BaseLearningRate, default="SGD"
        A number means ``LearningRateSGD(eta0=number)``.
    device : str or OrtDevice, default="cpu"
    warm_start : bool, default=False
        False draws the weights at random in each `fit`. True starts from the last `fit` or
        `set_state`, or else from the model. Either way, the schedule and the momentum start anew.
    verbose : int, default=0
        If set, a progress bar shows the loss.
    validation_every : float or int, default=0.1
        The epochs between two validations: their number, or below 1 their share of `max_iter`.
    saved_gradient : path, optional
        `fit` writes here the starting model with an output ``<weight>_grad`` for each weight, and
        the step of `save_onnx_graph` to ``<saved_gradient>.training.onnx``.
    sample_weight_name : str, default="weight"
        The input for the sample weights. It gets ones where there are none.

    Attributes
    ----------
    train_losses_ : list of float
        The sum of each epoch's ``L``, taken before each update, over the number of rows.
    validation_losses_ : list of float
        At each validation, ``L / n`` for all validation rows as one batch.
    """

    _short_name = "GradOptimizer"

    def __init__(
        self,
        model_onnx: ModelLike,
        weights_to_train: Iterable[str],
        loss_output_name: str = "loss",
        max_iter: int = 100,
        training_optimizer_name: str = "SGDOptimizer",
        batch_size: int = 10,
        learning_rate: str | float | BaseLearningRate = "SGD",
        device: Any = "cpu",
        warm_start: bool = False,
        verbose: int = 0,
        validation_every: float = 0.1,
        saved_gradient: str | os.PathLike[str] | None = None,
        sample_weight_name: str = "weight",
    ) -> None:
        super().__init__(
            model_onnx, weights_to_train, loss_output_name, max_iter, training_optimizer_name,
            batch_size, learning_rate, device, warm_start, verbose, validation_every,
        )  # fmt: skip
        self.saved_gradient = saved_gradient
        self.sample_weight_name = sample_weight_name

    def fit(
        self,
        X: Any,
        y: ArrayLike | Mapping[str, ArrayLike],
        sample_weight: ArrayLike | None = None,
        X_val: Any = None,
        y_val: ArrayLike | Mapping[str, ArrayLike] | None = None,
        use_numpy: bool = False,
    ) -> Self:
        """Train for `max_iter` epochs.

        Parameters
        ----------
        X : array, sparse matrix, frame or dict
            For several inputs, a frame or a dict with their names.
        y : array or dict
            It goes to the last of the other inputs as it is, so classes must be numbered as the
            graph expects. A dict names several inputs.
        sample_weight : array of shape (n_rows,), optional
        X_val, y_val : optional
            Data for `validation_losses_`.
        use_numpy : bool, default=False
            In onnxcustom it picks one of two ways to copy a batch. Here both are the same.
        """
        FitData(X, y, sample_weight, X_val, y_val)  # It checks them.
        optimizer = Optimizer(self._checked_rule(), NoLearningPenalty(), Conditioning())
        device = Device.parse(ort_device_to_string(self.device))
        model = PreparedModel.open(self._starting_model())
        model.layout = _rows_first(model)
        network = _network(model, self.loss_output_name, self.weights_to_train)
        objective = Objective((Term(SCORES, TARGET, _AsGiven(), False),), optimizer.penalty)
        recipe = Recipe(network, objective, optimizer)

        weight = self._weight_input(model, X, sample_weight)
        schema = InputSchema(type(self).__name__)
        rows = _read(model, schema, X, y, weight, sample_weight)
        train, held = Batches(rows, min(int(self.batch_size), len(rows)), device=device), None
        if X_val is not None:
            rows = _read(model, schema, X_val, y_val, weight, validates=True)
            held = Batches(rows, len(rows), device=device)
        if self.saved_gradient is not None:
            loss, path = self.loss_output_name, os.fspath(self.saved_gradient)
            builder = GradientGraphBuilder(model.original, [loss], list(network.params), loss)
            builder.build()
            builder.save(path)
            save_model(step_graph(recipe, train.shape), f"{path}.training.onnx")
        self._train(LocalTrainer(recipe, Backend(device)), Split(train, held))
        self.validation_losses_ = self.validation_losses_ or []
        return self

    def _weight_input(self, model: PreparedModel, X: Any, sample_weight: Any) -> str | None:
        names, name = list(model.inputs), self.sample_weight_name
        if name in names:
            return name
        if name == "weight" and sample_weight is None:
            return None
        if name == "weight" and len(names) == 3 and np.ndim(X) > 1 and isinstance(X, np.ndarray):
            return names[2]  # X and y can feed only two. onnxcustom goes by position alone.
        raise ValueError(
            f"sample_weight_name={name!r} is not among the graph's inputs, {listed(names)}. "
            "add_loss_output's weight_name adds an input for sample weights."
        )

    def get_state(self) -> dict[str, Array]:
        """Copy the trained weights, by name."""
        return self.trained_coef_

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace some weights by name, for `get_trained_onnx` and a fit with `warm_start`."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict of arrays, not a {type(state).__name__}.")
        self._keep(self.trained_coef_ | fitting(state, self.trained_coef_), continues=True)


class _AsGiven(BaseLearningLoss):
    """The network's output is the loss already."""

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        return predicted


def _rows_first(model: PreparedModel) -> Layout:
    if scalars := [name for name, spec in model.declared.items() if spec.shape == ()]:
        raise ValueError(
            f"The graph's inputs {listed(scalars)} have no rows. Give each its value with "
            "add_initializer."
        )
    return Layout(model.declared, dict.fromkeys(model.declared, 0))


def _network(model: PreparedModel, loss: str, weights_to_train: Any) -> Network:
    """Make a network in which each row has an equal share of its batch's loss."""
    if loss not in model.tensors or not is_float(model.tensors[loss].dtype):
        raise ValueError(
            f"loss_output_name={loss!r} is no float tensor of the graph, whose outputs are "
            f"{listed(model.outputs)}. add_loss_output adds a loss."
        )
    roles = roles_of(model, loss)
    # What the loss and a penalty read blurs the roles that None or a pattern would go by.
    names = list(weights_to_train) if isinstance(weights_to_train, Iterable) else []
    if not names or not roles.keys() >= set(names):
        raise ValueError(
            f"weights_to_train must list some of the graph's float tensors, {listed(roles)}, not "
            f"{shortened(repr(weights_to_train))}."
        )

    def forward(g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
        n_rows = int(next(iter(inputs.values())).dims[0])
        try:
            total = model.trace(g, {**inputs, **params}, outputs=[loss])[loss]
        except ValueError as error:
            if model.declared_batch in (None, n_rows):
                raise
            raise UnsupportedModelError(
                f"The graph takes {model.declared_batch} rows at a time, and not {n_rows}. Export "
                "it with a dynamic batch axis, or use OrtGradientForwardBackwardOptimizer."
            ) from error
        if any(isinstance(size, int) and size != 1 for size in total.shape or ()):
            raise ValueError(
                f"loss_output_name={loss!r} must be one number, but has shape {list(total.dims)} "
                f"for {n_rows} rows. Sum it in the graph."
            )
        mean = g.cast(g.reshape(total, [1, 1]), model.dtype) / n_rows
        return {SCORES: g.Expand(mean, [n_rows, 1])}

    params = {
        name: Parameter(model.arrays[name].astype(model.dtype), roles[name])
        for name in select_weights(roles, names)
    }
    return Network(forward, model.dtype, params, mixing=Mixing("the graph's loss", known=True))


def _read(
    model: PreparedModel,
    schema: InputSchema,
    X: Any,
    y: Any,
    weight: str | None,
    sample_weight: Any = None,
    validates: bool = False,
) -> Dataset:
    """Match the data to the graph's inputs, which are all features to the network."""
    inputs = {name: spec for name, spec in model.inputs.items() if name != weight}
    label = "y_val" if validates else "y"
    if not isinstance(y, Mapping):
        free = [name for name in inputs if not (isinstance(X, Mapping) and name in X)]
        y = dict.fromkeys(free[-1:], y)
    if not y or not y.keys() < inputs.keys():
        raise ValueError(
            f"X and {label} must each feed some of the graph's inputs, {listed(inputs)}, but "
            f"{label} would feed {listed(y)}."
        )
    features = {name: spec for name, spec in inputs.items() if name not in y}
    table = read_inputs(schema, X, features, model.allows_nan, reset=not validates)
    columns, types = dict(table.columns), dict(table.types)

    def add(name: str, what: str, column: Array) -> None:
        spec = model.inputs[name]
        check_rows(table, column)
        check_values(what, column, spec.dtype)
        columns[name] = column
        types[name] = RowType(spec.dtype, row_shape(what, column.shape[1:], spec))

    for name, given in y.items():
        column = read_target(given, False, label)
        add(name, label, column[:, None] if column.ndim == 1 else column)
    if weight is not None:
        factors = read_sample_weight(as_vector(sample_weight), len(table))
        factors = np.ones(len(table)) if factors is None else factors
        check_mean(factors.mean())
        add(weight, "sample_weight", factors[:, None] if model.inputs[weight].shape else factors)
    unused = Table.of({TARGET: np.zeros((len(table), 1), model.dtype)})
    return Dataset(Table(columns, types), unused)
