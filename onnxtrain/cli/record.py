"""What `fit` notes in a model's metadata, so that the other commands use it as it was trained."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

import onnx

from onnxtrain.cli.messages import say
from onnxtrain.data.targets import Link
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.learning import BaseLearningLoss
from onnxtrain.learning.losses import stored_name, stored_parameters
from onnxtrain.learning.next_token import NEXT_TOKEN
from onnxtrain.model.metadata import FORMAT, KEY, digest, read_entry, write_entry


@dataclass(frozen=True)
class Record:
    """An exported scikit-learn model has only `features`, and any other model an empty one."""

    task: str | None = None
    #: The names of the columns, with the features in the order that the model takes them.
    features: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    #: The label of each of the model's scores, unless the graph has them or they count from 0.
    labels: list[Any] | None = None
    #: The rest of the targets' `Coding`.
    rank: int = 1
    indicators: bool = False
    class_axis: int = -1
    link: Link | None = None
    #: The estimator's parameters of these names. The loss is its class's name and parameters.
    output: str | None = None
    learning_loss: tuple[str, dict[str, Any]] | None = None
    constant_inputs: dict[str, Any] = field(default_factory=dict)

    @property
    def loss(self) -> BaseLearningLoss | str:
        if self.learning_loss is None:
            return "auto"
        name, parameters = self.learning_loss
        return BaseLearningLoss.select(name, **parameters)

    @property
    def reads_tokens(self) -> bool:
        return self.learning_loss is not None and self.learning_loss[0] == NEXT_TOKEN

    def with_loss(self, loss: BaseLearningLoss) -> Self:
        name = stored_name(loss) or type(loss).__name__
        return replace(self, learning_loss=(name, stored_parameters(loss)))

    @classmethod
    def read(cls, model: Skeleton, path: str) -> Self:
        if (saved := read_entry(model.proto)) is None:
            raise ValueError(f"{path}: its metadata entry {KEY!r} is damaged.")
        if saved.get("format", FORMAT) > FORMAT:
            raise ValueError(f"{path} was saved by a newer onnxtrain. Upgrade to use it.")
        if "graph" in saved and saved["graph"] != digest(model):
            say(
                f"warning: {path} has changed since fit saved it, but is still read with that "
                "fit's columns and labels. If it was trained on others since, remove its metadata "
                f"entry {KEY!r}."
            )
        return cls(**{item.name: saved[item.name] for item in fields(cls) if item.name in saved})

    def constants_for(
        self, model: onnx.ModelProto, given: Iterable[tuple[str, Any]]
    ) -> dict[str, Any]:
        """Let the flags overrule the recorded values, and drop those of inputs that are gone."""
        inputs = {info.name for info in model.graph.input}
        recorded = {name: value for name, value in self.constant_inputs.items() if name in inputs}
        return recorded | dict(given)

    def write(self, model: Skeleton) -> None:
        write_entry(model, asdict(self))
