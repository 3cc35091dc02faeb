"""Build one graph for batches of many shapes, with as much known as for one shape.

A size that varies is named for its values in a few example batches, so sizes that were always equal
are one symbol, and a size that never changed is a number. Where inference cannot tell what an
operator makes of such sizes, it is asked about each example, and its answers are named in the same
way. That is a guess, which is kept, and checked for every other batch before the graph runs on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from onnxtrain.graph.folding import fold
from onnxtrain.graph.shapes import infer
from onnxtrain.graph.values import (
    ABSENT,
    Array,
    Arrays,
    Dim,
    DType,
    Op,
    Shape,
    Value,
    examples_of,
    frozen,
    is_varying,
    new_symbol,
    varying_size,
)

if TYPE_CHECKING:
    from onnxtrain.graph.builder import Builder

#: The number that each symbol stands for in one batch.
Numbers: TypeAlias = dict[str, Any]
#: For each output of an operator, its sizes or its elements. None stands for what is not known.
_Facts: TypeAlias = Sequence[Sequence[Any] | None]

# Among guessed facts, an item of which nothing is assumed.
_OPEN = ""
# Larger constants decide no size, and are not kept alive.
_MOST_ELEMENTS = 256


@dataclass(frozen=True)
class Sizes:
    """The varying sizes in one batch, and what a graph must be fed to know them."""

    numbers: Numbers
    feeds: Arrays

    def of(self, dims: Shape) -> Shape:
        return _with_numbers(dims, self.numbers)


@dataclass(frozen=True)
class _Guess:
    """What `measure` is taken to give for an operator, in every batch."""

    measure: Callable[[Op], _Facts]
    op: Op
    facts: _Facts

    def holds(self, numbers: Numbers) -> bool:
        """Check the guess for one batch, and add the symbols that it defines to `numbers`."""
        for guessed, found in zip(self.facts, self.measure(_for(self.op, numbers)), strict=True):
            if guessed is None:
                continue
            if found is None or len(found) != len(guessed):
                return False
            pairs = zip(guessed, found, strict=True)
            if not all(a == _OPEN or _bind(a, b, numbers) for a, b in pairs):
                return False
        return True


def _bind(symbol: Any, number: Any, numbers: Numbers) -> bool:
    """Tell whether `symbol` can stand for `number`. If it is new, it does from now on."""
    if not isinstance(symbol, str):
        return bool(symbol == number)
    # To Reshape, 0 and -1 are no sizes.
    if isinstance(number, str) or (is_varying(symbol) and number <= 0):
        return False
    return bool(numbers.setdefault(symbol, number) == number)


def _with_numbers(dims: Shape, numbers: Numbers) -> Shape:
    return tuple([numbers.get(dim, dim) if isinstance(dim, str) else dim for dim in dims])


@dataclass
class Assumptions:
    """What a graph takes for granted about a batch's sizes. This outlives the graph's builder."""

    guesses: dict[Hashable, _Guess] = field(default_factory=dict)
    #: The inputs that stand for what a graph of one shape has as constants, with their content.
    inputs: dict[str, tuple[Array, DType]] = field(default_factory=dict)

    def sizes(self, declared: Sequence[Dim], given: Sequence[Dim]) -> Sizes | None:
        """Work out all sizes from those of a batch's inputs, or give None if a guess is wrong."""
        numbers: Numbers = {}
        try:
            fits = all(_bind(a, b, numbers) for a, b in zip(declared, given, strict=True))
            if not fits or not all(guess.holds(numbers) for guess in self.guesses.values()):
                return None
        except (ValueError, IndexError):
            return None
        inputs = self.inputs.items()
        return Sizes(numbers, {name: _filled(x, numbers).astype(t) for name, (x, t) in inputs})


