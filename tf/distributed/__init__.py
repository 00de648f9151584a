"""Data parallelism: the backends and the launcher."""
