"""Open the estimator's `model` for a first fit, and match X and y to it."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import onnx
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from onnxtrain.data import inputs
from onnxtrain.data.conversion import refuse_masked
from onnxtrain.data.inputs import Columns, InputSchema, Steps
from onnxtrain.data.sample_weights import read_sample_weight
from onnxtrain.data.sequences.frames import SequenceCoding, read_sequences
from onnxtrain.data.sequences.tokens import Tokens
from onnxtrain.data.soft_labels import (
    class_axis_of,
    classes_of,
    has_fractions,
    is_soft,
    with_complement,
)
from onnxtrain.data.sparse import is_wide
from onnxtrain.data.tables import Rows
from onnxtrain.data.targets import (
    Coding,
    check_rows,
    looks_like_labels,
    read_target,
)
from onnxtrain.data.text import Vocabularies
from onnxtrain.errors import listed, warn
from onnxtrain.estimator.outputs.codings import (
    check_indicator_names,
    class_coding,
    coding_of,
    has_separate_labels,
    is_ovr,
    new_outputs,
    value_coding,
)
from onnxtrain.estimator.outputs.frames import all_classes, frame_coding, frame_outputs
from onnxtrain.estimator.outputs.tokens import load_tokens, open_tokens, reads_tokens
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.tasks import is_onnx, stated_task
from onnxtrain.graph import Array, Arrays
from onnxtrain.graph.io.load import load_skeleton
from onnxtrain.learning import BaseLearningLoss, CTCLearningLoss, NegLogLearningLoss
from onnxtrain.learning.losses import reads_logarithm, scheme_of
from onnxtrain.learning.next_token import NextTokenLoss
from onnxtrain.model.extension import Extension
from onnxtrain.model.metadata import check_feature_order
from onnxtrain.model.onnx.edits.extend import extend
from onnxtrain.model.onnx.edits.head import attach
from onnxtrain.model.onnx.edits.site import Site
from onnxtrain.model.onnx.inputs.readings import read_rows
from onnxtrain.model.onnx.original import sample_for
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.recorded import Recorded, followed
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.onnx.train_mode import MODAL
from onnxtrain.model.onnx.vocabulary import find_vocabularies
from onnxtrain.model.onnx.weights import lacks_weights, refuse_weightless
from onnxtrain.model.sklearn import objectives
from onnxtrain.model.sklearn.searches import SEARCHES, run_search
from onnxtrain.model.sklearn.source import SklearnSource, is_fitted, outputs_of
from onnxtrain.model.source import Source


@dataclass(frozen=True)
class FitData:
    """The arguments of `fit` or `partial_fit`."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    X_val: Any = None
    y_val: Any = None
    classes: Any = None

    def __post_init__(self) -> None:
        if (self.X_val is None) != (self.y_val is None) and self.y is not None:
            raise ValueError("X_val and y_val must be given together.")
        for name, given in vars(self).items():
            refuse_masked(name, given)


@dataclass(frozen=True)
class Opened:
    """A model up to one output, with X and y read as it takes them."""

    source: Source
    schema: InputSchema
    coding: Coding
    features: Rows
    #: As `Reader.read` gives it.
    y: Any
    #: Whether the weights were drawn at random.
    fresh: bool = False
    #: That of the model's file, which need then not be read again.
    digest: str | None = None
    #: The loss that the file records, if the estimator has none of its own.
    loss: BaseLearningLoss | None = None
    #: For each column of scores, whether ``head="extend"`` has just added it.
    added: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Loaded:
    """An ONNX model with X read as it takes it, before any output is chosen."""

    model: PreparedModel
    schema: InputSchema
    rows: Rows
    #: A few rows to try the model on.
    sample: Arrays
    digest: str | None


def open_sklearn(settings: Settings, data: FitData, rng: np.random.Generator) -> Opened:
    """Make a private copy of a scikit-learn model, or a linear one. `rng` draws any new weights."""
    if scheme := scheme_of(settings.loss):
        raise ValueError(f"{scheme} needs an ONNX model that gives scores for each position.")
    stated = stated_task(settings.model, settings.loss)
    classifies = stated if settings.classifies is None else settings.classifies
    if settings.model is not None:
        objectives.check_supported(settings.predictor)
        if classifies != stated:
            other = "OrtClassifier" if stated else "OrtRegressor"
            raise ValueError(f"{settings.owner} cannot train this model. Use {other}.")
    return _open_sklearn(settings, data, bool(classifies), rng)


