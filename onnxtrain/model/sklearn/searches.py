"""Linear models that choose their own penalty by cross-validation, such as RidgeCV."""

from typing import Any

import numpy as np
from sklearn import linear_model as lm
from sklearn.base import BaseEstimator, clone

from onnxtrain.graph import Array

#: Each of them, with a model that has its objective once the penalty is chosen.
_PLAIN = {
    lm.RidgeCV: lm.Ridge,
    lm.RidgeClassifierCV: lm.RidgeClassifier,
    lm.LassoCV: lm.Lasso,
    lm.LassoLarsCV: lm.Lasso,
    lm.ElasticNetCV: lm.ElasticNet,
    lm.MultiTaskLassoCV: lm.MultiTaskLasso,
    lm.MultiTaskElasticNetCV: lm.MultiTaskElasticNet,
    lm.LogisticRegressionCV: lm.LogisticRegression,
}
SEARCHES: tuple[type[Any], ...] = tuple(_PLAIN)


def logistic_regression(alpha: float) -> lm.LogisticRegression:
    """Make one with the penalty ``alpha``, which was ``1/C`` before scikit-learn 1.10."""
    if hasattr(lm.LogisticRegression(), "alpha"):
        penalty = {"alpha": alpha}
    else:
        penalty = {"C": 1 / alpha if alpha else np.inf}
    return lm.LogisticRegression(**penalty)


def with_chosen_penalty(search: Any) -> BaseEstimator:
    """Make the plain model that has the penalty which a fitted `search` chose."""
    plain = next(plain for kind, plain in _PLAIN.items() if isinstance(search, kind))
    # Some repeat their one choice for each class.
    alpha = np.ravel(search.alpha_ if hasattr(search, "alpha_") else 1 / search.C_)[0]
    model = logistic_regression(alpha) if plain is lm.LogisticRegression else plain(alpha)
    if hasattr(search, "l1_ratio_"):
        only_l1 = getattr(search, "penalty", None) == "l1"
        model.set_params(l1_ratio=1 if only_l1 else np.ravel(search.l1_ratio_)[0] or 0)
    return model


def run_search(search: Any, X: Any, y: Array, sample_weight: Array | None, **shared: Any) -> Any:
    """Have scikit-learn fit a copy of `search`, with those `shared` parameters that it has."""
    params = search.get_params(deep=False)
    fitted = clone(search).set_params(**{k: v for k, v in shared.items() if k in params})
    fitted.fit(X, y, **({} if sample_weight is None else {"sample_weight": sample_weight}))
    return fitted.set_params(**{key: params[key] for key in shared if key in params})
