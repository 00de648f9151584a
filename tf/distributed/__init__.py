"""Data parallelism: the engines and the launcher."""
