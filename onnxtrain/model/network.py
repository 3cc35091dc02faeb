"""What training sees of a model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxtrain.data.tables import Computed, Rows, RowType, computed_once
from onnxtrain.errors import warn
from onnxtrain.graph import Array, Arrays, Builder, DType, Tensors, Value, ops_behind
from onnxtrain.graph.rows import Mixing
from onnxtrain.graph.values import values_after
from onnxtrain.model.roles import Role
from onnxtrain.runtime import Session
from onnxtrain.runtime.cost import size_of

# The most elements in the largest tensor of a run, and the most rows.
_RUN_ELEMENTS = 2**21
_RUN_ROWS = 8192


@dataclass
class TrainMode:
    """What a forward pass in training mode needs, and what it changes."""

    #: Inputs for Dropout: uniform numbers in [0, 1), fresh at each step.
    noise: list[Value] = field(default_factory=list)
    #: The means over the batch, through which its rows mix.
    means: list[Value] = field(default_factory=list)
    #: The new running statistics, by name.
    statistics: dict[str, Value] = field(default_factory=dict)


#: The output that holds a model's predictions, ahead of any link function.
SCORES = "scores"
Forward: TypeAlias = Callable[[Builder, Tensors, Tensors, TrainMode | None], Tensors]


@dataclass(frozen=True)
class Parameter:
    """A tensor that training changes, with the value that the model holds for it."""

    initial: Array
    role: Role

    @property
    def penalized(self) -> bool:
        return self.role.kind == "kernel"


@dataclass(frozen=True, eq=False)
class Network:
    """A function from a batch of rows and some parameters to named outputs, with the rows first."""

    #: ``forward(g, inputs, params, mode)``. Parameters that are not given keep the model's values.
    forward: Forward
    dtype: DType
    #: The weights to train, and the running statistics that a `TrainMode` updates.
    params: Mapping[str, Parameter] = field(default_factory=dict)
    statistics: Mapping[str, Parameter] = field(default_factory=dict)
    train_mode: bool = False
    #: Where the rows of a batch affect each other, even outside training mode, if they do.
    mixing: Mixing | None = None
    #: If they do so in groups of a fixed size, that size.
    group: int = 1

    def check_rows(self, n_rows: int, what: str) -> None:
        """Refuse a number of rows that would leave the last group short, or warn if in doubt."""
        if not self.mixing or not n_rows % self.group:
            return
        cause = f"The model takes exactly {self.group} rows at a time, and {self.mixing}."
        advice = "Or export the model with a dynamic batch axis."
        if self.mixing.known:
            raise ValueError(
                f"{cause} So {what} must be a multiple of {self.group}, not {n_rows}. {advice}"
            )
        warn(
            f"{cause} No effect was seen, so a short group is filled with repeated rows. To be "
            f"sure, make {what} a multiple of {self.group}. {advice}"
        )

    @property
    def initial(self) -> dict[str, Array]:
        return {name: p.initial for name, p in {**self.params, **self.statistics}.items()}

    def declare(self, g: Builder) -> dict[str, Value]:
        """Make a graph input for each weight and each statistic."""
        return {name: g.input(name, x.dtype, x.shape) for name, x in self.initial.items()}

    def mode(self) -> TrainMode | None:
        return TrainMode() if self.train_mode else None


def rows_per_run(inputs: Tensors, outputs: Iterable[Value], n_rows: int) -> int:
    """Choose how many rows to compute at once, given a graph that was traced for `n_rows`."""
    from_data = values_after(inputs.values(), ops_behind(outputs))
    return max(1, min(_RUN_ROWS, _RUN_ELEMENTS * n_rows // max(1, *map(size_of, from_data))))


@dataclass(frozen=True)
class FrozenPart:
    """The part of a model ahead of every trained weight. It computes the inputs of the rest."""

    session: Session
    #: The tensors that it gives.
    types: Mapping[str, RowType]
    rows_per_run: int

    def __call__(self, features: Arrays) -> dict[str, Array]:
        return dict(zip(self.types, self.session.run(features), strict=True))

    def of(self, rows: Rows) -> Rows:
        """Put `rows` through this part: once if the results fit the cache, else at each reading."""
        return computed_once(Computed(rows, self, self.types, self.rows_per_run))
