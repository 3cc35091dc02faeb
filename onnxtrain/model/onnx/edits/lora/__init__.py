"""Add low-rank updates to a model's linear layers, and export them."""
