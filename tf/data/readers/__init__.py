"""Reads records from files. Each format has one module, and registry.py lists them."""
