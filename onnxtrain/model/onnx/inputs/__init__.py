"""How a model takes its inputs: where their rows are, and which have none."""
