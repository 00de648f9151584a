"""Transformer-XL on TensorFlow."""
