"""Reads records from files, with one module for each format."""
