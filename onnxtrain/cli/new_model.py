"""A model that `fit` makes from a table alone: a pipeline that ends in a linear model or an MLP."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from onnxtrain.cli.examples import Examples, joined, open_table, read_weights
from onnxtrain.cli.features import Features, mostly_distinct
from onnxtrain.cli.messages import counted, listed, say
from onnxtrain.cli.saved import CLASSIFICATION, REGRESSION
from onnxtrain.cli.tables import Column, Table
from onnxtrain.data.targets import outputs_for
from onnxtrain.estimator.estimators import OrtClassifier, OrtRegressor
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Array, Arrays, DType
from onnxtrain.learning import BaseLearningLoss
from onnxtrain.learning.losses import reads_logarithm
from onnxtrain.model.sklearn.objectives import linear_model_for

#: Rarer categories share the result of an unknown one.
_MOST_CATEGORIES = 100
_NO_LABEL = ("NA", "N/A", "NaN", "nan", "NULL", "null", "?")


@dataclass(frozen=True)
class NewModel:
    task: str
    features: Features
    targets: list[str]
    #: Empty for a linear model.
    hidden_layer_sizes: tuple[int, ...]
    dtype: DType

    @classmethod
    def plan(cls, arguments: Namespace, task: str | None) -> tuple[Self, Examples]:
        """Read the command's table, and fit the plan to it. `task` is the one of a loss."""
        table = open_table(arguments.data, arguments)
        targets = table.select(arguments.target, "the target")
        weighing, weights = read_weights(table, arguments)
        model = cls(
            arguments.task or task or _task_of(targets),
            Features.choose(table, arguments, [*targets, *weighing]),
            [column.name for column in targets],
            arguments.hidden_layer_sizes or (100,) * (arguments.architecture == "mlp"),
            np.dtype(getattr(arguments, "dtype", "float32")),
        )
        data = model.read(table)
        if data.y.dtype == object and (odd := [x for x in _NO_LABEL if x in data.y]):
            say(f"warning: {odd[0]!r} counts as a class. If it means no label, remove its rows.")
        return model, replace(data, sample_weight=weights)

    def read(self, table: Table, known: Array | None = None) -> Examples:
        """Read rows whose labels, if they have any, are among the `known` ones."""
        targets = [table.column(name, "the target") for name in self.targets]
        if self.task == CLASSIFICATION and len(targets) == 1 and not targets[0].shape:
            y = targets[0].labels(known)
            # An exported model's labels are text, or integers of 32 bits.
            if y.dtype == bool or (y.dtype != object and np.abs(y.astype(float)).max() >= 2**31):
                y = targets[0].text()
        else:
            y = joined([column.numbers() for column in targets])
        return Examples(self.features.read(table, self.dtype), y)

    def fed(self, examples: Examples) -> Examples:
        """Put the columns into what the pipeline takes: a frame, or a matrix if all are numbers."""
        X: Any = examples.X
        if not self.features.categorical:
            return replace(examples, X=joined(list(X.values())).reshape(len(examples.y), -1))
        import pyarrow as pa

        return replace(examples, X=pa.table(X))

    def settings(self, training: Examples, **parameters: Any) -> Settings:
        """Check the estimator's `parameters`. Only the `training` rows shape the pipeline."""
        predictor = self._predictor(parameters.get("learning_loss"), training.y)
        pipeline = Pipeline([("columns", self._transformer(training.X)), ("model", predictor)])
        kind = OrtClassifier if self.task == CLASSIFICATION else OrtRegressor
        return Settings.of(kind(pipeline, **parameters))

    def _transformer(self, X: Arrays) -> Any:
        numeric, categorical = self.features.numeric, self.features.categorical
        if gaps := [name for name in numeric if np.isnan(X[name]).any()]:
            say(f"missing values in {listed(gaps)} are taken as the column's median.")
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        scaled = make_pipeline(imputer, StandardScaler())
        if not categorical:
            return scaled
        encoder = OneHotEncoder(
            categories=[_commonest(name, X[name]) for name in categorical],
            handle_unknown="ignore",
            sparse_output=False,
            dtype=self.dtype,
        )
        parts = [("numbers", scaled, numeric), ("categories", encoder, categorical)]
        return ColumnTransformer([part for part in parts if part[2]])

    def _predictor(self, loss: BaseLearningLoss | None, y: Array) -> Any:
        """Make the model, with scikit-learn's default penalty unless a linear one has a `loss`."""
        classifies, sizes = self.task == CLASSIFICATION, self.hidden_layer_sizes
        if classifies and (sizes or y.ndim > 1):
            return MLPClassifier(sizes)
        if sizes:
            name = "poisson" if reads_logarithm(loss) else "squared_error"  # It ends in Exp.
            return MLPRegressor(loss=name, hidden_layer_sizes=sizes)
        if loss is not None:
            return linear_model_for(loss, outputs_for(y, classifies, None))
        return LogisticRegression() if classifies else Ridge()

    def __str__(self) -> str:
        noun = "classifier" if self.task == CLASSIFICATION else "regressor"
        if not (sizes := self.hidden_layer_sizes):
            return f"a linear {noun}"
        return f"an MLP {noun} with {counted(len(sizes), 'hidden layer')} of {listed(sizes)} units"


def _task_of(targets: Sequence[Column]) -> str:
    """Tell the task where the target leaves no real doubt, and ask for it elsewhere."""
    first, names = targets[0], listed(column.name for column in targets)
    if len(targets) == 1 and not (first.holds_numbers or first.is_numeric):
        if not mostly_distinct(first.labels()):
            return CLASSIFICATION
        doubt = "holds text that hardly repeats, so it looks like neither labels nor numbers"
    else:
        y = joined([column.numbers() for column in targets])
        distinct = np.unique(y)
        if (y % 1).any() or mostly_distinct(y.ravel()):
            return REGRESSION
        if distinct.tolist() == [0, 1]:
            return CLASSIFICATION
        doubt = f"holds {counted(len(distinct), 'whole number')}, which may be labels or amounts"
    raise ValueError(
        f"The target {names} {doubt}. Pass --task classification or --task regression."
    )


def _commonest(name: str, values: Array) -> list[str]:
    counts = Counter(values.tolist())
    if len(counts) > _MOST_CATEGORIES:
        say(f"only the {_MOST_CATEGORIES} commonest categories of {name!r} are told apart.")
    return sorted(category for category, _ in counts.most_common(_MOST_CATEGORIES))