def _open_sklearn(
    settings: Settings, data: FitData, classifies: bool, rng: np.random.Generator
) -> Opened:
    X, schema = data.X, InputSchema(settings.owner)
    steps, name, predictor = objectives.split_pipeline(settings.model)
    matrix = None if steps else schema.read_matrix(X, reset=True, allow_nd=False)
    y = read_target(data.y, classifies)
    columns = Columns.of(X if steps or inputs.column_names(X) else matrix)
    if fitted := predictor is not None and is_fitted(predictor):
        steps, predictor = copy.deepcopy(steps), copy.deepcopy(predictor)
        outputs = outputs_of(predictor)
        if not objectives.working_steps(steps):
            inputs.check_names(predictor, columns.names)
    else:
        unknown = classifies and settings.partial and data.classes is None and y.ndim == 1
        if unknown and not settings.extends:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        by_label = is_ovr(settings.loss) and isinstance(predictor, (*objectives.MLPS, NoneType))
        outputs = new_outputs(settings, y, classifies, data.classes, separate=by_label)
        labels = coding_of(outputs).hardened(y)  # scikit-learn takes no soft ones.
        if classifies and outputs.width == 2 and not outputs.multilabel:
            outputs = replace(outputs, width=1)
        if predictor is None:
            predictor = objectives.linear_model_for(settings.loss, outputs)
        predictor = clone(predictor)
        if steps:
            steps, matrix = _fit_steps(steps, name, X, labels)
        if isinstance(predictor, SEARCHES):
            matrix = inputs.transformed(steps, copy.deepcopy(X)) if matrix is None else matrix
            weights = read_sample_weight(data.sample_weight, len(y))
            shared = {"class_weight": settings.class_weight, "random_state": rng.integers(2**31)}
            predictor = run_search(predictor, matrix, labels, weights, **shared)
    if steps:
        schema.note_columns(X, reset=True)
    width = (inputs.first_row_after(steps, X) if matrix is None else matrix).shape[1]
    dtype = settings.dtype or np.dtype(np.float32)
    shape: dict[str, Any] = {"n_features": width, "outputs": outputs, "dtype": dtype}
    shape |= {"fresh": not fitted, "rng": rng if _draws(settings, predictor, matrix) else None}
    source = SklearnSource.open(predictor, steps, name, columns, **shape)
    if not fitted and source.link == "identity" and getattr(predictor, "power", 0) != 0:
        # Random weights would predict means below 0, where Tweedie's deviance is steepest.
        start = {"coef_": np.zeros((1, width)), "intercept_": y.mean(keepdims=True).ravel()}
        source = source.with_params(start) if predictor.fit_intercept else source
    if matrix is None:
        rows = source.read_features(schema, X)
    else:
        rows = inputs.as_table({"X": matrix}, source.inputs, allows_nan=False)
    check_rows(rows, y)
    coding = coding_of(outputs) if classifies else value_coding(settings.loss, y, (outputs.width,))
    y = coding.read(data.y) if coding.is_soft(y) or (classifies and has_fractions(y)) else y
    return Opened(source, schema, coding, rows, y, fresh=not fitted)


def refuse_unfitted_steps(settings: Settings, where: str) -> None:
    """Refuse what would be fitted on the sample that a model is opened on, and not on all rows."""
    if is_onnx(settings.model):
        return
    steps, _, predictor = objectives.split_pipeline(settings.model)
    if isinstance(predictor, SEARCHES) and not is_fitted(predictor):
        raise ValueError(
            f"{type(predictor).__name__} cannot choose its penalty {where}. Fit it first, "
            "on a sample, or pass a model whose penalty is set."
        )
    if (names := inputs.steps_to_fit(steps)) and not is_fitted(predictor):
        raise ValueError(
            f"The pipeline's steps {listed(names)} cannot be fitted {where}. Fit them "
            "first and wrap each in sklearn.frozen.FrozenEstimator, or transform X yourself."
        )


def _draws(settings: Settings, predictor: Any, matrix: Any) -> bool:
    """Tell whether fresh weights must be drawn: "auto" starts a sparse linear model from zero.

    A checkpoint is known by the weights that were drawn, used or not.
    """
    if settings.rule or settings.checkpoint or not settings.backend.device.is_cpu:
        return True
    if settings.loss is not None or getattr(predictor, "loss", None) == "perceptron":
        return True  # It may have no gradient there.
    return isinstance(predictor, objectives.MLPS) or not is_wide(matrix)


