"""The one unit in which the console gives a model's quality."""

import math

from ..exp_utils import perplexity


def score_in_words(loss: float, bits_per_byte: float | None) -> str:
    """Returns a score in bits per byte, or else per token. `loss` is in nats per token."""
    if bits_per_byte is not None:
        return f"{bits_per_byte:.3f} bits per byte"
    return f"{loss / math.log(2):.3f} bits per token (perplexity {perplexity(loss):.2f})"
