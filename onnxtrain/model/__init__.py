"""From the user's model to a trainable forward graph, and from trained weights back to it."""
