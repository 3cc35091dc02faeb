"""Causal language models, as they are exported."""
