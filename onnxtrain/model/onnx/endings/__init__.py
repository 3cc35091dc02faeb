"""How a model ends: its scores, probabilities and labels."""