def _fit_steps(steps: Steps, name: str | None, X: Any, y: Array) -> tuple[Steps, Any]:
    """Fit copies of a pipeline's steps. Also return their output, if fitting has computed it."""
    if not inputs.steps_to_fit(steps):
        return copy.deepcopy(steps), None
    pipeline = clone(Pipeline([*steps, (name, "passthrough")]))
    if inputs.is_on_disk(X):
        return pipeline.fit(X, y).steps[:-1], None
    # `fit_transform` can differ from `transform`, as TargetEncoder's does.
    matrix = inputs.transformed([], pipeline.fit_transform(X, y))
    return pipeline.steps[:-1], matrix


def load_onnx(settings: Settings, X: Any) -> Loaded:
    """Make a private copy of an ONNX model, and match `X` to its inputs."""
    skeleton = load_skeleton(settings.model)
    digest = None if isinstance(settings.model, onnx.ModelProto) else skeleton.digest()
    given = inputs.field_names(X) or ()
    model = PreparedModel.adopt(skeleton, settings.dtype, settings.constant_inputs, given)
    schema = InputSchema(settings.owner, vocabularies=find_vocabularies(model))
    if len(model.inputs) == 1 and not settings.reinitialize:
        check_feature_order(model.skeleton.proto, inputs.column_names(X))
    if settings.train_mode and not model.op_types & MODAL:
        warn("train_mode=True changes nothing: the file has no Dropout and no BatchNormalization.")
    if settings.head is None and lacks_weights(model):
        refuse_weightless(model)
    recorded = None if settings.head else record_for(settings, model, settings.classifies)
    if reads_tokens(settings, model, recorded):
        return Loaded(model, schema, *load_tokens(model, X), digest)
    model, rows = read_rows(model, schema, X)
    return Loaded(model, schema, rows, sample_for(model, rows), digest)


def open_output(
    settings: Settings, loaded: Loaded, data: FitData, rng: np.random.Generator
) -> Opened:
    """Find the output that `data.y` is about, or add a head for it with weights from `rng`."""
    model, rows, sample = loaded.model, loaded.rows, loaded.sample
    output, classes, loss = settings.output, data.classes, settings.loss
    if isinstance(rows, Tokens):
        source, coding = open_tokens(model, output, rows, sample)
        y, loss = coding.read_for(rows, data.y), NextTokenLoss()
        return Opened(source, loaded.schema, coding, rows, y, digest=loaded.digest, loss=loss)
    stated = stated_task(settings.model, loss)
    classifies = stated if settings.classifies is None else settings.classifies
    if settings.head is None and (recorded := record_for(settings, model, classifies)):
        if recorded.note:
            warn(recorded.note)
        classifies, loss = recorded.classifies, recorded.loss()
    if isinstance(loss, CTCLearningLoss) and classifies:
        return _open_frames(settings, loaded, data, loss, rng)
    undecided = False
    if classifies is None and settings.extends:
        classifies = True
    if classifies is None and not (ending := model.ending(output, classifies=True)).classifies:
        # Numbers between 0 and 1 may be probabilities or a bounded prediction, so y must tell.
        undecided = ending.link == "identity" or read_target(data.y, None).dtype.kind == "f"
    classifies = not undecided and classifies is not False
    y = read_target(data.y, None if undecided else classifies)
    check_rows(rows, y)
    log = reads_logarithm(loss)
    if settings.head is not None:
        if undecided and (y.dtype.kind != "f" or (not (y % 1).any() and len(np.unique(y)) <= 2)):
            raise _undecided()
        site = Site.find(model, settings.head, output, sample)
        soft = classifies and is_soft(y)
        per_position = bool(site.positions) and y.shape[1:] == site.positions and not soft
        outputs = new_outputs(settings, y, classifies, classes, is_ovr(loss), per_position)
        if classifies and outputs.rank > 1 and not outputs.multilabel:
            per_position = bool(site.positions)
        model = model.edited(attach(site, outputs, per_position, log, rng))
        output = None
    ending = model.ending(output, classifies, log)
    if classifies:
        _check_not_continuous(y := with_complement(y))
        code = partial(class_coding, settings, y, classes, has_separate_labels(ending, loss))
        source, coding = OnnxSource.open_classifier(model, ending, sample, code)
        y = coding.read(data.y) if coding.is_soft(y) else y
        if coding.indicators:
            check_indicator_names(source, inputs.column_names(data.y))
    else:
        source = OnnxSource.open(model, ending, sample, False)
        coding = value_coding(loss, y, source.batching.row_shape)
        if undecided and looks_like_labels(y, math.prod(source.batching.row_shape)):
            raise _undecided()
        y = read_target(y, False)
    return Opened(source, loaded.schema, coding, rows, y, digest=loaded.digest, loss=loss)


