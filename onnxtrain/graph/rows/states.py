"""What is known of the rows in one value."""

from dataclasses import dataclass, replace

from onnxtrain.graph.values import Op


@dataclass(frozen=True)
class RowAxis:
    """The axis that holds the rows. If others are merged into it, `outer` is the size ahead."""

    axis: int
    outer: int = 1


@dataclass(frozen=True)
class Mixing:
    """The first operator at which rows mix, or may mix if it is not `known`."""

    node: str
    known: bool = False

    def __str__(self) -> str:
        return f"the rows of a batch {'' if self.known else 'may '}affect each other at {self.node}"


@dataclass(frozen=True)
class State:
    """The default is a value that has nothing to do with the rows, such as a weight."""

    rows: RowAxis | None = None
    mixing: Mixing | None = None
    #: Whether it holds the number of rows, as a shape does.
    counts: bool = False
    #: For indices that number the rows, as in ``x[arange(n), i]``: the step from row to row.
    step: int = 0

    def mixed(self, mixing: Mixing) -> "State":
        return replace(self, mixing=self.mixing or mixing)

    def merged(self, other: "State", op: Op) -> "State":
        """Describe a value that `op` takes from this one or from the `other`."""
        either = State(
            self.rows or other.rows, self.mixing or other.mixing, self.counts or other.counts
        )
        clash = self.step or other.step or (self.rows and other.rows and self.rows != other.rows)
        return self if self == other else either.mixed(Mixing(repr(op))) if clash else either

    def shifted(self, by: int, op: Op) -> "State":
        """Add a first axis, or remove it as `op` goes along it."""
        if self.rows is None:
            return self
        if self.rows.axis + by < 0:
            return State().mixed(self.mixing or Mixing(repr(op)))
        return replace(self, rows=replace(self.rows, axis=self.rows.axis + by))


PLAIN = State()
