"""The estimators."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from sklearn.utils.metaestimators import available_if

from onnxtrain.atomic import atomic_write
from onnxtrain.data.dask import has_dask
from onnxtrain.errors import warn
from onnxtrain.estimator import tasks
from onnxtrain.estimator.base.protocols import Protocols
from onnxtrain.estimator.export.protocol import declare_outputs, register_later
from onnxtrain.estimator.fit import fit_model
from onnxtrain.estimator.fitted import blank
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.monitoring.monitor import Monitor
from onnxtrain.estimator.monitoring.ragged import RaggedPredictions
from onnxtrain.estimator.outputs.output import is_paired
from onnxtrain.estimator.outputs.predictions import Predictions
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.estimator.stream.survey import survey
from onnxtrain.graph import Array
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty, BaseLearningRate
from onnxtrain.model.lora import LoRA
from onnxtrain.model.selection import Selection
from onnxtrain.model.sklearn.solver import note_on_ignored
from onnxtrain.runtime import Backend, Device
from onnxtrain.training.exported_step import read_step_state

_Method: TypeAlias = Callable[..., Any]
_Loss: TypeAlias = str | BaseLearningLoss | None
_Rule: TypeAlias = str | float | BaseLearningRate


def _only_if(condition: Callable[[Any], bool]) -> Callable[[_Method], _Method]:
    return available_if(condition)  # type: ignore[no-any-return]


class OrtGradientForwardBackwardOptimizer(Protocols):
    """Train a scikit-learn model or an ONNX model by stochastic gradient descent on onnxruntime.

    It minimizes ``mean(s·loss) + l1·Σ|w| + l2·Σw²``, where ``s`` is sample weight times class
    weight, scaled to a mean of 1. Whether it classifies or regresses follows from a scikit-learn
    model, else from the loss, else from how the graph ends. `OrtClassifier` and `OrtRegressor`
    say so outright.

    Parameters
    ----------
    model : estimator, onnx.ModelProto, path or None, default=None
        Training continues from the weights of an ONNX model, or of a fitted scikit-learn model or
        pipeline. An unfitted one is an architecture: its weights are drawn at random, and a
        pipeline's transformers are fitted first. None is a linear model. It is never modified.
    weights_to_train : str, list of str, int or None, default=None
        Names, glob patterns over the names of weights and of the nodes that use them, or the
        number of last layers. None trains every weight, but not masks, epsilons, running
        statistics or fitted preprocessing.
    learning_loss : str, BaseLearningLoss, dict or None, default="auto"
        ``"auto"`` is the scikit-learn model's own loss or the one that an ONNX file records, else
        log loss to classify and square loss to regress. A dict has a loss for each of several
        outputs. None says that the output is itself the loss, and needs no `y`.
        ``"next_token"`` is a causal language model's log loss, as a mean over labelled tokens.
    learning_rate : str, float, BaseLearningRate or dict, default="auto"
        A number means ``LearningRateSGD(eta0=number)``. ``"auto"`` is Adam, rehearsed on folds of
        the rows and run only as far as helps the held-out ones, which may be nowhere: `fit` then
        keeps the starting weights and warns. An unfitted linear model goes to its minimum. It
        copes with unscaled features and targets. A dict gives a rule to each group of weights,
        as in ``{"head.*": 0.1, "*": 0.001}``, where the first pattern that matches wins.
    learning_penalty : str, BaseLearningPenalty or None, default="auto"
        ``"auto"`` follows a scikit-learn model's ``alpha``, ``C`` and ``l1_ratio``, and is no
        penalty for an ONNX model.
    max_iter : int, default=100
        The most epochs in a `fit`. With the automatic learning rate, an epoch goes over a small
        table several times.
    batch_size : int or "auto", default="auto"
        ``"auto"`` is 200, or all rows if there are fewer. With the automatic learning rate, `fit`
        lowers it as far as makes the batches even. For a language model it is as many rows as
        hold 2,048 tokens, or fewer if the vocabulary is large.
    shuffle : bool, default=True
        Whether each epoch visits the rows in a new order.
    tol : float or None, default=1e-4
        Training stops once the loss has not fallen by this much for `n_iter_no_change` epochs.
        None runs every epoch.
    n_iter_no_change : int, default=10
    early_stopping : bool, default=False
        Whether the validation loss, or `scoring`, decides when to stop, and the best epoch's
        weights are kept.
    validation_fraction : float, default=0.1
        The share of rows held out for early stopping, unless `fit` is given `X_val`.
    class_weight : dict, "balanced" or None, default=None
        None takes the scikit-learn model's.
    random_state : int, RandomState or None, default=None
        Seeds fresh weights, shuffling, the validation split and Dropout. None takes the
        scikit-learn model's.
    verbose : int, default=0
        If set, a progress bar shows the loss.
    warm_start : bool, default=False
        Whether `fit` continues the previous fit, or starts again from `model`.
    reinitialize : bool, default=False
        Whether to draw the trained weights at random first.
    output : str or None, default=None
        The tensor of an ONNX model that the loss, or a new head, reads. None finds it: for a
        classifier, the logits behind Softmax, Sigmoid, ArgMax or ZipMap.
    head : {"replace", "append", "extend"} or None, default=None
        Replace an ONNX model's last linear layer by one that fits `y`, or append pooling and such
        a layer. ``"extend"`` keeps the last layer of any classifier, and adds an output for each
        label that it lacks, also in a continued fit.
    train_mode : bool, default=False
        Whether Dropout drops, and BatchNormalization uses and records batch statistics.
    dtype : {"float32", "float64"} or None, default=None
        The precision of training. None is float32 for a scikit-learn model, and the file's own for
        ONNX; float16 weights train in float32 and are stored back as float16.
    device : str, default="cpu"
        ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"webgpu"``. It never falls back to the CPU.
    n_threads : int or None, default=None
        None chooses from the size of a step. -1 uses every core.
    autodiff : {"builtin", "onnxruntime-training"}, default="builtin"
        Who builds the backward graph. The latter needs that package in place of onnxruntime.
    checkpoint : path or None, default=None
        A folder. `fit` saves its progress there under a fingerprint of its model, data and
        settings, resumes from a matching entry, and removes it on success.
    constant_inputs : dict or None, default=None
        Values for an ONNX model's inputs that have no rows, such as ``{"sr": 16000}``. They stay
        inputs of the saved file.
    jit : "auto" or bool, default="auto"
        Whether steps are compiled to machine code, which needs the extra ``jit`` and the CPU.
        ``"auto"`` compiles a small dense step whole, and the update of a large model. True compiles
        the whole step or raises an error that says why not. False uses onnxruntime alone.
    loss_weights : dict of str to float or None, default=None
        For several outputs, a factor on the loss of each. Those left out have 1.
    accumulate_steps : int, default=1
        This many batches make one update, which equals that of one large batch.
    scoring : str, callable or None, default=None
        The name of a scikit-learn scorer, or a function ``(estimator, X, y)`` whose result is
        higher for a better model. It is computed on the validation rows after each epoch, and
        early stopping then follows it.
    adapter : LoRA or None, default=None
        Trains a low-rank update of an ONNX model's linear layers, and any new head. Other weights
        train only if `weights_to_train` names them.
    train_quantized : bool, default=False
        Whether an ONNX model's quantized weights train too, as float copies that are rounded in
        each step and saved as integers. Gradients pass through their layers either way.

    Attributes
    ----------
    trained_coef_ : dict of str to ndarray
        The trained weights, under the file's own names or scikit-learn's attribute names.
    coef_, intercept_ : ndarray
        In scikit-learn's shapes, if the model is linear in the columns of `X`.
    loss_curve_ : list of float
        `train_losses_`, as scikit-learn's MLPs have it.
    train_losses_ : ndarray
        Each epoch's mean objective, taken before each batch's update.
    validation_losses_ : ndarray
        Each epoch's mean validation loss, without the penalty. Empty without validation data.
    validation_scores_ : ndarray
        Each epoch's result of `scoring`. Empty without it.
    n_iter_ : int
        The number of epochs run, including those of the fits that were continued.
    classes_ : ndarray
        A classifier's labels, sorted.
    n_features_in_ : int
    feature_names_in_ : ndarray
        Set if the columns of `X` have names.
    """

    def __init__(
        self,
        model: Any = None,
        weights_to_train: Selection = None,
        *,
        learning_loss: _Loss | Mapping[str, _Loss] = "auto",
        learning_rate: _Rule | Mapping[str, _Rule] = "auto",
        learning_penalty: str | BaseLearningPenalty | None = "auto",
        max_iter: int = 100,
        batch_size: int | str = "auto",
        shuffle: bool = True,
        tol: float | None = 1e-4,
        n_iter_no_change: int = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        reinitialize: bool = False,
        output: str | None = None,
        head: str | None = None,
        train_mode: bool = False,
        dtype: DTypeLike | None = None,
        device: str = "cpu",
        n_threads: int | None = None,
        autodiff: str = "builtin",
        checkpoint: str | os.PathLike[str] | None = None,
        constant_inputs: Mapping[str, ArrayLike] | None = None,
        jit: bool | str = "auto",
        loss_weights: Mapping[str, float] | None = None,
        accumulate_steps: int = 1,
        scoring: str | Callable[..., float] | None = None,
        adapter: LoRA | None = None,
        train_quantized: bool = False,
    ) -> None:
        self.model = model
        self.weights_to_train = weights_to_train
        self.learning_loss = learning_loss
        self.learning_rate = learning_rate
        self.learning_penalty = learning_penalty
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.class_weight = class_weight
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start
        self.reinitialize = reinitialize
        self.output = output
        self.head = head
        self.train_mode = train_mode
        self.dtype = dtype
        self.device = device
        self.n_threads = n_threads
        self.autodiff = autodiff
        self.checkpoint = checkpoint
        self.constant_inputs = constant_inputs
        self.jit = jit
        self.loss_weights = loss_weights
        self.accumulate_steps = accumulate_steps
        self.scoring = scoring
        self.adapter = adapter
        self.train_quantized = train_quantized

    # Training

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train the model. If this fails, any earlier fit stays whole.

        Ctrl-C keeps the last whole epoch, and raises KeyboardInterrupt.

        Parameters
        ----------
        X : array of any rank, sparse matrix, frame or dict
            For a model with several inputs, a frame, structured array or dict with their names.
            The rows come first, whichever axis the model has them on.
            A Dask array or frame is trained on where it is, on the current cluster.
        y : array-like, dict or None
            Targets, labels, a 0/1 matrix of labels, or a label for each position of a sequence or
            image. There, -100 marks a position to leave out. A dict has such targets for several
            outputs, by name. Under the contrastive loss it is a second `X`. A model with an output
            named "loss" needs none. For ``"next_token"`` it is aligned with the ids in `X`, which
            are the labels if it is None.
        sample_weight : array-like of shape (n_samples,), optional
        X_val, y_val : optional
            Data for `validation_losses_`, `scoring` and early stopping.
        """
        return self._fit(FitData(X, y, sample_weight, X_val, y_val), warm=self.warm_start)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train for one epoch on these rows, continuing any earlier fit.

        `classes` lists every label. The first call needs it, unless the model knows its classes
        or ``head="extend"``.
        """
        return self._fit(FitData(X, y, sample_weight, classes=classes), warm=True, partial=True)

    def fit_batches(
        self, batches: Iterable[Any], validation: Iterable[Any] | None = None, classes: Any = None
    ) -> Self:
        """Train as `fit` does, on batches that are read afresh in each epoch.

        Their shapes may change from one to the next. The loader sets their size and their order.

        Parameters
        ----------
        batches : iterable
            A PyTorch DataLoader, a list, or anything else that can be iterated again, of ``(X, y)``
            or ``(X, y, sample_weight)``. An iterator serves for ``max_iter=1``. Any method
            ``set_epoch`` of it, or of its sampler or dataset, is called before each epoch.
        validation : iterable, optional
            Such batches for `validation_losses_`, `scoring` and early stopping.
        classes : array-like, optional
            Every label, or for several outputs a dict of such lists. Without it, a model that has
            to learn its labels reads `batches` once more to find them.
        """
        previous = vars(self).get("_fitted") if self.warm_start else None
        epoch = previous.state.epoch if previous else 0
        data = survey(Settings.of(self), batches, validation, classes, epoch, previous is None)
        return self._fit(data, warm=self.warm_start)

    def _fit(self, data: FitData, warm: bool, partial: bool = False) -> Self:
        settings = Settings.of(self, partial)
        Monitor.run(self, settings, data, lambda monitor: self._train(settings, monitor, warm))
        return self

    def _train(self, settings: Settings, monitor: Monitor, warm: bool) -> None:
        data, previous = monitor.given, vars(self).get("_fitted") if warm else None
        previous = previous and replace(previous, schema=self._input_schema())
        if previous is None and (
            note := note_on_ignored(settings.predictor, settings.owner, vars(self))
        ):
            warn(note)
        if has_dask(*vars(data).values()):
            from onnxtrain.estimator.dask.fit import fit_on_cluster  # It needs the extra.

            outcome = fit_on_cluster(settings, data, previous, monitor)
        else:
            outcome = fit_model(settings, data, previous, vars(self).get("_trainer"), monitor)
        self._keep(outcome.model, outcome.trainer)
        outcome.close()

    # Using the trained model

    def predict(self, X: Any) -> Any:
        """Predict labels or values with the trained model. Several outputs give a dict."""
        return self._predictions().predict(X)

    def _has_classes(self) -> bool:
        fitted = vars(self).get("_fitted")
        if fitted is None or fitted.outputs[0].name is None:
            return self._is_classifier()
        return any(output.coding.labels is not None for output in fitted.outputs)

    def _has_probabilities(self) -> bool:
        losses, fitted = [self.learning_loss], vars(self).get("_fitted")
        if fitted is not None and tasks.is_onnx(self.model):
            # Under "auto" it may be the one that the file records.
            own = [o for o in fitted.outputs if o.name or o.source.link == "identity"]
            losses = [o.loss for o in own if o.coding.labels is not None] or losses
        return self._has_classes() and all(tasks.gives_probabilities(self.model, x) for x in losses)

    @_only_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Compute the probability of each of `classes_`, on the last axis."""
        return self._predictions().of_classes(
            X, lambda o: partial(o.coding.probabilities, link=o.link)
        )

    @_only_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """Compute the logarithm of `predict_proba`, exactly even where that rounds to 0."""
        return self._predictions().of_classes(
            X, lambda o: partial(o.coding.log_probabilities, link=o.link)
        )

    @_only_if(_has_classes)
    def decision_function(self, X: Any) -> Any:
        """Compute the score of each of `classes_`, or for two classes that of the second."""
        return self._predictions().of_classes(X, lambda output: output.coding.decision)

    def _has_pairs(self) -> bool:
        if (fitted := vars(self).get("_fitted")) is None:
            return tasks.takes_pairs(self.learning_loss)
        return any(is_paired(output.loss) for output in fitted.outputs)

    @_only_if(_has_pairs)
    def transform(self, X: Any) -> Any:
        """Compute the embeddings of a model that was trained on pairs, as the saved file does."""
        return self._predictions().embeddings(X)

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute a classifier's accuracy, over any labelled positions, or a regressor's R².

        For pairs it is the share of rows whose own partner is the nearest, for a model's own loss
        minus its mean, and for several outputs the mean of their scores.
        """
        return self._predictions().score(X, y, sample_weight)

    def losses(self, X: Any, y: Any = None) -> Array:
        """Compute the loss of each row, without sample weights and without the penalty.

        For ``"next_token"`` that is the sum over a row's labels, divided by their mean number in a
        row, so that ``exp(losses(X).mean())`` is the perplexity.
        """
        return self._predictions().losses(X, y)

    def _predictions(self) -> Predictions:
        backend = Backend(Device.parse(self.device), self.n_threads)
        model, schema = self._fitted_model, self._input_schema()
        return RaggedPredictions(model, self._predictors, schema, backend)

    def get_trained_onnx(self) -> onnx.ModelProto:
        """Make a new ONNX model with the trained weights.

        An ONNX `model` comes back in inference mode, and otherwise unchanged but for its weights
        and any new head. A scikit-learn one is converted by skl2onnx. The metadata entry
        ``onnxtrain`` records a frame's column names, and a loss that the graph does not imply.
        """
        return replace(self._fitted_model, schema=self._input_schema()).to_onnx()

    def save_trained_onnx(
        self, path: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None
    ) -> None:
        """Write the model that `get_trained_onnx` gives. A failure leaves any earlier file whole.

        Parameters
        ----------
        path : path
            A model over 2 GB gets its weights in a second file: ``<path>.data``, or
            ``<path>.<random>.data`` if that is taken.
        adapter : path, optional
            Keeps what LoRA has learned out of the model, and writes it to this ``.onnx_adapter``
            file for onnxruntime's LoraAdapter.
        """
        replace(self._fitted_model, schema=self._input_schema()).write(path, adapter)

    def get_trained_sklearn(self) -> Any:
        """Make a new, fitted scikit-learn model or pipeline with the trained weights."""
        state = self._fitted_model.state
        return self._fitted_model.source.to_sklearn(state.params, state.train_losses)

    # Training from other languages

    def export_training_step(
        self, path: str | os.PathLike[str], *, batch_size: int | None = None, weighted: bool = False
    ) -> None:
        """Write an ONNX file that takes the next training step, on any runtime.

        Its inputs are a batch, ``input.<name>`` and ``target``, and a state. Its outputs are
        ``loss``, ``scores``, and ``next.<name>`` for each input of the state. A state of zeros
        stands for the present one, which the file holds.

        Parameters
        ----------
        path : path
        batch_size : int, optional
            Fixes the number of rows in a batch, which `train_mode` needs.
        weighted : bool, default=False
            Whether a batch also has the input ``sample_weight``.
        """
        step = self._fitted_model.training_step(Settings.of(self), batch_size, weighted)
        with atomic_write(path) as file:
            file.write(step.SerializeToString())

    def load_training_state(self, state: Mapping[str, ArrayLike]) -> Self:
        """Take over the state that the file of `export_training_step` has reached.

        Parameters
        ----------
        state : dict of str to array-like
            The whole state, or only its ``weight.<name>`` entries. Arrays may be flat, and names
            may begin with ``next.``.
        """
        model = replace(self._fitted_model, schema=self._input_schema())
        reached = read_step_state(model.recipe, model.batch_shape(2), model.state, state)
        self._keep(replace(model, state=reached), vars(self)["_trainer"])
        return self

    # skl2onnx's protocols

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        register_later(cls)

    def onnx_parser(self) -> Callable[..., Any] | None:
        """Tell skl2onnx that a classifier has two outputs, which it would not see by the class."""
        return declare_outputs if self._is_classifier() else None

    # Copies and pickles

    def __copy__(self) -> Self:
        """Share the fit, instead of saving and loading it."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Name our classes as users import them, so that this module is free to move."""
        if type(self).__module__ != __name__:
            return super().__reduce_ex__(protocol)
        return blank, (type(self).__name__,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_trainer", "_predictors", "_vocabularies")
        state = {k: v for k, v in vars(self).items() if k not in derived}
        return state | {"_fitted": self._fitted_model.save()} if "_fitted" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be older than some of the parameters.
        parameters = inspect.signature(OrtGradientForwardBackwardOptimizer).parameters
        vars(self).update({name: p.default for name, p in parameters.items()} | state)
        if "_fitted" in state:
            self._keep(FittedModel.load(state["_fitted"], self._input_schema()))


register_later(OrtGradientForwardBackwardOptimizer)


class OrtClassifier(OrtGradientForwardBackwardOptimizer):
    """`OrtGradientForwardBackwardOptimizer` that always classifies."""

    _classifies = True


class OrtRegressor(OrtGradientForwardBackwardOptimizer):
    """`OrtGradientForwardBackwardOptimizer` that always regresses."""

    _classifies = False
