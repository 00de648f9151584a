"""The cached forward pass, and what runs on it."""
