"""Use a fitted model: predict, score and compute losses, output by output."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxtrain.data.dask import check_order, has_dask, in_step
from onnxtrain.data.inputs import InputSchema
from onnxtrain.data.sample_weights import read_sample_weight
from onnxtrain.data.sequences.frames import SequenceCoding, report_too_long
from onnxtrain.data.sequences.next_tokens import TokenCoding, require_labels
from onnxtrain.data.tables import slices
from onnxtrain.estimator.dask import predict as lazy
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.outputs.output import Output, is_paired
from onnxtrain.estimator.outputs.reading import Reader, about, dataset_of, split_y
from onnxtrain.graph import Array
from onnxtrain.runtime import Backend
from onnxtrain.training.evaluation import Predictor

# Similarities are computed about this many at a time.
_BLOCK = 2**22


@dataclass(frozen=True)
class Predictions:
    """The results of a model. With several outputs they are dicts, by the outputs' names."""

    model: FittedModel
    #: For each output. They keep their sessions from call to call.
    predictors: dict[str | None, Predictor]
    schema: InputSchema
    backend: Backend

    def predict(self, X: Any) -> Any:
        if not (outputs := [output for output in self.model.outputs if not output.is_loss]):
            raise TypeError(
                "The model was trained on its own loss, so it is not known what it predicts. "
                "Call losses(X), or run get_trained_onnx() on onnxruntime."
            )
        return _by_name({output.name: self._predict(output, X) for output in outputs})

    def _predict(self, output: Output, X: Any) -> Array:
        convert = partial(output.coding.predict, link=output.link)
        return self._apply(output, convert, X, labels=True)

    def of_classes(self, X: Any, converter: Callable[[Output], lazy.Convert]) -> Any:
        """Convert the scores of each output that classifies."""
        outputs = (output for output in self.model.outputs if output.coding.labels is not None)
        return _by_name({o.name: self._apply(o, converter(o), X) for o in outputs})

    def embeddings(self, X: Any) -> Any:
        found = {o.name: self._apply(o, _flat, X) for o in self.model.outputs if is_paired(o.loss)}
        return found.popitem()[1] if len(found) == 1 else found

    def score(self, X: Any, y: Any, sample_weight: Any) -> float:
        return float(np.mean(self._each(partial(self._score, sample_weight), X, y)))

    def losses(self, X: Any, y: Any) -> Array:
        first, *others = self._each(self._losses, X, y)
        return np.asarray(sum(others, first)) if others else first

    def _each(self, measure: Callable[[Output, Any, Any], Any], X: Any, y: Any) -> list[Any]:
        readers, found = self.model.readers(self.schema), []
        for output, part in zip(self.model.outputs, split_y(readers, y, "y").values(), strict=True):
            if has_dask(X, part) and output.target_shape is None:
                raise TypeError("With pairs or a model's own loss, call compute() on X and y.")
            with about(output.name):
                found.append(measure(output, X, part))
        return found

    def _score(self, sample_weight: Any, output: Output, X: Any, y: Any) -> float:
        if output.target_shape is None or output.coding.own_shape:
            if is_paired(output.loss):
                by_row = _finds_partner(*self._pairs(output, X, y))
            else:
                by_row = -np.asarray(self._losses(replace(output, weight=1), X, y))
            return float(np.average(by_row, weights=read_sample_weight(sample_weight, len(by_row))))
        if isinstance(output.coding, TokenCoding):  # X holds the labels, or says which count.
            if has_dask(X, y, sample_weight):
                raise TypeError("For the score of next_token, call compute() on X and y.")
            y = self._reader(output).read(output.source.read_features(self.schema, X), y)
        X, y, sample_weight = in_step(X, y, sample_weight)
        arguments = self._predict(output, X), y, sample_weight
        if has_dask(*arguments):
            check_order({"X": X, "y": y, "sample_weight": sample_weight})
            return lazy.score(output.coding, *arguments)
        return output.coding.score(*arguments)

    def _losses(self, output: Output, X: Any, y: Any) -> Array:
        if has_dask(X):
            if scheme := output.coding.scheme:
                raise TypeError(f"For the losses of {scheme}, call compute() on X and y.")
            X, y = in_step(X, y)
            scores = self._apply(output, np.asarray, X)
            check_order({"X": X, "y": y})
            return lazy.losses(self.model, output.name, scores, y)
        if is_paired(output.loss):
            return output.losses(*self._pairs(output, X, y))
        rows, predictor = output.source.read_features(self.schema, X), self.predictors[output.name]
        y = self._reader(output).read(rows, y)
        if isinstance(output.coding, SequenceCoding):
            data = dataset_of({output.name: self._reader(output)}, rows, {output.name: y})
            report_too_long(output.count_too_long(data), len(rows), refuse=False)
        if output.is_loss or self.model.mixing:
            losses = output.losses(predictor(rows, self.backend), y)
        else:
            runs = predictor.runs(rows, self.backend)
            losses = np.concatenate([output.losses(scores, y[place]) for place, scores in runs])
        if (counts := output.coding.counts(y)) is None:
            return losses
        require_labels(counts.sum(), "X")
        return np.asarray(losses / counts.mean())

    def _pairs(self, output: Output, X: Any, y: Any) -> tuple[Array, Array]:
        rows, embed = output.source.read_features(self.schema, X), self.predictors[output.name]
        partners = self._reader(output).read(rows, y)
        return embed(rows, self.backend, _flat), embed(partners, self.backend, _flat)

    def _reader(self, output: Output) -> Reader:
        return self.model.readers(self.schema)[output.name]

    def _apply(
        self, output: Output, convert: Callable[[Array], Array], X: Any, labels: bool = False
    ) -> Array:
        """Apply `convert` to the scores of `X`. For a Dask collection the result is lazy."""
        predictor = self.predictors[output.name]
        predictor = predictor.for_labels if labels else predictor
        if has_dask(X):
            return lazy.from_scores(predictor, self.schema, self.backend, X, convert)
        return predictor(predictor.source.read_features(self.schema, X), self.backend, convert)


def _by_name(results: dict[str | None, Array]) -> Any:
    return results.get(None, results)


def _flat(scores: Array) -> Array:
    return scores.reshape(len(scores), -1)


def _finds_partner(rows: Array, partners: Array) -> Array:
    """Tell for each row whether, of all the partners, its own is the nearest by cosine."""
    partners = partners / np.maximum(np.linalg.norm(partners, axis=1, keepdims=True), 1e-12)
    parts = slices(len(rows), max(1, _BLOCK // len(rows)))
    nearest = np.concatenate([(rows[part] @ partners.T).argmax(1) for part in parts])
    return np.asarray(nearest == np.arange(len(rows)))
