"""A rule for each group of weights."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier

from onnxtrain import (
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
)
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.sparse import samples as sparse
from tests.support import normal, run
from tests.training.test_checkpoints import fit_until

RULES = {"*2": LearningRateAdam(0.05, warmup_steps=4), "*": LearningRateSGDNesterov(0.01)}
PLAIN = {"batch_size": 30, "max_iter": 3, "tol": None, "random_state": 0}


def classifier(rules=RULES, **options):
    return OrtClassifier(network(), learning_rate=rules, **PLAIN | options)


def test_each_group_takes_the_step_of_its_own_rule(engine):
    """Equal formulas with other step sizes must not be packed together."""
    rules = {"w2": LearningRateAdam(0.1), "b*": LearningRateAdam(0.01, warmup_steps=5), "*": 0.3}
    one_step = {"batch_size": 90, "max_iter": 1}
    found = classifier(rules, **one_step).fit(X, CODES).trained_coef_
    for names, rule in zip((["w2"], ["b1", "b2"], ["w1"]), rules.values(), strict=True):
        alone = classifier(rule, weights_to_train=names, **one_step).fit(X, CODES).trained_coef_
        for name in names:
            np.testing.assert_allclose(found[name], alone[name], atol=1e-6)


def test_groups_with_one_rule_and_one_norm_are_that_rule():
    rule = LearningRateAdam(0.05, learning_rate="cosine", clip_norm=0.1)
    grouped, whole = (classifier(x).fit(X, CODES) for x in ({"b*": rule, "*": rule}, rule))
    assert_same_weights(grouped, whole, atol=1e-6)


def test_each_norm_clips_its_own_groups():
    rules = {
        "b2": 1.0,
        "w2": LearningRateSGD(1, clip_norm=0.01),
        "*": LearningRateSGD(1, clip_norm=0.02),
    }
    found = classifier(rules, batch_size=90, max_iter=1).fit(X, CODES).trained_coef_
    start = {x.name: onnx.numpy_helper.to_array(x) for x in network().graph.initializer}
    moved = {name: np.linalg.norm(found[name] - start[name]) for name in start}
    np.testing.assert_allclose(
        [moved["w2"], np.hypot(moved["w1"], moved["b1"])], [0.01, 0.02], 1e-4
    )
    assert moved["b2"] > 0.03


def test_only_an_adaptive_group_slows_down():
    rules = {"*2": LearningRateSGD(1e-4, learning_rate="adaptive"), "*": LearningRateAdam(1e-4)}
    fitted = classifier(rules, tol=1, n_iter_no_change=1, max_iter=50).fit(X, CODES)._fitted
    assert fitted.schedule.step_sizes(fitted.state) == pytest.approx((1e-4 / 125, 1e-4))


def test_patterns_match_nodes_and_a_new_head():
    model = network()
    model.graph.node[0].name = "stem"
    rules = {"head.*": "adam", "stem": "nesterov", "*": "sgd"}
    trainer = OrtClassifier(model, head="replace", learning_rate=rules, **PLAIN).fit(X, CODES)
    kept = {tuple(key.split(".")[1:3]) for key in trainer._fitted.state.memory}
    assert kept == {("sum", "head"), ("squares", "head"), ("velocity", "w1")}


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"w3": 0.1, "*": 0.1}, ValueError, "'w3', which matches no weight.*'w1'"),
        ({"b1": 0.1, "*": 0.1}, ValueError, r"only what is not trained: \['b1'\]"),
        ({"*": 0.1, "w2": 0.1}, ValueError, "'w2', but earlier patterns take all"),
        ({"w*": 0.1}, ValueError, r"No pattern of learning_rate matches \['b2'\]"),
        ({"w2": 0.1, "*": "auto"}, ValueError, r"learning_rate\['\*'\] cannot be 'auto'"),
        ({"w2": -1, "*": 0.1}, ValueError, r"In learning_rate\['w2'\]: eta0"),
        ({"*": {"w2": 0.1}}, TypeError, r"In learning_rate\['\*'\]: Expected a name"),
        ({0: 0.1}, TypeError, "keys must be names or patterns"),
        ({}, ValueError, "empty dict"),
    ],
)
def test_bad_groups_are_refused(rules, error, message):
    with pytest.raises(error, match=message):
        classifier(rules, weights_to_train=["w*", "b2"]).fit(X, CODES)


def test_a_search_may_leave_the_last_star_without_weights():
    grid = {"weights_to_train": ["*2", None], "learning_rate": [{"*": 1e-9}, RULES]}
    search = GridSearchCV(classifier(), grid, cv=2, error_score="raise").fit(X, CODES)
    assert list(search.best_params_["learning_rate"]) == list(RULES)


def test_a_pickle_goes_on_with_each_groups_memory():
    first = classifier(max_iter=1).fit(X, CODES)
    later = pickle.loads(pickle.dumps(first)).partial_fit(X, CODES)
    later.set_params(warm_start=True).fit(X, CODES)
    assert_same_weights(later, classifier().fit(X, CODES), atol=0)


def test_new_groups_keep_the_memory_only_if_no_weight_changes_its_kind_of_rule():
    trainer = classifier("adam").partial_fit(X, CODES)
    trainer.set_params(learning_rate={"w*": "adam", "*": LearningRateAdam(1e-12)})
    before = trainer.trained_coef_["b1"].copy()
    assert trainer.partial_fit(X, CODES)._fitted.state.steps == 6
    np.testing.assert_allclose(trainer.trained_coef_["b1"], before, atol=1e-9)
    assert trainer.set_params(learning_rate=RULES).partial_fit(X, CODES)._fitted.state.steps == 3


def test_a_checkpoint_belongs_to_its_groups(tmp_path):
    rules = {"*2": LearningRateAdam(0.05), "*": LearningRateAdam(0.01)}
    fit_until(classifier(rules, checkpoint=tmp_path), 2)
    for other in ({"w2": rules["*2"], "*": rules["*"]}, rules | {"*": LearningRateAdam(0.02)}):
        assert fit_until(classifier(other, checkpoint=tmp_path), None) == 3
    resumed = classifier(rules, checkpoint=tmp_path)
    assert fit_until(resumed, None) == 1
    assert_same_weights(resumed, classifier(rules).fit(X, CODES), atol=0)


def test_the_exported_step_has_a_step_size_for_each_group(tmp_path):
    trainer = classifier(batch_size=90, max_iter=1).fit(X, CODES)
    trainer.export_training_step(tmp_path / "step.onnx")
    step = onnx.load(tmp_path / "step.onnx")
    state = {
        x.name: np.zeros(
            [size.dim_value for size in x.type.tensor_type.shape.dim],
            np.int32 if x.name == "steps" else np.float32,
        )
        for x in step.graph.input[2:]
    }
    batch = {"input.x": X.astype(np.float32), "target": CODES.astype(np.int32)}
    results = dict(
        zip((y.name for y in step.graph.output), run(step, **batch | state), strict=True)
    )
    assert [results["next.rate.*2"], results["next.rate.*"]] == pytest.approx(
        [0.05, 0.01 / 2**0.25]
    )
    loaded = copy.deepcopy(trainer).load_training_state(results)
    assert_same_weights(loaded, trainer.partial_fit(X, CODES), atol=1e-6)


@pytest.mark.parametrize("first", [LearningRateSGD(0.3, learning_rate="cosine"), "nesterov"])
def test_a_sparse_matrix_gives_the_dense_result(first):
    rules = {"coefs_[0]": first, "*": LearningRateAdam(0.02, clip_norm=0.1)}
    trainer = OrtClassifier(MLPClassifier((3,), alpha=1), learning_rate=rules, **sparse.EXACT)
    sparse.fit_both_ways(trainer, lambda each: each.fit(sparse.X, sparse.CODES))


def two_tables(rules, **options):
    lookup = "p = Gather(table, ids) q = Gather(other, ids) e = Mul(p, q)"
    model = sparse.embedding(lookup, other=normal(sparse.HEIGHT, 4, seed=2))
    return OrtClassifier(model, learning_rate=rules, **sparse.EXACT | options)


@pytest.mark.parametrize("penalty", [None, ElasticLearningPenalty(0.01, 0.03)])
def test_embeddings_in_two_groups_give_the_dense_result(penalty, monkeypatch):
    monkeypatch.setattr("onnxtrain.training.sparse.choice._SMALL", 0)
    monkeypatch.setattr("onnxtrain.training.sparse.choice._TIMES_THE_BATCH", 1e-9)
    trainer = two_tables({"table": 0.3, "other": 0.1, "*": "adam"}, learning_penalty=penalty)
    sparse.fit_both_ways(trainer, lambda each: each.fit(sparse.IDS, sparse.CODES), not penalty)


def test_only_the_lazy_group_skips_rows():
    rules = {
        "table": LearningRateAdam(0.1, weight_decay=0.1, lazy=True),
        "*": LearningRateAdam(0.1, weight_decay=0.1),
    }
    trainer, unread = two_tables(rules), 25
    found = clone(trainer).fit(sparse.IDS, sparse.CODES).trained_coef_
    np.testing.assert_allclose(found["table"][unread], normal(sparse.HEIGHT, 4)[unread])
    decayed = normal(sparse.HEIGHT, 4, seed=2)[unread] * 0.99**15
    np.testing.assert_allclose(found["other"][unread], decayed, rtol=1e-5)
