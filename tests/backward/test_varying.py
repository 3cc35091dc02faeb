"""The table of cases again, in graphs that are built for some sizes and run on others."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from onnxtrain.graph.values import varying_size
from tests.backward.cases import CASES
from tests.backward.checking import ContradictedError, differentiate


def resized(case, sizes):
    """The case with other sizes, given by old size. An array's own numbers are repeated to fit."""

    def new(spec):
        if not isinstance(spec, tuple) and np.asarray(spec).dtype.kind != "f":
            return spec
        shape = tuple(
            sizes.get(n, n) for n in (spec if isinstance(spec, tuple) else np.shape(spec))
        )
        return shape if isinstance(spec, tuple) else np.resize(spec, shape)

    return replace(case, inputs={name: new(spec) for name, spec in case.inputs.items()})


def static_result(case):
    """The outputs and gradients from a graph for the case's own shapes, or None if it has none."""
    model, feeds = case.model()
    try:
        return differentiate(model, feeds, None, dtype=np.float32)
    except Exception:
        return None


def variants(case):
    """Change every size of the case that can be changed, in several ways."""
    olds = sorted({n for x in case.model()[1].values() for n in x.shape} - {0})
    ways = [lambda n: n + 1, lambda n: 2 * n, lambda n: n + 3, lambda n: 1, lambda n: 4]
    for way in ways:
        sizes, found = {}, None
        for old in olds:
            if way(old) != old and (
                result := static_result(resized(case, sizes | {old: way(old)}))
            ):
                sizes[old], found = way(old), result
        if found:
            yield resized(case, sizes), found


def common_shapes(cases):
    feeds = [case.model()[1] for case in cases]
    columns = {name: zip(*(each[name].shape for each in feeds), strict=True) for name in feeds[0]}
    return {name: [*map(varying_size, sizes)] for name, sizes in columns.items()}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_graph_for_varying_sizes_gives_what_one_for_fixed_sizes_does(case):
    examples = [case]
    for other, (outputs, gradients) in variants(case):

        def shared(other=other):
            symbolic = common_shapes(examples)
            return differentiate(*other.model(), None, symbolic=symbolic, dtype=np.float32)

        found = None
        if len(examples) > 1:
            with contextlib.suppress(ContradictedError):
                found = shared()
        if found is None:
            examples.append(other)
            found = shared()
        for a, b in zip(
            [*found[0], *found[1].values()], [*outputs, *gradients.values()], strict=True
        ):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
