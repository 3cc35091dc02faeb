"""Build the step, and run it: objective, optimizer, trainers, the loop and its callbacks."""
