"""Benchmarks. Run each from the repository's root, as ``python -m benchmarks.NAME``."""

import sys
from pathlib import Path

# The examples, which have the data and some of the models, import one another as scripts do.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
