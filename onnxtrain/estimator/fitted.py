"""The functions that pickles name. The estimator's ``__setstate__`` reads their data."""

import importlib

#: Release 0.1.0 wrapped a fit's data in a call of this.
restore = dict


def blank(name: str) -> object:
    """Make an empty instance of the public class with this name."""
    return object.__new__(getattr(importlib.import_module("onnxtrain"), name))
