"""Read X, y and the sample weights, and cut them into batches."""
