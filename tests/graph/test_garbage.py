"""The collector is left as it was found, and dropped graphs are freed."""

import gc
import weakref

import numpy as np
import pytest

from onnxtrain.graph import Builder
from onnxtrain.graph.garbage import collect_dropped_models, collected_afterwards


def test_a_dropped_graph_frees_its_weights_at_the_end_of_the_outermost_block():
    with collected_afterwards():
        with collected_afterwards():
            g, weights = Builder(), np.ones(1000)
            g.Relu(g.constant(weights))
            held = weakref.ref(weights)
            del g, weights
        assert not gc.isenabled()
        assert held() is not None
    assert held() is None


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_restored_after_an_interrupt(enabled):
    try:
        gc.enable() if enabled else gc.disable()
        with pytest.raises(KeyboardInterrupt), collected_afterwards():
            raise KeyboardInterrupt
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_collector_that_is_off_is_not_run():
    gc.disable()
    try:
        before = gc.get_stats()
        collect_dropped_models()
        assert gc.get_stats() == before
    finally:
        gc.enable()
