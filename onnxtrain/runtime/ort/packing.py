"""Keep small weights side by side in one tensor, so that one set of nodes updates them all."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxtrain.graph import ABSENT, Builder, Op, Value, ops_behind
from onnxtrain.graph.rewrite import count_uses, rewrite
from onnxtrain.graph.schemas import ELEMENTWISE
from onnxtrain.graph.values import values_after
from onnxtrain.runtime.cost import size_of
from onnxtrain.runtime.step import StepGraph, Update

# Above this size, copying a tensor in and out costs more than the nodes that it saves.
_SMALL = 8192
# Updates with fewer nodes than this fold into the matrix products, which packing would prevent.
_MANY_NODES = 6


@dataclass(frozen=True)
class Pack:
    """Entries of the state that are flattened into one matrix, under the first one's key.

    It has one row, because that is the shape in which Gemm gives a bias's gradient.
    """

    shapes: Mapping[str, tuple[int, ...]]

    @property
    def key(self) -> str:
        return next(iter(self.shapes))

    def join(self, g: Builder, parts: Iterable[Value]) -> Value:
        return g.Concat(*(g.reshape(x, [1, size_of(x)]) for x in parts), axis=1)

    def split(self, g: Builder, whole: Value) -> dict[str, Value]:
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        parts = g.multi("Split", len(sizes), whole, sizes, axis=1) if sizes[1:] else [whole]
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {key: g.reshape(part, shape) for (key, shape), part in pairs}


def pack_state(step: StepGraph) -> tuple[StepGraph, list[Pack]]:
    """Rewrite a step so that weights with the same elementwise update share their state tensors."""
    g, packs, views = step.g, list[Pack](), dict[Value, Value]()
    state, updated = dict(step.state), dict(step.updated)
    for group in _groups(step):
        wholes = []
        for keys in zip(*(update.keys for update in group), strict=True):
            packs.append(pack := Pack({key: state[key].static_shape or () for key in keys}))
            size = sum(map(math.prod, pack.shapes.values()))
            wholes.append(whole := g.input(pack.key, state[pack.key].dtype, [1, size]))
            for key, view in pack.split(g, whole).items():
                views[state.pop(key)] = view
                del updated[key]
            state[pack.key] = whole
        first, gradient = group[0], pack.join(g, (update.gradient for update in group))
        packed_inputs = *wholes, gradient, _rate(step, group, pack)
        values = dict(zip(_inputs(step, first), packed_inputs, strict=True))
        for op in _ops(step, first):
            operands = (values.get(x, x) for x in op.inputs)
            values[op.output] = g.op(op.kind, *operands, **op.attributes)
        updated |= {key: values[step.updated[key]] for key in first.keys}
    packed = replace(step, state=state, updated=updated)
    return packed.rewritten(functools.partial(rewrite, values=views)), packs


def _groups(step: StepGraph) -> list[list[Update]]:
    """Choose the updates to run as one. A bias may be alone in its group, to be stored as a row."""
    uses = count_uses(list(step.updated.values()))
    groups: dict[Hashable, list[Update]] = {}
    for update in step.updates:
        weight, ops = step.state[update.keys[0]], _ops(step, update)
        if uses[step.updated[update.keys[0]]] > 1 or not (form := _form(step, update, ops)):
            continue
        n_nodes = sum(op.output.shape == weight.shape for op in ops)
        if n_nodes >= _MANY_NODES and size_of(weight) <= _SMALL:
            groups.setdefault(form, []).append(update)
        elif weight.rank == 1:
            groups[weight] = [update]
    return list(groups.values())


def _inputs(step: StepGraph, update: Update) -> list[Value]:
    return [*(step.state[key] for key in update.keys), update.gradient, update.rate]


def _ops(step: StepGraph, update: Update) -> list[Op]:
    """List the operators between an update's inputs and its results."""
    inputs = set(_inputs(step, update))
    ops = ops_behind((step.updated[key] for key in update.keys), stop=inputs)
    after = values_after(inputs, ops)
    return [op for op in ops if op.output in after]


def _form(step: StepGraph, update: Update, ops: Sequence[Op]) -> Hashable:
    """Describe an elementwise update so that equal formulas compare equal, or else give None."""
    values = [*_inputs(step, update), *(op.output for op in ops)]
    places = {value: place for place, value in enumerate(values)}
    results = [step.updated[key] for key in update.keys]
    outer = [x for op in ops for x in op.inputs if x not in places and x is not ABSENT]
    elementwise = all(op.kind in ELEMENTWISE for op in ops) and all(x.shape == () for x in outer)
    if not elementwise or len(places) < len(values) or any(x not in places for x in results):
        return None
    nodes = ((op.kind, repr(op.attributes), *(places.get(x, x) for x in op.inputs)) for op in ops)
    return (*nodes, *(places[x] for x in results))


def _rate(step: StepGraph, group: Sequence[Update], pack: Pack) -> Value:
    if all(update.gain is None for update in group):
        return step.rate
    pairs = zip(group, pack.shapes.values(), strict=True)
    gains = [np.broadcast_to(1 if u.gain is None else u.gain, shape).ravel() for u, shape in pairs]
    return step.rate * np.concatenate(gains)[None]
