"""Train tables of weights at the cost of the rows that the data reads."""