def _open_frames(
    settings: Settings,
    loaded: Loaded,
    data: FitData,
    loss: CTCLearningLoss,
    rng: np.random.Generator,
) -> Opened:
    """Open the output that CTC reads, or add a head for it."""
    model, output = loaded.model, settings.output
    check_rows(loaded.rows, y := read_sequences(data.y))
    if settings.head is not None:
        site = Site.find(model, settings.head, output, loaded.sample)
        outputs = frame_outputs(site, all_classes(y, data.classes, loss.blank))
        model, output = model.edited(attach(site, outputs, True, False, rng)), None
    ending, code = model.ending(output, classifies=True), partial(frame_coding, blank=loss.blank)
    source, coding = OnnxSource.open_classifier(model, ending, loaded.sample, code)
    return Opened(source, loaded.schema, coding, loaded.rows, y, digest=loaded.digest, loss=loss)


def with_new_labels(
    settings: Settings, opened: Opened, classes: Any, output: str | None, trained: Arrays
) -> Opened:
    """Extend the model by any labels that it lacks. It then holds the weights `trained` so far."""
    source, coding, y = opened.source, opened.coding, opened.y
    if coding.labels is None:
        raise ValueError("head='extend' adds labels to a classifier, but this is a regressor.")
    if isinstance(coding, SequenceCoding):
        classes = all_classes(y, classes, coding.blank)
    elif coding.is_soft(y):
        wider = y.shape[summed := class_axis_of(y)] > len(coding.labels)
        classes = classes_of(y, classes) if wider or classes is not None else coding.labels
        y = np.sort(classes)[y[:1].argmax(summed)]
    if coding.indicators or not (extension := Extension.find(coding.labels, y, classes)):
        return opened
    source = source.with_params(trained) if trained else source
    known = set(extension.known.tolist())
    opened = replace(opened, added=tuple(x not in known for x in extension.labels.tolist()))
    if isinstance(source, SklearnSource):
        coding = replace(coding, labels=extension.labels)
        return replace(opened, source=source.extended(extension), coding=coding)
    assert isinstance(source, OnnxSource)
    loss = settings.loss or followed(opened.loss, source.link) or NegLogLearningLoss()
    softmax = isinstance(loss, NegLogLearningLoss) and not is_ovr(loss)
    model = source.model.edited(extend(source.model, output, extension, softmax))

    def code(source: OnnxSource) -> Coding:
        if isinstance(opened.coding, SequenceCoding):
            return frame_coding(source, opened.coding.blank)
        shape, axis = source.batching.row_shape, source.class_axis or opened.coding.class_axis
        return Coding.for_classifier(y, shape, extension.labels, None, axis)

    ending, sample = model.ending(output, classifies=True), sample_for(model, opened.features)
    source, coding = OnnxSource.open_classifier(model, ending, sample, code)
    return replace(opened, source=source, coding=coding)


def record_for(
    settings: Settings, model: PreparedModel, classifies: bool | None
) -> Recorded | None:
    """Find the record that ``learning_loss="auto"`` follows, unless it is of another task."""
    recorded = Recorded.find(model, settings.output) if settings.loss is None else None
    return recorded if recorded and classifies in (None, recorded.classifies) else None


def vocabularies_of(source: Source) -> Vocabularies:
    """Only an ONNX model has text inputs: a pipeline's own steps read its text."""
    return find_vocabularies(source.model) if isinstance(source, OnnxSource) else {}


def _check_not_continuous(y: Array) -> None:
    if y.ndim == 1 and has_fractions(y):
        raise ValueError(
            "Unknown label type: y is continuous, but the model is being trained as a classifier. "
            "To fit its output to y, use OrtRegressor. Soft labels have a column for each class."
        )


def _undecided() -> ValueError:
    return ValueError(
        "y looks like class labels, but the model ends in plain numbers, so the task is not clear. "
        "Use OrtClassifier or OrtRegressor, or set learning_loss."
    )