class Varying:
    """The varying sizes of a builder's values. `scratch` is a builder for nothing but inference."""

    def __init__(self, g: Builder, scratch: Builder) -> None:
        self.assumptions = Assumptions()
        self._g, self._scratch = g, scratch
        self._examples: list[Numbers] = []
        self._fed: dict[Hashable, Value] = {}

    def declare(self, symbol: str) -> None:
        sizes = examples_of(symbol)
        self._examples = self._examples or [{} for _ in sizes]
        for numbers, size in zip(self._examples, sizes, strict=True):
            numbers[symbol] = size

    def settle_shapes(self, op: Op) -> None:
        """Name the sizes that inference has left open, as far as the examples tell them."""
        if all(y.is_sized or y.container for y in op.outputs) or not self._affects(op):
            return
        for y, dims in zip(op.outputs, self._guess(_shapes, op), strict=False):
            if dims is not None:
                inferred = y.shape or [new_symbol() for _ in dims]
                y.shape = tuple(a if b == _OPEN else b for a, b in zip(inferred, dims, strict=True))

    def settle_contents(self, op: Op, outputs: Sequence[Value]) -> list[Value]:
        """Replace the `outputs` of arithmetic on sizes by constants, or by inputs that are fed."""
        given = (x for x in op.inputs if x is not ABSENT)
        is_arithmetic = op.kind == "Size" or all(map(self._has_content, given))
        unknown = not any(map(self._has_content, outputs))
        small = all(y.static_shape is not None for y in outputs)
        if is_arithmetic and unknown and small and self._affects(op):
            for y, content in zip(outputs, self._guess(_contents, op), strict=False):
                if content is not None and _OPEN not in content:
                    y.symbolic = np.array(content, object).reshape(y.static_shape or ())
        return [self._as_input(y) for y in outputs]

    def inputs_among(self, values: Iterable[Value]) -> dict[str, Value]:
        """Find those of `values` that must be fed, and have `assumptions` feed them."""
        names = {value: f"onnxtrain.size.{n}" for n, value in enumerate(self._fed.values())}
        inputs = {names[value]: value for value in values if value in names}
        self.assumptions.inputs |= {n: (np.array(x.symbolic), x.dtype) for n, x in inputs.items()}
        return inputs

    def _has_content(self, x: Value) -> bool:
        if x.symbolic is None:
            return x.constant is not None
        return all(item in self._examples[0] for item in x.symbolic.flat if isinstance(item, str))

    def _affects(self, op: Op) -> bool:
        contents = (item for x in op.inputs if x.symbolic is not None for item in x.symbolic.flat)
        dims = (dim for x in op.inputs for dim in x.shape or ())
        return any(item in self._examples[0] for item in (*contents, *dims))

    def _as_input(self, y: Value) -> Value:
        if y.symbolic is None or not self._has_content(y):
            return y
        if not any(isinstance(item, str) for item in y.symbolic.flat):
            return self._g.constant(y.symbolic.astype(y.dtype))
        fed = Value(self._g, y.dtype, y.shape, symbolic=y.symbolic)
        return self._fed.setdefault((y.dtype, frozen(y.symbolic)), fed)

    def _guess(self, measure: Callable[[Op], _Facts], op: Op) -> _Facts:
        """Measure `op` in each example, and name the results. Each question is asked once."""
        if op.bodies or "::" in op.kind:
            return ()
        self._scratch.opsets.update(self._g.opsets)
        inputs, outputs = (tuple(map(self._detached, side)) for side in (op.inputs, op.outputs))
        types = [(x.dtype, x.shape, frozen(x.constant), frozen(x.symbolic)) for x in inputs]
        key = (measure, op.kind, len(outputs), frozen(op.attributes), *types)
        if key not in (guesses := self.assumptions.guesses):
            op = Op(op.kind, inputs, op.attributes, outputs)
            try:
                found = [measure(_for(op, numbers)) for numbers in self._examples]
            except (ValueError, IndexError):
                if not self._g.depth:
                    raise
                return ()  # That example may never enter the subgraph.
            facts = [self._named(each, measure is _shapes) for each in zip(*found, strict=True)]
            guesses[key] = _Guess(measure, op, facts)
        return guesses[key].facts

    def _detached(self, x: Value) -> Value:
        """Copy what inference reads of a value, without the graph behind it."""
        if x is ABSENT:
            return x
        small = x.constant is not None and x.constant.size <= _MOST_ELEMENTS
        return replace(x, builder=self._scratch, op=None, constant=x.constant if small else None)

    def _named(self, found: Sequence[Sequence[Any] | None], are_sizes: bool) -> list[Any] | None:
        """Sum up what each example gave, item by item."""
        known = [each for each in found if each is not None]
        if len(known) < len(found) or len({len(each) for each in known}) > 1:
            return None
        return [self._name(items, are_sizes) for items in zip(*known, strict=True)]

    def _name(self, items: Sequence[Any], is_size: bool) -> Dim:
        if any(isinstance(item, str) or math.isnan(item) for item in items):
            return _OPEN
        if len(set(items)) == 1:
            return items[0]  # type: ignore[no-any-return]
        if all(type(item) is int and item > 0 for item in items):
            symbol = str(varying_size(items))
        elif is_size:
            return _OPEN
        else:  # Paddings and flags take so few values that they are often equal by chance.
            symbol = new_symbol()
        for numbers, item in zip(self._examples, items, strict=True):
            numbers[symbol] = item
        return symbol


def _shapes(op: Op) -> _Facts:
    return [y.shape for y in infer(op.output.builder, op, len(op.outputs))]


def _contents(op: Op) -> _Facts:
    found = fold(op)
    return [content.ravel().tolist() for content in found] if found else [None] * len(op.outputs)


def _for(op: Op, numbers: Numbers) -> Op:
    """Write `op` for one batch."""

    def concrete(x: Value) -> Value:
        if x is ABSENT:
            return x
        shape = x.shape and _with_numbers(x.shape, numbers)
        y = Value(x.builder, x.dtype, shape, constant=x.constant, container=x.container)
        if x.symbolic is not None:
            content = _filled(x.symbolic, numbers)
            if any(isinstance(item, str) for item in content.flat):
                y.symbolic = content
            else:
                y.constant = content.astype(x.dtype)
        return y

    return Op(op.kind, tuple(map(concrete, op.inputs)), op.attributes, op.outputs)


def _filled(content: Array, numbers: Numbers) -> Array:
    items = [numbers.get(item, item) for item in content.flat]
    return np.array(items, object).reshape(content.shape)
