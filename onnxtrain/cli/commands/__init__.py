"""A module for each command, with a function ``run(arguments)``."""
