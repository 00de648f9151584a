"""Corpora: download, read, count, and write as records. Nothing here imports TensorFlow."""
