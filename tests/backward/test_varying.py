"""The table of cases again, in graphs that are built for some sizes and run on others."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph.values import varying_size
from tests.backward.cases import CASES
from tests.backward.checking import ContradictedError, differentiate

#: The last case that begins with each operator, which tends to be the hardest.
HARDEST = [*{re.search(r"= *([\w.]+)", case.nodes)[1]: case for case in CASES}.values()]


def resized(case, sizes):
    """The case with the sizes of its float inputs replaced. An array's numbers repeat to fit."""
    inputs = dict(case.inputs)
    for name, x in case.model()[1].items():
        shape = tuple(sizes.get(n, n) for n in x.shape)
        inputs[name] = shape if isinstance(inputs[name], tuple) else np.resize(x, shape)
    return replace(case, inputs=inputs)


def results(case, examples=()):
    """The outputs and gradients, from a graph for the case's own sizes or for some examples'."""
    feeds, shapes = [each.model()[1] for each in examples], {}
    for name in feeds[0] if feeds else ():
        shapes[name] = [*map(varying_size, zip(*(x[name].shape for x in feeds), strict=True))]
    outputs, found = differentiate(*case.model(), None, symbolic=shapes, dtype=np.float32)
    return [*outputs, *found.values()]


def variants(case):
    """Yield the case with as many other sizes as it takes, and its results."""
    olds = sorted({n for x in case.model()[1].values() for n in x.shape} - {0, 1})
    for change in (lambda n: n + 1, lambda n: 2 * n, lambda n: 1):
        sizes, expected = {}, None
        for old in olds:
            with contextlib.suppress(ValueError, UnsupportedModelError):
                expected = results(resized(case, sizes | {old: change(old)}))
                sizes[old] = change(old)
        if sizes:
            yield resized(case, sizes), expected


@pytest.mark.slow
@pytest.mark.parametrize("case", HARDEST, ids=str)
def test_a_graph_for_varying_sizes_gives_what_one_for_fixed_sizes_does(case):
    examples = [case]
    for other, expected in variants(case):
        try:
            found = results(other, examples if examples[1:] else [case, other])
            examples = examples if examples[1:] else [case, other]
        except ContradictedError:
            found = results(other, examples := [*examples, other])
        for actual, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
    if not examples[1:]:
        pytest.skip("none of its sizes can change")
