"""Tell from a graph's operators where each tensor has its rows, and whether they mix."""

from onnxtrain.graph.rows.states import Mixing, RowAxis
from onnxtrain.graph.rows.tracking import COUNTS, RowMap, Traced, track_rows

__all__ = ["COUNTS", "Mixing", "RowAxis", "RowMap", "Traced", "track_rows"]
