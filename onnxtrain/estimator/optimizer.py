"""Pickles of release 0.1.0 name this module, which held the estimators."""

from onnxtrain.estimator.estimators import *  # noqa: F403
