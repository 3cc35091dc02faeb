"""Large weights are held beside a model, and that changes none of its bytes."""

import hashlib
import pickle

import numpy as np
import onnx
import pytest

from onnxtrain import OrtRegressor
from onnxtrain.graph.io.protos import copy_model
from onnxtrain.graph.io.skeleton import Skeleton
from tests.support import parse, run

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 128)).astype(np.float32)
# Field 1000, which no version of ONNX knows, with the number 1.
UNKNOWN_FIELD = b"\xc0\x3e\x01"


def large_model():
    """Its tensor u is never read, v only in a subgraph, and w may also be fed."""
    u, v, w = RNG.normal(size=(3, 128, 128)).astype(np.float32) / 11
    model = parse(
        """g (float[N, 128] x, float[128, 128] w) => (float[N, 1] y) {
            h = MatMul(x, w)
            t = If<then_branch=a () => (float[N, 128] p) { p = MatMul(h, v) },
                   else_branch=b () => (float[N, 128] q) { q = Neg(h) }>(go)
            y = MatMul(t, k)
        }""",
        u=u, v=v, w=w, k=w[:, :1], go=True,
    )  # fmt: skip
    model.graph.initializer[1].doc_string = "A note, which follows the content in the file."
    return model


def test_a_skeleton_is_small_and_gives_back_the_same_bytes():
    model = large_model()
    model.graph.initializer[2].MergeFromString(UNKNOWN_FIELD)
    skeleton = Skeleton.take_from(copy_model(model))
    assert set(skeleton.weights) == {"u", "v", "w"}
    assert skeleton.proto.ByteSize() < 2000
    assert skeleton.whole().SerializeToString() == model.SerializeToString()
    assert b"".join(skeleton.serialized()) == model.SerializeToString()


@pytest.mark.parametrize("odd", [None, "graph", "tensor"])
def test_a_digest_in_pieces_is_that_of_the_whole(odd):
    graph = (model := large_model()).graph
    if odd:
        (graph if odd == "graph" else graph.initializer[1]).MergeFromString(UNKNOWN_FIELD)
    opsets = str([("", model.opset_import[0].version)]).encode()
    whole = hashlib.sha256(opsets + graph.SerializeToString(deterministic=True))
    assert (
        Skeleton(model).digest()
        == Skeleton.take_from(copy_model(model)).digest()
        == whole.hexdigest()
    )


@pytest.mark.parametrize("head", [None, "replace"])
def test_weights_that_are_not_trained_come_back_as_they_were(head):
    model = large_model()
    fitted = OrtRegressor(model, head=head, weights_to_train=["v"], max_iter=2, learning_rate=1e-3)
    fitted = pickle.loads(pickle.dumps(fitted.fit(X, X[:, 0])))
    trained = fitted.get_trained_onnx()
    onnx.checker.check_model(trained)
    before, after = ({t.name: t for t in each.graph.initializer} for each in (model, trained))
    assert after["w"] == before["w"]
    assert after["v"] != before["v"]
    np.testing.assert_allclose(run(trained, X)[0].ravel(), fitted.predict(X), atol=1e-5)
