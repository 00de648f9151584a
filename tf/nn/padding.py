"""Padding, which gives a short segment the full length. This needs no TensorFlow."""

import numpy as np

# As an input, this id fills a short segment. As a label, it has no loss and no gradient.
PADDING = -1


def padded(ids: np.ndarray, length: int) -> np.ndarray:
    """Pads ids [B, T] to int32 [B, length], so that a short segment needs no program of its own."""
    result = np.full((len(ids), length), PADDING, np.int32)
    result[:, : ids.shape[1]] = ids
    return result
