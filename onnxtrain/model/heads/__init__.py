"""Give a model a new last layer that fits the targets."""
