"""Assemble the step graph and run it: batches, epochs, stopping and checkpoints."""
