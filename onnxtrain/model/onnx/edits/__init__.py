"""Change a user's model: give it a new head, or put a pipeline ahead of it."""
