"""The training step, the loop and its hooks."""
