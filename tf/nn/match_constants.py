"""The constants of the match model, which stored models depend on. This needs no TensorFlow."""

import numpy as np

FEATURE_SCALE = 4.0  # The features are few, so larger values let their weights learn sooner.
FIRST_LOG_GATE = -4.0  # Where the gates start, so that the votes do not drown a new softmax.
MAX_LOG_GATE = 20.0  # Keeps the votes finite.
HASH_MULTIPLIERS = (1_597_334_677, 741_103_597, 887_987_685)  # For the orders 2, 4 and 8.
RECENCY_UNIT = 2.0**-16  # Recency is a whole number of these, so its sums are exact everywhere.
_HALF_RECENCY_DISTANCE = 50  # A token this far back votes half as much as the last token.


def recency_by_distance(window: int) -> np.ndarray:
    """Returns the recency, in units, of the last token, of the one before it, and so on."""
    recency = _HALF_RECENCY_DISTANCE / (_HALF_RECENCY_DISTANCE + np.arange(window))
    return np.rint(recency / RECENCY_UNIT).astype(np.float32)
