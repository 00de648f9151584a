"""The training step, the loop, and where a run starts."""
