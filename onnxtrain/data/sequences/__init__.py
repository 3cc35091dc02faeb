"""Rows that are sequences, for the losses that read y in a way of their own."""
