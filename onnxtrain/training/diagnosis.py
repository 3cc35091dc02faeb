"""Find the node that made a fit's numbers infinite or NaN. This runs only after a failure."""

import functools
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.tables import BatchShape
from onnxtrain.graph import Array, Arrays, Op, Value, ops_behind
from onnxtrain.graph.finite import fragile_ops, is_fragile
from onnxtrain.graph.values import is_float
from onnxtrain.runtime import CPU, Session
from onnxtrain.training.optimizer import APPLIES, COUNT, PORTION
from onnxtrain.training.step import Recipe, build_step, weight_key

# A step too short to do harm. At zero, a rule might divide by it.
_RATE = 1e-10


def diagnose(
    recipe: Recipe, params: Arrays, batches: Batches, order: Array, seconds: float
) -> str | None:
    """Say what is not finite in a step from `params`, on the first batch where anything is.

    Returns None if there is no such batch among the rows in `order`, or none within `seconds`.
    """
    probe_for = functools.cache(functools.partial(_Probe, recipe))
    weights = {weight_key(name): array for name, array in params.items()}
    stacks = replace(batches, device=CPU).stacks(order, lambda _: 0, False, recipe.network.dtype)
    for shape, _, _, feeds in stacks:
        probe, began = probe_for(shape), time.monotonic()
        if finding := probe.explain({**weights, **feeds}):
            return finding
        if (seconds := seconds - (time.monotonic() - began)) < 0:
            break
    return None


class _Probe:
    """The graph of a step, with the sum of the magnitudes in each of its tensors as its output."""

    def __init__(self, recipe: Recipe, shape: BatchShape) -> None:
        self.step = step = build_step(recipe, shape, any_rate=True)
        self.roots = [step.loss, *(each.gradient for each in step.updates), *step.updated.values()]
        self.network = set(ops_behind(step.outputs.values()))
        self.forward = ops_behind([step.loss])
        self.backward = set(ops_behind(each.gradient for each in step.updates))
        read = (x for op in ops_behind(self.roots) for x in op.operands)
        self.values = [x for x in dict.fromkeys([*self.roots, *read]) if is_float(x.dtype)]
        g, self.inputs = step.g, {**step.state, **step.batch}
        totals = (g.reshape(g.sum(abs(g.cast(x, np.float64))), [1]) for x in self.values)
        outputs = {"onnxtrain.totals": g.Concat(*totals, axis=0)}
        self.session = Session.compile(g, self.inputs, outputs, optimize=False)
        self.controls: dict[str, float] = dict.fromkeys([COUNT, PORTION, APPLIES], 1)
        self.controls |= dict.fromkeys(recipe.optimizer.rules, _RATE)
        self.rng = np.random.default_rng(0)

    def explain(self, given: Mapping[str, object]) -> str | None:
        feeds = {k: given[k] if k in given else self._made_up(k) for k in self.inputs}
        totals = dict(zip(self.values, self.session.run(feeds)[0], strict=True))
        bad = {x: total for x, total in totals.items() if not np.isfinite(total)}
        if (value := next((x for x in self.roots if x in bad), None)) is None:
            return None
        # A tensor may hold infinities that do no harm, so go back from the one that shows harm.
        trail: list[tuple[Op, Value]] = []
        while value.op is not None:
            trail.append((value.op, value))
            if not (causes := [x for x in value.op.operands if x in bad]):
                break
            value = max(causes, key=lambda x: (np.isnan(bad[x]), x.op is not None))
        trail = [(op, y) for op, y in trail if op.kind != "Identity"] or trail
        what = "NaN" if np.isnan(bad[value]) else "infinity"
        if value.op is None:
            source = repr(value.name) if value.name else "a constant"
            finding = f"{self._name(trail[-1][0])} reads {what} from {source}"
        else:
            finding = f"{self._name(trail[-1][0])} gives {what}"
        turns = [op for op, y in trail if np.isnan(bad[y])]
        if what == "NaN" or not turns:
            return finding
        again = "it" if turns[-1] is trail[-1][0] else self._name(turns[-1])
        return f"{finding}, which {again} turns into NaN"

    def _made_up(self, key: str) -> Array:
        """Make an input that neither the weights nor the data give, as for a fit's first step."""
        shape, dtype = self.inputs[key].static_shape or (), self.inputs[key].dtype
        if key.startswith("noise."):
            return self.rng.random(shape, np.float32)
        return np.full(shape, self.controls.get(key, 0), dtype)

    def _name(self, op: Op) -> str:
        if op in self.network:
            # The tensors of a subgraph cannot be read from outside it.
            inner = next(fragile_ops(each for body in op.bodies for each in body.ops), None)
            return f"{op!r} (which holds {inner!r})" if inner else repr(op)
        if op in self.forward:
            return f"{op.kind} in the loss or the penalty"
        if op not in self.backward:
            return f"{op.kind} in the update rule"
        # A gradient is built from the input or the output of the node that it goes through.
        behind = reversed(ops_behind(op.outputs, {y for f in self.forward for y in f.outputs}))
        for x in (x for each in behind for x in each.operands if x.constant is None):
            if near := [f for f in self.forward if x in (*f.inputs, *f.outputs)]:
                return f"the gradient at {self._name(max(near, key=is_fragile))}"
        return "the gradient"
