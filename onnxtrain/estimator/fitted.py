"""Pickles of release 0.1.0 name this module. The estimator's ``__setstate__`` reads their data."""

restore = dict
